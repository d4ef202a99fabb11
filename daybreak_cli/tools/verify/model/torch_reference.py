"""Computes reference activations with Daybreak's own model code, on the reference backend in float32.

This is the fallback when transformers cannot be used. The model code is the same as that under test, so such
a reference checks only kernels, quantization and caching.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.golden import Golden
from daybreak_cli.tools.verify.model.hooks import ForwardHook, OperatorHistory, Point, RoutingDecision
from daybreak_cli.tools.verify.model.model_under_test import ModelUnderTest
from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import IndexerInputs

TORCH_REFERENCE_SOURCE = "Daybreak's reference backend, in float32"


class GoldenRecorder(ForwardHook):
    """Records the intermediate tensors of a run, to serve as reference values.

    `steps` maps a tensor's name, and then the position of a step's first token, to the values in that step. A
    tensor that holds only some columns of a module's output is left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: defaultdict[str, dict[int | None, Tensor]] = defaultdict(dict)

    def on_point(self, point: Point) -> bool:
        if point.columns is None:
            self._record(point.name, point.values.flatten(1))
        return True  # This run is the reference.

    def on_epsilon(self, name: str, epsilon: float, operator: str) -> None:
        self.steps[name] = {0: torch.tensor([epsilon])}  # Keep one value for all steps.

    def on_routing(self, name: str, decision: RoutingDecision) -> bool:
        self._record(f"{name}.chosen", decision.topk_ids)
        self._record(f"{name}.shares", decision.topk_weights)
        return True

    def on_topk_indices(
        self,
        name: str,
        index: IndexerInputs,
        batch: ForwardBatch,
        topk_indices: Tensor,
        history: OperatorHistory,
    ) -> bool:
        self._record(name, topk_indices)
        return False

    def _record(self, name: str, x: Tensor) -> None:
        self.steps[name][self.rows.start] = x.clone()


def run_torch_reference(settings: Settings, model: Model, sample: Sample) -> Golden:
    """Run `sample` on the PyTorch reference backend in float32, and return its activations and logits.

    Loading a model writes its converted weights to a cache on disk. This run uses a temporary folder instead
    of --cache-dir, so that it leaves no large float32 copy of the weights behind.
    """
    with tempfile.TemporaryDirectory(prefix="daybreak-verify-") as folder:
        float32_settings = Settings(settings.model, backend="reference", quantization="none", dtype="float32")
        float32_settings = replace(
            float32_settings, device="cpu", threads=settings.threads, cache_dir=Path(folder)
        )
        ModelUnderTest(float32_settings, model, len(sample.tokens)).run(
            sample, recorder := GoldenRecorder(), prefill_only=True
        )
    points = {name: torch.cat(list(steps.values())) for name, steps in recorder.steps.items()}
    return Golden(TORCH_REFERENCE_SOURCE, sample, points)
