"""How a model names its weights. Building a model only declares them; `daybreak_engine.weights.packing`
fills them in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

from torch import Tensor

from daybreak_engine.backends import Backend
from daybreak_engine.distributed.kv_shards import Cut
from daybreak_engine.distributed.placement import Division, Placement
from daybreak_engine.runner.expert_load import Choices
from quant.schemes import Precision

Part = Literal["text", "vision"]


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint, or a part of one."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False
    padded: bool = False  # It may be stored in any shape, and with unused values at its end.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        outputs, *inputs = self.shape
        shape = len(self.rows or range(outputs)), len(self.columns or range(math.prod(inputs)))
        return shape[::-1] if self.transposed else shape

    def cut(self, rows: range | None = None, columns: range | None = None) -> "Source":
        """Some of its rows or columns, counted within those that it has."""

        def within(old: range | None, new: range | None, size: int) -> range | None:
            return (old or range(size))[new.start : new.stop] if new and len(new) < size else old

        height, width = self.matrix_shape
        return replace(
            self, rows=within(self.rows, rows, height), columns=within(self.columns, columns, width)
        )

    def in_runs(self, runs: range | Sequence[range]) -> list["Source"]:
        """One run of its rows, or several in order. If they are all its rows, it stays whole."""
        parts = [runs] if isinstance(runs, range) else runs
        return [self] if sum(map(len, parts)) == self.matrix_shape[0] else [self.cut(run) for run in parts]


@dataclass
class Array:
    """Sources that are joined end to end and used as they are, in float32 unless they are a large table."""

    sources: Sequence[Source]
    is_table: bool = False
    transposed: bool = False  # Once joined, and flattened to a matrix.
    offset: float = 0.0  # Added to what is stored.
    value: Tensor = field(init=False, repr=False)


@dataclass
class Matrix:
    """The weight of `linear` or `fused_experts`: for each expert or head, sources joined output by output."""

    experts: Sequence[Sequence[Source]]
    precision: Precision
    gated: bool = False
    value: Any = field(init=False, repr=False)

    @property
    def sources(self) -> list[Source]:
        return [source for expert in self.experts for source in expert]

    @property
    def outputs(self) -> int:
        return sum(source.matrix_shape[0] for source in self.experts[0])

    @property
    def inputs(self) -> int:
        return self.experts[0][0].matrix_shape[1]


Parameter = Array | Matrix
P = TypeVar("P", Array, Matrix)


@dataclass(frozen=True)
class Scope:
    """A place in the checkpoint's tree of names, such as `scope / "mlp"`, as one rank sees it."""

    ops: Backend
    placement: Placement = field(default_factory=Placement)
    # What the layers have declared so far.
    declared: list[tuple[Part, Parameter]] = field(default_factory=list)
    divisions: dict[Division, None] = field(default_factory=dict)
    cuts: dict[str, Cut] = field(default_factory=dict)  # By state. Of any other, a rank holds all.
    choices: list[Choices] = field(default_factory=list)  # Of the routers on this stage.
    prefix: str = ""
    part: Part = "text"  # A service loads only its own part.
    precision: Precision = Precision.ANY
    depth: int | None = None  # The layer that it belongs to. None for what follows them all.

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def with_precision(self, precision: Precision) -> "Scope":
        return replace(self, precision=precision)

    def for_vision(self) -> "Scope":
        return replace(self, part="vision", precision=Precision.HIGH, placement=Placement(), divisions={})

    def layer(self, number: int) -> "Scope":
        return replace(self / "layers" / number, depth=number)

    def on_first_stage(self) -> "Scope":
        return replace(self, depth=0)

    @property
    def is_on_this_stage(self) -> bool:
        """Whether it is on this stage of a pipeline."""
        layers = self.placement.layers
        return self.placement.is_last if self.depth is None or layers is None else self.depth in layers

    def parameters(self, part: Part) -> list[Parameter]:
        return [parameter for owner, parameter in self.declared if owner == part]

    def shard(self, division: Division) -> range:
        self.divisions[division] = None
        index, ranks = self.placement.place(division.among)
        return division.shares(ranks)[index]

    def all_reduce(self, term: Tensor) -> Tensor:
        """Over the tensor ranks."""
        return self.all_reduce_many(term)[0]

    def all_reduce_many(self, *terms: Tensor) -> Sequence[Tensor]:
        if (ranks := self.placement.tensor).size == 1:
            return terms
        return self.ops.in_torch(ranks.sum, *terms).split_with_sizes([x.shape[1] for x in terms], dim=1)

    def all_gather(self, division: Division, x: Tensor) -> Tensor:
        """From this tensor rank's share of the columns to all of them."""
        if (ranks := self.placement.tensor).size == 1:
            return x
        return self.ops.in_torch(partial(ranks.join, widths=list(map(len, division.shares(ranks.size)))), x)

    def source(self, name: str, *shape: int) -> Source:
        return Source(self.prefix + name, shape)

    def array(self, name: str, *shape: int, offset: float = 0.0) -> Array:
        return self._declare(Array([self.source(name, *shape)], offset=offset))

    def concatenated(self, *sources: Source, transposed: bool = False) -> Array:
        return self._declare(Array(sources, transposed=transposed))

    def table(self, source: Source) -> Array:
        return self._declare(Array([source], is_table=True))

    def matrix(self, *sources: Source) -> Matrix:
        return self._declare(Matrix([sources], self.precision))

    def matrices(self, experts: Sequence[Sequence[Source]], gated: bool = False) -> Matrix:
        return self._declare(Matrix(experts, self.precision, gated))

    def _declare(self, parameter: P) -> P:
        if self.is_on_this_stage:
            self.declared.append((self.part, parameter))
        return parameter
