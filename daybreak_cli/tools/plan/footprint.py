"""What a model takes in memory: its weights in each scheme, and its state."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import get_args

from daybreak_core.architectures.state import StateLayout
from daybreak_core.settings import Quantization
from daybreak_engine.kv_cache.pools import dtype_of, slot_bytes, state_bytes, token_bytes, token_values
from daybreak_engine.shape_trace.packing import Packing
from daybreak_engine.shape_trace.rank import RankTrace


@dataclass(frozen=True)
class WeightBytes:
    text: int
    vision: int


@dataclass(frozen=True)
class State:
    """All layers' states of one name, for a token or for a sequence."""

    name: str
    per: str
    dtype: str
    layers: int
    values: int
    bytes: int


@dataclass(frozen=True)
class Footprint:
    scheme: str  # The one that is planned with.
    stored_as: str | None  # If set, a scheme is only for the matrices that are stored in float.
    checkpoint_bytes: int
    weight_bytes: dict[str, WeightBytes]  # In a device's memory.
    states: list[State]
    kv_bytes_per_token: int
    state_bytes_per_sequence: int
    max_model_len: int


def footprint_of(rank_trace: RankTrace) -> Footprint:
    model, numerics = rank_trace.model, rank_trace.packing.numerics
    layout = numerics.stored(model.architecture.state)
    return Footprint(
        numerics.scheme,
        model.quantization["quant_method"] if model.is_quantized else None,
        rank_trace.packing.checkpoint_bytes(rank_trace.scope.held),
        {scheme: _weight_bytes(rank_trace, scheme) for scheme in get_args(Quantization)},
        _states(rank_trace, layout),
        token_bytes(layout, numerics.kv_dtype),
        slot_bytes(layout),
        model.max_model_len,
    )


def _weight_bytes(rank_trace: RankTrace, scheme: Quantization) -> WeightBytes:
    packing = Packing(
        rank_trace.model, replace(rank_trace.packing.numerics, scheme=scheme), rank_trace.packing.traits
    )
    sizes = Counter[str]()
    for each in rank_trace.scope.held:
        sizes[each.part] += packing.bytes(each) * (each.experts or 1)
    return WeightBytes(sizes["text"], sizes["vision"])


def _states(rank_trace: RankTrace, layout: StateLayout) -> list[State]:
    dtype = rank_trace.packing.numerics.kv_dtype
    each = [
        *(
            State(s.name, "token", str(dtype_of(s, dtype)), 1, token_values(s), state_bytes(s, dtype))
            for s in layout.paged
        ),
        *(
            State(s.name, "sequence", "float32", 1, math.prod(s.shape), slot_bytes(StateLayout((), (s,))))
            for s in layout.slots
        ),
    ]
    alike: dict[str, list[State]] = {}
    for state in each:
        alike.setdefault(state.name.partition(".")[2], []).append(state)
    return [
        State(
            name,
            states[0].per,
            states[0].dtype.removeprefix("torch."),
            len(states),
            sum(state.values for state in states),
            sum(state.bytes for state in states),
        )
        for name, states in alike.items()
    ]
