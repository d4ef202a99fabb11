"""Summarizes a model's parameters, layers and operators, from a forward pass traced without weights.

The fields of these dataclasses are keys of `daybreak inspect --json`.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from daybreak_core.settings import BackendName
from daybreak_engine.layers.parameters import Array
from daybreak_engine.models.decoder import DecoderLayer
from daybreak_engine.shape_trace.backends import Coverage, coverage, traits_of
from daybreak_engine.shape_trace.declarations import DeclaredWeight, count_parameters
from daybreak_engine.shape_trace.rank import RankTrace

BACKENDS: tuple[BackendName, ...] = ("cpu", "ascend", "triton")


@dataclass(frozen=True)
class ParameterCounts:
    """Holds a model's parameter counts: in total, active per token, and in the vision encoder.

    Tensors that the checkpoint stores but the engine never loads are not counted.
    """

    total: int
    active: int  # Used for one token: its top-k experts only, and no vision encoder or embedding lookup.
    vision: int


@dataclass(frozen=True)
class Sublayer:
    """Describes a layer's attention or MLP by its class name and its sizes, such as the number of heads."""

    kind: str
    sizes: dict[str, int]


@dataclass(frozen=True)
class LayerKind:
    """Describes a set of identical decoder layers. `layers` lists their indices."""

    layers: list[int]
    sublayers: list[Sublayer]
    # The shapes of one layer's KV cache for a token and of its recurrent state for a sequence, by name.
    token_state: dict[str, tuple[int, ...]]
    sequence_state: dict[str, tuple[int, ...]]
    parameters: int  # In one layer.
    active_parameters: int


@dataclass(frozen=True)
class OperatorCoverage:
    """Says, for one operator that the model calls, whether each backend has its own kernel for it."""

    name: str
    backends: dict[str, Coverage]


def parameters_of(rank_trace: RankTrace) -> ParameterCounts:
    """Count the model's total, active and vision encoder parameters."""
    declarations = rank_trace.scope.declarations
    active = [each for each in declarations if each.part == "text" and not _is_table(each)]
    return ParameterCounts(
        count_parameters(declarations),
        count_parameters(active, _experts_per_token(rank_trace)),
        count_parameters(each for each in declarations if each.part == "vision"),
    )


def layer_kinds(rank_trace: RankTrace) -> list[LayerKind]:
    """Group the decoder layers by structure, and return one description for each group."""
    by_layer, top_k = defaultdict(list), _experts_per_token(rank_trace)
    for declared in rank_trace.scope.declarations:
        if declared.part == "text" and not _is_table(declared):
            by_layer[declared.layer_index].append(declared)
    state, kinds = rank_trace.model.architecture.state, dict[str, LayerKind]()
    for number, layer in enumerate(rank_trace.network.layers):
        prefix = f"{number}."
        kind = LayerKind(
            [],
            list(_sublayers(layer)),
            {
                s.name.removeprefix(prefix): (s.heads, s.width)
                for s in state.paged
                if s.name.startswith(prefix)
            },
            {s.name.removeprefix(prefix): s.shape for s in state.slots if s.name.startswith(prefix)},
            count_parameters(by_layer[number]),
            count_parameters(by_layer[number], top_k),
        )
        kinds.setdefault(repr(kind), kind).layers.append(number)
    return list(kinds.values())


def operators_of(rank_trace: RankTrace) -> list[OperatorCoverage]:
    """List the operators that the traced model has called, and whether each backend has a kernel for each.

    Only calls that `rank_trace` has already recorded are seen. The caller must therefore first trace the text
    model, and also an image if the vision encoder's operators are wanted.
    """
    numerics = rank_trace.packing.numerics
    return [
        OperatorCoverage(name, {each: coverage(traits_of(each), numerics, name, calls) for each in BACKENDS})
        for name, calls in sorted(rank_trace.tracer.calls.items())
    ]


def _is_table(declared: DeclaredWeight) -> bool:
    return isinstance(declared.parameter, Array) and declared.parameter.is_table


def _experts_per_token(rank_trace: RankTrace) -> int:
    return max(work.top_k for work in sum(rank_trace.text.layers, Counter(rank_trace.text.logits)))


def _sublayers(layer: DecoderLayer) -> Iterator[Sublayer]:
    for part in (layer.attention, layer.mlp):
        yield Sublayer(type(part).__name__, dict(_sizes(getattr(part, "spec", None))))


def _sizes(spec: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield the sizes in `spec`, the config dataclass of an attention or MLP, as (dotted name, value).

    A size is any integer field above 1, including those of nested dataclasses. RoPE settings are skipped.
    """
    for name, value in vars(spec).items() if dataclasses.is_dataclass(spec) else ():
        if type(value) is int and value > 1:
            yield prefix + name, value
        yield from _sizes(value, f"{prefix}{name}.") if name != "rope" else ()
