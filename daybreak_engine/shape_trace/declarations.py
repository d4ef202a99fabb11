"""Records which weights a model's layers ask for while it is built, with their shapes and layer numbers.

To save time, this module builds only the first expert of each MoE layer. It records the layer's real number
of experts with that expert's weights, so that totals cover all experts.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.layers.parameters import Matrix, P, Parameter, Part, TensorSlice, WeightScope


@dataclass(frozen=True)
class DeclaredWeight:
    """Describes a weight that a model needs, with its decoder layer and whether it is for text or vision."""

    parameter: Parameter
    part: Part
    # The embedding table has 0. None after the last decoder layer, and in the vision encoder.
    layer_index: int | None
    experts: int = 0  # For a routed expert's weight, the number of experts in its layer. Otherwise 0.


@dataclass(frozen=True)
class TraceScope(WeightScope):
    """Records every weight in `declarations` while a model is built for tracing.

    For speed, each MoE layer builds only its first expert. The real number of experts is recorded with that
    expert's weights.
    """

    declarations: list[DeclaredWeight] = field(default_factory=list)
    _experts: dict[str, int] = field(default_factory=dict)  # Each MoE layer's expert count, by prefix.

    def shard(self, division: ShardedDimension) -> range:
        shard = super().shard(division)
        if division.among != "experts":
            return shard
        self._experts[self.prefix] = division.count
        return range(1)

    def matrices(self, experts: Sequence[Sequence[TensorSlice]], gated: bool = False) -> Matrix:
        matrix = super().matrices(experts, gated)
        self.declarations[-1] = replace(self.declarations[-1], experts=self._experts.get(self.prefix, 0))
        return matrix

    def _declare(self, parameter: P) -> P:
        self.declarations.append(DeclaredWeight(parameter, self.part, self.layer_index))
        return super()._declare(parameter)


def count_parameters(declared: Iterable[DeclaredWeight], top_k: int | None = None) -> int:
    """Return the number of parameters in the checkpoint tensors behind the declared weights.

    Each tensor counts once and in full, even if it is tied or the rank holds only a slice of it. With
    `top_k`, each MoE layer counts only that many of its routed experts.
    """
    sizes = {
        source.name: math.prod(source.shape) * ((top_k or each.experts) if each.experts else 1)
        for each in declared
        for source in each.parameter.sources
    }
    return sum(sizes.values())


def concatenated_shape(sources: Sequence[TensorSlice]) -> tuple[int, ...]:
    """Return the shape of the tensor slices `sources` when concatenated along their first dimension."""
    first = sources[0]
    rest = (len(first.columns),) if first.columns else first.shape[1:]
    return sum(len(source.rows or range(source.shape[0])) for source in sources), *rest
