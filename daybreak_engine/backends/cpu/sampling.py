"""Converts the sampling operators' inputs for the C++ kernels, and runs the kernels' collectives."""

from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingState, VocabShard
from daybreak_engine.distributed.collectives import GroupCoordinator


class NativeShards:
    """Converts vocabulary shards for the kernels, and keeps the results alive for captured graphs."""

    def __init__(self) -> None:
        self._shards: dict[tuple[int, int], _native.VocabShard] = {}

    def get(self, shard: VocabShard) -> _native.VocabShard:
        first, group = shard.token_ids.start, shard.group
        if (key := (first, id(group))) not in self._shards:  # The entry keeps `group`, and so its id.
            self._shards[key] = _native.vocab_shard(first, group.size, partial(_all_gather_bytes, group))
        return self._shards[key]


def native_sample(
    logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: _native.VocabShard, out: Tensor
) -> _native.Sample:
    """Return the C++ operator for the arguments of `Backend.sample`."""
    return _native.sample(
        logits,
        batch.rows,
        batch.positions,
        batch.draft_token_ids,
        batch.bitmasks,
        batch.bitmask_indices,
        state.params,
        state.bias,
        state.token_counts,
        shard,
        out,
    )


def _all_gather_bytes(group: GroupCoordinator, own: bytes) -> bytes:
    # Each replay of the kernel calls this again, so a capture need not report these torch calls.
    with _disable_current_modes():
        return group.all_gather(torch.frombuffer(bytearray(own), dtype=torch.uint8)).numpy().tobytes()
