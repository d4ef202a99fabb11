"""A model's declared weights, quickly: one expert stands for all of its layer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.layers.parameters import Matrix, P, Parameter, Part, TensorSlice, WeightScope


@dataclass(frozen=True)
class Declared:
    parameter: Parameter
    part: Part
    layer_index: int | None  # None after the last layer, and in a tower.
    experts: int = 0  # How many routed experts it stands for.


@dataclass(frozen=True)
class TraceScope(WeightScope):
    held: list[Declared] = field(default_factory=list)
    _experts: dict[str, int] = field(default_factory=dict)  # By prefix.

    def shard(self, division: ShardedDimension) -> range:
        share = super().shard(division)
        if division.among != "experts":
            return share
        self._experts[self.prefix] = division.count
        return range(1)

    def matrices(self, experts: Sequence[Sequence[TensorSlice]], gated: bool = False) -> Matrix:
        matrix = super().matrices(experts, gated)
        self.held[-1] = replace(self.held[-1], experts=self._experts.get(self.prefix, 0))
        return matrix

    def _declare(self, parameter: P) -> P:
        self.held.append(Declared(parameter, self.part, self.layer_index))
        return super()._declare(parameter)


def count_parameters(declared: Iterable[Declared], top_k: int | None = None) -> int:
    """A tied tensor counts once. With `top_k`, only that many of a layer's experts do."""
    sizes = {
        source.name: math.prod(source.shape) * ((top_k or each.experts) if each.experts else 1)
        for each in declared
        for source in each.parameter.sources
    }
    return sum(sizes.values())


def joined_shape(sources: Sequence[TensorSlice]) -> tuple[int, ...]:
    """That of an `Array`, before it is transposed."""
    first = sources[0]
    rest = (len(first.columns),) if first.columns else first.shape[1:]
    return sum(len(source.rows or range(source.shape[0])) for source in sources), *rest
