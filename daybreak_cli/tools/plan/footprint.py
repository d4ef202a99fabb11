"""Computes the sizes of a model's KV cache, its recurrent state, and its weights under each quantization."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import get_args

from daybreak_core.architectures.state import StateLayout
from daybreak_core.settings import Quantization
from daybreak_engine.kv_cache.pools import dtype_of, slot_bytes, state_bytes, token_bytes, token_values
from daybreak_engine.shape_trace.packing import PackingEstimator
from daybreak_engine.shape_trace.rank import RankTrace


@dataclass(frozen=True)
class WeightBytes:
    """Holds the bytes of the language model's weights and of the vision encoder's."""

    text: int
    vision: int


@dataclass(frozen=True)
class StateSize:
    """Holds the memory that one kind of cache tensor, such as attention keys, takes in the whole model.

    `values` (the number of elements) and `bytes` are summed over the layers that have the tensor. They are
    per token for the KV cache, and per sequence for recurrent state.
    """

    name: str
    per: str  # "token" for paged state, or "sequence" for recurrent state.
    dtype: str
    layers: int
    values: int
    bytes: int


@dataclass(frozen=True)
class Footprint:
    """Holds the sizes of an unsharded model's weights and cached state."""

    scheme: str  # The quantization scheme that the plan uses.
    # The checkpoint's quantization method. If set, a scheme applies only to the matrices stored in float.
    stored_as: str | None
    checkpoint_bytes: int
    weight_bytes: dict[str, WeightBytes]  # The size in device memory, by scheme.
    states: list[StateSize]
    kv_bytes_per_token: int
    state_bytes_per_sequence: int
    max_model_len: int


def footprint_of(rank_trace: RankTrace) -> Footprint:
    """Return the sizes of the model's weights under each quantization, and of its KV and recurrent state.

    `rank_trace` must be a trace of the whole model on one rank.
    """
    model, numerics = rank_trace.model, rank_trace.packing.numerics
    layout = numerics.stored(model.architecture.state)
    return Footprint(
        numerics.scheme,
        model.quantization["quant_method"] if model.is_quantized else None,
        rank_trace.packing.checkpoint_bytes(rank_trace.scope.declarations),
        {scheme: _weight_bytes(rank_trace, scheme) for scheme in get_args(Quantization)},
        _states(rank_trace, layout),
        token_bytes(layout, numerics.kv_dtype),
        slot_bytes(layout),
        model.max_model_len,
    )


def _weight_bytes(rank_trace: RankTrace, scheme: Quantization) -> WeightBytes:
    packing = PackingEstimator(
        rank_trace.model, replace(rank_trace.packing.numerics, scheme=scheme), rank_trace.packing.traits
    )
    sizes = Counter[str]()
    for each in rank_trace.scope.declarations:
        sizes[each.part] += packing.bytes(each) * (each.experts or 1)
    return WeightBytes(sizes["text"], sizes["vision"])


def _states(rank_trace: RankTrace, layout: StateLayout) -> list[StateSize]:
    """Return the size of each kind of cached tensor in `layout`, such as keys, summed over the layers."""
    dtype = rank_trace.packing.numerics.kv_dtype
    each = [
        *(
            StateSize(s.name, "token", str(dtype_of(s, dtype)), 1, token_values(s), state_bytes(s, dtype))
            for s in layout.paged
        ),
        *(
            StateSize(s.name, "sequence", "float32", 1, math.prod(s.shape), slot_bytes(StateLayout((), (s,))))
            for s in layout.slots
        ),
    ]
    by_name: dict[str, list[StateSize]] = {}
    for state in each:
        by_name.setdefault(state.name.partition(".")[2], []).append(state)
    return [
        StateSize(
            name,
            states[0].per,
            states[0].dtype.removeprefix("torch."),
            len(states),
            sum(state.values for state in states),
            sum(state.bytes for state in states),
        )
        for name, states in by_name.items()
    ]
