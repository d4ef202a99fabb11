"""How a model names its weights. Building a model only declares them; `engine.weights` fills them in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from torch import Tensor

from engine.backends import Backend
from quant.schemes import Precision

Part = Literal["text", "vision"]


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint, or a part of one."""

    name: str
    shape: tuple[int, ...]
    index: int | None = None  # One expert of a tensor that holds them all.
    rows: range | None = None
    transposed: bool = False
    padded: bool = False  # It may be stored in any shape, and with unused values at its end.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        outputs, *inputs = self.shape if self.index is None else self.shape[1:]
        shape = len(self.rows) if self.rows else outputs, math.prod(inputs)
        return shape[::-1] if self.transposed else shape


@dataclass
class Array:
    """Sources that are joined end to end and used as they are, in float32 unless they are a large table."""

    sources: Sequence[Source]
    is_table: bool = False
    transposed: bool = False  # Once joined, and flattened to a matrix.
    value: Tensor = field(init=False, repr=False)


@dataclass
class Matrix:
    """The weight of `linear` or `experts`: for each expert or head, sources joined output by output."""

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
    """A place in the checkpoint's tree of names: `scope / "layers" / 3`."""

    ops: Backend
    declared: list[tuple[Part, Parameter]] = field(default_factory=list)
    prefix: str = ""
    part: Part = "text"  # A service loads only its own part.
    precision: Precision = Precision.ANY

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def at(self, precision: Precision) -> "Scope":
        return replace(self, precision=precision)

    def for_vision(self) -> "Scope":
        return replace(self, part="vision", precision=Precision.HIGH)

    def source(self, name: str, *shape: int, index: int | None = None) -> Source:
        return Source(self.prefix + name, shape, index)

    def array(self, name: str, *shape: int) -> Array:
        return self.joined(self.source(name, *shape))

    def joined(self, *sources: Source, transposed: bool = False) -> Array:
        return self._declare(Array(sources, transposed=transposed))

    def table(self, name: str, rows: int, width: int) -> Array:
        return self._declare(Array([self.source(name, rows, width)], is_table=True))

    def matrix(self, *sources: Source) -> Matrix:
        return self._declare(Matrix([sources], self.precision))

    def matrices(self, experts: Sequence[Sequence[Source]], gated: bool = False) -> Matrix:
        return self._declare(Matrix(experts, self.precision, gated))

    def _declare(self, parameter: P) -> P:
        self.declared.append((self.part, parameter))
        return parameter
