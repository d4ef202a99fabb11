"""A model's layers, parameters and operators, read off its survey."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from daybreak_core.settings import BackendName
from daybreak_engine.layers.parameters import Array
from daybreak_engine.models.decoder import DecoderLayer
from daybreak_engine.shape_trace.backends import Coverage, coverage, traits_of
from daybreak_engine.shape_trace.declarations import Declared, count_parameters
from daybreak_engine.shape_trace.rank import RankTrace

BACKENDS: tuple[BackendName, ...] = ("cpu", "ascend", "triton")


@dataclass(frozen=True)
class Parameters:
    total: int
    active: int  # What one token is computed from: no tower, and no table that is only looked up in.
    vision: int


@dataclass(frozen=True)
class Sublayer:
    kind: str
    sizes: dict[str, int]


@dataclass(frozen=True)
class LayerKind:
    layers: list[int]
    sublayers: list[Sublayer]
    # By name, the shapes of what one such layer keeps.
    token_state: dict[str, tuple[int, ...]]
    sequence_state: dict[str, tuple[int, ...]]
    parameters: int  # Of one such layer.
    active_parameters: int


@dataclass(frozen=True)
class Operator:
    name: str
    backends: dict[str, Coverage]


def parameters_of(rank_trace: RankTrace) -> Parameters:
    held = rank_trace.scope.held
    active = [each for each in held if each.part == "text" and not _is_table(each)]
    return Parameters(
        count_parameters(held),
        count_parameters(active, _experts_per_token(rank_trace)),
        count_parameters(each for each in held if each.part == "vision"),
    )


def layer_kinds(rank_trace: RankTrace) -> list[LayerKind]:
    by_layer, top_k = defaultdict(list), _experts_per_token(rank_trace)
    for declared in rank_trace.scope.held:
        if declared.part == "text" and not _is_table(declared):
            by_layer[declared.layer_index].append(declared)
    state, kinds = rank_trace.model.architecture.state, dict[str, LayerKind]()
    for number, layer in enumerate(rank_trace.network.layers):
        own = f"{number}."
        kind = LayerKind(
            [],
            list(_sublayers(layer)),
            {s.name.removeprefix(own): (s.heads, s.width) for s in state.paged if s.name.startswith(own)},
            {s.name.removeprefix(own): s.shape for s in state.slots if s.name.startswith(own)},
            count_parameters(by_layer[number]),
            count_parameters(by_layer[number], top_k),
        )
        kinds.setdefault(repr(kind), kind).layers.append(number)
    return list(kinds.values())


def operators_of(rank_trace: RankTrace) -> list[Operator]:
    """Those that have been traced so far."""
    numerics = rank_trace.packing.numerics
    return [
        Operator(name, {each: coverage(traits_of(each), numerics, name, calls) for each in BACKENDS})
        for name, calls in sorted(rank_trace.tracer.calls.items())
    ]


def _is_table(declared: Declared) -> bool:
    return isinstance(declared.parameter, Array) and declared.parameter.is_table


def _experts_per_token(rank_trace: RankTrace) -> int:
    return max(work.top_k for work in sum(rank_trace.text.layers, Counter(rank_trace.text.logits)))


def _sublayers(layer: DecoderLayer) -> Iterator[Sublayer]:
    for part in (layer.attention, layer.mlp):
        yield Sublayer(type(part).__name__, dict(_sizes(getattr(part, "spec", None))))


def _sizes(spec: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, value in vars(spec).items() if dataclasses.is_dataclass(spec) else ():
        if type(value) is int and value > 1:
            yield prefix + name, value
        yield from _sizes(value, f"{prefix}{name}.") if name != "rope" else ()
