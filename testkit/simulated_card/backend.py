"""Implements the backend and the forward pass of a simulated card, and installs them in a process."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.testing._internal.distributed.fake_pg  # Registers the process group "fake".
from torch import Tensor

from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.state import StateLayout
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend
from daybreak_engine.backends.sampling_inputs import RowParams, SamplingBatch, SamplingState, VocabShard
from daybreak_engine.distributed import rendezvous
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models.decoder import DecoderModel
from daybreak_engine.weights import loader
from testkit.checkpoints.minimal import FIRST_WORD
from testkit.simulated_card.runtime import Runtime
from testkit.simulated_card.timeline import Timeline

LINK_BYTES_PER_SECOND = 20e9
_ZERO = torch.zeros(1, 1)  # It is expanded to any shape, which takes neither time nor memory.
_SEED = RowParams._fields.index("seed_low")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio.


class SimulatedPools(DevicePools):
    """Leaves the card's part of each KV copy to the card: it takes the time of a PCIe link, and no host time.

    The host's part, which fills or reads the pinned buffer, is the product's own. The bytes mean nothing.
    """

    def _download(self, stacks: object, numbers: list[int], host: Tensor) -> None:
        time.sleep(host.numel() / LINK_BYTES_PER_SECOND)

    _upload = _download


class SimulatedAccelerator(Accelerator):
    """Reuses the memory of KV staging buffers, as torch's cache of pinned memory does on a real card."""

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # Torch's pageable tensors are aligned, and glibc before 2.38 seldom reuses a freed aligned block.
        if dtype is torch.uint8:
            return torch.from_numpy(np.empty(shape, np.uint8))
        return super().pinned(shape, dtype)


class SimulatedBackend(Backend):
    """Runs on a simulated card, whose tensors are in host memory.

    A graph's replay runs the captured step's Python again, as the reference backend's does. That costs the
    host more than a real graph's replay.
    """

    name = "simulated"
    pads_steps = True

    def __init__(self, runtime: Runtime) -> None:
        host = torch.device("cpu")
        super().__init__(host, SimulatedAccelerator(host, runtime))
        self.runtime = runtime
        self.vocab_size = 0  # The model sets it.

    @property
    def fallbacks(self) -> list[str]:
        return []

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> DevicePools:
        return SimulatedPools(layout, dtype, pages, slots, self.page_tokens, self.device, self.accelerator)

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return _ZERO.expand(len(x), weight.outputs)

    def sample(
        self, logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard, out: Tensor
    ) -> None:
        """Pick each position's token from all the words, by a hash of the request's seed and the position.

        No other sampling option has any effect, and neither has a grammar or a draft token.
        """
        seeds = state.params.numpy()[batch.rows.numpy(), _SEED].astype(np.uint64)
        hashes = (seeds << 32 | batch.positions.numpy().astype(np.uint64)) * _MULTIPLIER
        hashes = (hashes ^ hashes >> 32) * _MULTIPLIER >> 32
        out.numpy()[:] = FIRST_WORD + hashes % (self.vocab_size - FIRST_WORD)

    def logprobs(self, logits: Tensor, token_ids: Tensor, shard: VocabShard, out: Tensor) -> None:
        out.zero_()


class SimulatedModel(DecoderModel):
    """Has a real model's weights and KV layout, but a forward pass that only launches a step on the card."""

    ops: SimulatedBackend

    def __init__(self, root: WeightScope, spec: DecoderSpec) -> None:
        super().__init__(root, spec)
        self.ops.vocab_size = spec.vocab_size

    def forward(
        self, batch: ForwardBatch, intermediate: Any = None, output_rows: Tensor | None = None
    ) -> Tensor:
        self.ops.runtime.launch(len(batch.page_table), len(batch.tokens))
        return _ZERO.expand(len(batch.tokens if output_rows is None else output_rows), self.spec.hidden_size)


def install(variable: str, rank: int | None) -> None:
    """Make this process load its model onto a simulated card.

    `variable` is the value of SIMULATED_CARD, which `mesh` sets. `rank` is None in a worker that has no rank
    processes. A card's folder is named for its worker's process id.
    """
    root, step_seconds = json.loads(variable)
    folder = Path(root, str(os.getpid() if rank is None else os.getppid()))

    def open_backend(settings: Settings) -> Backend:
        ranks = ParallelConfig.of(settings).world_size
        if ranks != settings.tensor_parallel_size or settings.nnodes > 1:
            raise SetupError("A simulated card has only tensor parallelism on one host. Leave the rest out.")
        return SimulatedBackend(Runtime(Timeline(folder, rank or 0, ranks, step_seconds)))

    def build_network(scope: WeightScope, model: Model) -> DecoderModel:
        return SimulatedModel(scope, model.architecture)

    loader.open_backend, loader.build_network = open_backend, build_network
    loader.check_operators = lambda *_: None  # The simulated operators would fail the comparison.
    # Cards exchange tensors without their hosts, and the timeline makes each step wait for the last rank. In
    # a fake group's collectives, a rank gets its own tensor from every rank.
    rendezvous.LIBRARIES["cpu"] = "fake"
