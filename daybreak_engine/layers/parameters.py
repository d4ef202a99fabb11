"""Defines how a model's layers declare their weights and their sharding across ranks.

Building a model only declares the weights. `daybreak_engine.weights.packing` then loads them and sets each
one's `value`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

from torch import Tensor

from daybreak_engine.backends import Backend
from daybreak_engine.distributed.kv_shards import HeadShard
from daybreak_engine.distributed.placement import Placement, ShardedDimension
from daybreak_engine.layers.expert_load import RouterOutput
from quant.schemes import Precision

Part = Literal["text", "vision"]


@dataclass(frozen=True)
class TensorSlice:
    """Names a tensor of the checkpoint, or a range of its rows and columns.

    `shape` is that of the whole tensor. A `rows` or `columns` of None means all of them.
    """

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False
    padded: bool = False  # The checkpoint may store the tensor in any shape, with unused values at its end.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Return the slice's (outputs, inputs), after flattening trailing dimensions and any transposing."""
        outputs, *inputs = self.shape
        shape = len(self.rows or range(outputs)), len(self.columns or range(math.prod(inputs)))
        return shape[::-1] if self.transposed else shape

    def cut(self, rows: range | None = None, columns: range | None = None) -> "TensorSlice":
        """Return the part of this slice that has the given `rows` and `columns`.

        The ranges are relative to this slice. None or an empty range keeps that whole dimension.
        """

        def within(old: range | None, new: range | None, size: int) -> range | None:
            return (old or range(size))[new.start : new.stop] if new and len(new) < size else old

        height, width = self.matrix_shape
        return replace(
            self, rows=within(self.rows, rows, height), columns=within(self.columns, columns, width)
        )

    def in_runs(self, runs: range | Sequence[range]) -> list["TensorSlice"]:
        """Return one slice for each range of rows in `runs`.

        If the ranges together cover all the rows, return a list of just this slice.
        """
        parts = [runs] if isinstance(runs, range) else runs
        return [self] if sum(map(len, parts)) == self.matrix_shape[0] else [self.cut(run) for run in parts]


@dataclass
class Array:
    """Declares a weight that is used without quantization or packing, such as a norm's weight or a bias.

    The checkpoint tensors in `sources` are concatenated along their first dimension. The loaded `value` is
    float32, except for an embedding table (`is_table`), which may keep a narrower dtype.
    """

    sources: Sequence[TensorSlice]
    is_table: bool = False
    transposed: bool = False  # Flatten the concatenation to a matrix and transpose it.
    offset: float = 0.0  # Added to the stored values.
    value: Tensor = field(init=False, repr=False)


@dataclass
class Matrix:
    """Declares the weight of a `linear` or `fused_experts` call, which the backend quantizes and packs.

    `experts` has one entry for each expert or attention head, or a single entry for a plain matrix. An entry
    lists the checkpoint tensors that are concatenated along the output dimension to form that matrix. If
    `gated`, an entry is an expert's gate matrix followed by its up matrix.
    """

    experts: Sequence[Sequence[TensorSlice]]
    precision: Precision
    gated: bool = False
    value: Any = field(init=False, repr=False)

    @property
    def sources(self) -> list[TensorSlice]:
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
class WeightScope:
    """Lets a layer declare which checkpoint tensors it needs, and which shard of them this rank loads.

    Tensor names are relative to the scope's prefix, and `scope / "mlp"` returns a scope with "mlp." appended
    to the prefix. Scopes derived from one root share the root's backend and its list of declared weights. A
    weight of another pipeline stage is left out of that list, so it never gets a `value`. A scope also
    provides the rank's tensor parallel collectives.
    """

    ops: Backend
    placement: Placement = field(default_factory=Placement)
    # These four collect what the layers have declared so far.
    declared: list[tuple[Part, Parameter]] = field(default_factory=list)
    divisions: dict[ShardedDimension, None] = field(default_factory=dict)
    # How each cached state is divided among ranks, by its name. A rank holds the whole of any other state.
    cuts: dict[str, HeadShard] = field(default_factory=dict)
    routers: list[RouterOutput] = field(
        default_factory=list
    )  # One for each MoE router on this pipeline stage.
    prefix: str = ""
    part: Part = "text"  # A service loads only the weights of its own part.
    precision: Precision = Precision.ANY
    # The index of the decoder layer. None outside the layers, which means the last pipeline stage.
    layer_index: int | None = None

    def __truediv__(self, name: str | int) -> "WeightScope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def with_precision(self, precision: Precision) -> "WeightScope":
        """Return a scope whose float matrices are quantized no further than `precision` allows."""
        return replace(self, precision=precision)

    def for_vision(self) -> "WeightScope":
        """Return a scope for the vision encoder, which is not sharded.

        Its float matrices are quantized to no fewer than 8 bits.
        """
        return replace(self, part="vision", precision=Precision.HIGH, placement=Placement(), divisions={})

    def layer(self, number: int) -> "WeightScope":
        """Return the scope of the decoder layer with this index."""
        return replace(self / "layers" / number, layer_index=number)

    def on_first_stage(self) -> "WeightScope":
        """Return a scope whose weights belong to the first pipeline stage, as the embeddings do."""
        return replace(self, layer_index=0)

    @property
    def is_on_this_stage(self) -> bool:
        """Return whether this rank's pipeline stage holds the weights that are declared in this scope."""
        layers = self.placement.layers
        return (
            self.placement.is_last
            if self.layer_index is None or layers is None
            else self.layer_index in layers
        )

    def parameters(self, part: Part) -> list[Parameter]:
        """Return this pipeline stage's declared weights for `part`: the text model or the vision encoder."""
        return [parameter for owner, parameter in self.declared if owner == part]

    def shard(self, division: ShardedDimension) -> range:
        """Return this rank's range of the heads, channels or experts that `division` describes.

        The division is recorded, so that parallel sizes that do not fit the model can be rejected.
        """
        self.divisions[division] = None
        index, ranks = self.placement.shard_of(division.among)
        return division.shards(ranks)[index]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over the tensor parallel ranks."""
        return self.all_reduce_many(x)[0]

    def all_reduce_many(self, *partials: Tensor) -> Sequence[Tensor]:
        """Return the sum of each tensor over the tensor parallel ranks, using a single collective."""
        if (ranks := self.placement.tensor).size == 1:
            return partials
        return self.ops.in_torch(ranks.all_reduce, *partials).split_with_sizes(
            [x.shape[1] for x in partials], dim=1
        )

    def all_gather(self, division: ShardedDimension, x: Tensor) -> Tensor:
        """Return all tensor parallel ranks' columns of `x` side by side. `division` gives their widths."""
        if (ranks := self.placement.tensor).size == 1:
            return x
        return self.ops.in_torch(
            partial(ranks.all_gather_columns, widths=list(map(len, division.shards(ranks.size)))), x
        )

    def source(self, name: str, *shape: int) -> TensorSlice:
        """Return a reference to the checkpoint tensor `name` under this prefix, with its expected `shape`.

        The tensor is loaded only if the reference is passed to a method that declares a weight, such as
        `matrix`.
        """
        return TensorSlice(self.prefix + name, shape)

    def array(self, name: str, *shape: int, offset: float = 0.0) -> Array:
        """Declare the whole tensor `name` as a float32 weight, with `offset` added to its values."""
        return self._declare(Array([self.source(name, *shape)], offset=offset))

    def concatenated(self, *sources: TensorSlice, transposed: bool = False) -> Array:
        """Declare a float32 weight that is the concatenation of `sources` along their first dimension."""
        return self._declare(Array(sources, transposed=transposed))

    def table(self, source: TensorSlice) -> Array:
        """Declare an embedding table."""
        return self._declare(Array([source], is_table=True))

    def matrix(self, *sources: TensorSlice) -> Matrix:
        """Declare the weight of one matmul: `sources`, concatenated along the output dimension."""
        return self._declare(Matrix([sources], self.precision))

    def matrices(self, experts: Sequence[Sequence[TensorSlice]], gated: bool = False) -> Matrix:
        """Declare a stack of matrices, one for each expert or head."""
        return self._declare(Matrix(experts, self.precision, gated))

    def _declare(self, parameter: P) -> P:
        if self.is_on_this_stage:
            self.declared.append((self.part, parameter))
        return parameter
