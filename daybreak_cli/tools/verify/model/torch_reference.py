"""The reference of last resort: Daybreak's own model code, in plain torch and float32."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.golden import Golden
from daybreak_cli.tools.verify.model.hooks import ForwardHook, Point, Routed, Trail
from daybreak_cli.tools.verify.model.model_under_test import ModelUnderTest
from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import IndexerInputs

OWN_SOURCE = "Daybreak's reference backend, in float32"


class GoldenRecorder(ForwardHook):
    def __init__(self) -> None:
        super().__init__()
        self.steps: defaultdict[str, dict[int | None, Tensor]] = defaultdict(dict)

    def on_point(self, point: Point) -> bool:
        if point.columns is None:
            self._keep(point.name, point.values.flatten(1))
        return True  # They are the reference's.

    def on_epsilon(self, name: str, epsilon: float, operator: str) -> None:
        self.steps[name] = {0: torch.tensor([epsilon])}  # Once, however many steps there are.

    def on_routing(self, name: str, routed: Routed) -> bool:
        self._keep(f"{name}.chosen", routed.topk_ids)
        self._keep(f"{name}.shares", routed.topk_weights)
        return True

    def on_topk_indices(
        self, name: str, index: IndexerInputs, batch: ForwardBatch, topk_indices: Tensor, trail: Trail
    ) -> bool:
        self._keep(name, topk_indices)
        return False

    def _keep(self, name: str, x: Tensor) -> None:
        self.steps[name][self.rows.start] = x.clone()


def record_own(settings: Settings, model: Model, sample: Sample) -> Golden:
    """Float32 weights are large and of no use to a server, so they are not left in the cache."""
    with tempfile.TemporaryDirectory(prefix="daybreak-verify-") as folder:
        plain = Settings(settings.model, backend="reference", quantization="none", dtype="float32")
        plain = replace(plain, device="cpu", threads=settings.threads, cache_dir=Path(folder))
        ModelUnderTest(plain, model, len(sample.tokens)).run(
            sample, recorder := GoldenRecorder(), is_whole=True
        )
    points = {name: torch.cat(list(steps.values())) for name, steps in recorder.steps.items()}
    return Golden(OWN_SOURCE, sample, points)
