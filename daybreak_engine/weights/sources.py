"""Reads the tensors that a model declares from a checkpoint, in whatever format they are stored."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_engine.layers.parameters import Array, Matrix, Parameter, TensorSlice
from quant.checkpoint import FLOAT_TYPES, Checkpoint
from quant.formats import list_entries
from quant.formats.contents import CONVERTED, WeightEntry
from quant.rtn import to_float_matrix
from quant.schemes import (
    GROUP_SIZE,
    MAX_INT8_INPUTS,
    ROTATIONS,
    STATIC_SCALES,
    Precision,
    QuantizedMatrix,
    WeightFormat,
    concat_rows,
)

EXPANDED, DYNAMIC = "are expanded to float", "get a scale for each token"

FormatOf = Callable[
    [TensorSlice], WeightFormat | None
]  # Returns a tensor's stored format, or None for float.


class CheckpointReader:
    """Reads declared tensors, or slices of them, from a checkpoint as float or quantized values."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        parameters: Sequence[Parameter],
        extras: str,
        activation_bits: int = 16,
    ) -> None:
        """Index the checkpoint's tensors, and check them against those that `parameters` declare.

        Raise SetupError if a declared tensor is missing or has the wrong shape or dtype, or if an undeclared
        one is present whose name does not match the regular expression `extras`. `activation_bits` is the
        precision of the activations that weights which are stored quantized will be multiplied by.
        """
        wanted = {source.name: source for parameter in parameters for source in parameter.sources}
        self.checkpoint = checkpoint
        self.entries = list_entries(checkpoint, model.quantization, wanted, activation_bits)
        stated = model.config.get("dtype") or model.config.get("torch_dtype")
        self._usual_dtype = getattr(torch, stated if stated in ("float32", "float16") else "bfloat16")
        description = json.dumps([model.quantization, str(self._usual_dtype)], sort_keys=True).encode()
        self.description_digest = hashlib.sha256(description).hexdigest() if model.quantization else ""
        self._last: tuple[str, Tensor | QuantizedMatrix] | None = None
        if found := [
            f"{fault} {abbreviate_names(names)}"
            for fault, names in find_mismatches(self.entries, wanted, extras).items()
        ]:
            raise SetupError(
                f"The checkpoint in {self.checkpoint.folder} {'; and it '.join(found)}. "
                "Check that config.json and any --hf-overrides belong to these weights."
            )

    def dtype(self, source: TensorSlice) -> torch.dtype:
        """Return a tensor's stored float dtype, or the model's dtype if it is stored quantized."""
        return FLOAT_TYPES.get(self.entries[source.name].dtype, self._usual_dtype)

    def format(self, source: TensorSlice) -> WeightFormat | None:
        """Return the quantized format in which a tensor is stored, or None if it is float."""
        return self.entries[source.name].format

    def quantized(self, sources: Sequence[TensorSlice], format: WeightFormat) -> QuantizedMatrix:
        """Read the quantized tensors `sources`, and concatenate their rows into one matrix of `format`.

        The values are not quantized again, so `format` must be the one that `stored_format` chose for them.
        """
        parts = []
        for source in sources:
            part = self._rows(source)
            assert isinstance(part, QuantizedMatrix)
            parts.append(part.regrouped(format, source.columns or range(source.shape[1])))
        return concat_rows(parts)

    def matrix(self, sources: Sequence[TensorSlice], dtype: torch.dtype | None = None) -> Tensor:
        """Read the tensors `sources` as floats, and concatenate their rows into one matrix.

        If `dtype` is None, a float tensor keeps its stored dtype, and a quantized one becomes float32.
        """
        return _joined([self.floats(source, dtype).reshape(source.matrix_shape) for source in sources])

    def array(self, array: Array, table_dtype: torch.dtype | None) -> Tensor:
        """Return the value of a parameter that backends do not pack, such as a norm's weights.

        An embedding table is in `table_dtype`, or as stored if that is None. Anything else is float32.
        """
        dtype = (table_dtype or self.dtype(array.sources[0])) if array.is_table else torch.float32
        value = _joined([self.floats(source, dtype) for source in array.sources])
        value = value + array.offset if array.offset else value
        return value.flatten(1).T if array.transposed else value

    def floats(self, source: TensorSlice, dtype: torch.dtype | None = None) -> Tensor:
        """Return one declared slice of a tensor as floats. Raise SetupError if it holds NaN or infinity.

        If `dtype` is None, a float tensor keeps its stored dtype, and a quantized one becomes float32.
        """
        values = self._rows(source)
        if isinstance(values, QuantizedMatrix):
            values = to_float_matrix(values, dtype or torch.float32)
        if source.columns:
            values = values[:, source.columns.start : source.columns.stop]
        if not all(bound.isfinite() for bound in values.aminmax()):
            raise SetupError(
                f"{source.name} in {self.checkpoint.folder} holds NaN or infinity. Fetch the model again."
            )
        return (values.T if source.transposed else values).to(dtype or values.dtype)

    def _rows(self, source: TensorSlice) -> Tensor | QuantizedMatrix:
        """Read the checkpoint tensor that `source` names, and return the rows that `source` selects.

        If only some rows are selected, the whole tensor is kept until the next call. A tensor that is split
        by attention head is then read only once for all its heads.
        """
        values = self._last[1] if self._last and self._last[0] == source.name else None
        self._last = None
        if values is None:
            values = self.entries[source.name].read()
        if source.rows:
            self._last = source.name, values
        rows = slice(source.rows.start, source.rows.stop) if source.rows else slice(None)
        if isinstance(values, QuantizedMatrix):
            return values.rows(rows)
        return (values.flatten()[: source.shape[0]] if source.padded else values)[rows]


def find_mismatches(
    stored: Mapping[str, WeightEntry], wanted: Mapping[str, TensorSlice], extras: str
) -> dict[str, list[str]]:
    """Compare a checkpoint's `stored` tensors with the `wanted` tensors that a model needs.

    Return a dict from each kind of mismatch found, such as "lacks", to the tensors affected. Unneeded tensors
    are allowed if their names match the regular expression `extras`.
    """
    both = [name for name in wanted if name in stored]
    faults = {
        "lacks": [name for name in wanted if name not in stored],
        "has tensors that nothing uses:": [
            n for n in stored if n not in wanted and not re.fullmatch(extras, n)
        ],
        "has wrong shapes:": [
            f"{name} is {list(stored[name].shape)}, not {list(wanted[name].shape)}"
            for name in both
            if not _fits(stored[name].shape, wanted[name])
        ],
        "has types that are not float:": [
            f"{name} is {stored[name].dtype}"
            for name in both
            if stored[name].dtype not in (*FLOAT_TYPES, CONVERTED)
        ],
    }
    return {fault: names for fault, names in faults.items() if names}


def stored_format(
    matrix: Matrix, format_of: FormatOf, extras: Collection[str]
) -> tuple[WeightFormat | None, tuple[str, str] | None]:
    """Choose the format in which a matrix that is stored quantized can run without being quantized again.

    Return `(format, change)`. `format` is None if the matrix must be expanded to float. `change` is None if
    the matrix runs exactly as stored, and is otherwise two phrases for a warning: what is done instead, and
    why. `format_of` returns a tensor's stored format, and `extras` are the optional format features that the
    backend supports, such as zero points.
    """
    formats = set()
    for source in matrix.sources:
        stored = format_of(source)
        if stored is None:
            return None, (EXPANDED, "they are joined to float weights")
        if obstacle := _obstacle(stored, source):
            return None, (EXPANDED, obstacle)
        is_int4 = stored.bits == 4
        group = GROUP_SIZE if is_int4 else matrix.inputs
        formats.add(replace(stored, group=group, fine_scales=is_int4 and stored.fine_scales))
    format, *others = formats
    dynamic, *different = {replace(each, static=None) for each in formats}
    if matrix.precision is Precision.FLOAT:
        return None, (EXPANDED, "they are routers or gates")
    if different:
        return None, (EXPANDED, "they are joined to weights of another format or column order")
    if lacking := sorted(dynamic.extras.difference(extras)):
        return None, (EXPANDED, f"this backend takes no {lacking[0]}")
    if others:
        return dynamic, (DYNAMIC, "they share their input, but not its static scale")
    if format.static and STATIC_SCALES not in extras:
        return dynamic, (DYNAMIC, f"this backend takes no {STATIC_SCALES}")
    return format, None


def _obstacle(stored: WeightFormat, source: TensorSlice) -> str | None:
    """Return why no kernel can run this slice of a quantized tensor as stored, or None if one can."""
    width, unit = source.shape[1], max(GROUP_SIZE, stored.rotation)
    columns = source.columns or range(width)
    if source.transposed:
        return "they are used transposed"
    if stored.rotation and (stored.rotation not in ROTATIONS or stored.order):
        return f"no kernel has their rotation in blocks of {stored.rotation}"
    if columns.start % unit or columns.stop % unit:
        return f"their width, or a rank's share of it, is no multiple of {unit}"
    if stored.order and len(columns) < width:
        return "ranks share their reordered columns"
    if stored.bits == 8 and (stored.group < width or stored.zero_points or len(columns) > MAX_INT8_INPUTS):
        return "8-bit kernels take one scale for a row, and no zero points"
    if stored.group < width and stored.group % GROUP_SIZE:
        return f"their groups of {stored.group} are no multiple of {GROUP_SIZE}"
    return None


def _fits(shape: tuple[int, ...], source: TensorSlice) -> bool:
    return math.prod(shape) >= source.shape[0] if source.padded else shape == source.shape


def abbreviate_names(names: Collection[str], limit: int = 4) -> str:
    """Join the first few names with commas for a message, and say how many more there are."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(list(names)[:limit]) + rest


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
