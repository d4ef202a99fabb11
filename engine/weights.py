"""From a checkpoint to the values of a model's declared parameters, by way of the weight cache."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from engine.backends import Backend
from engine.backends.reference import PackedMatrices
from engine.numerics import Numerics
from engine.parameters import Array, Matrix, Parameter, Source
from mesh.errors import SetupError
from quant import mxfp4
from quant.cache import WeightCache
from quant.checkpoint import FLOAT_TYPES, Checkpoint
from quant.rounding import dequantize, quantize
from quant.schemes import GROUP, Precision, QuantizedMatrix, WeightFormat, format_for


def check_tensors(checkpoint: Checkpoint, parameters: Sequence[Parameter], extras: str) -> None:
    """Refuse a checkpoint that does not hold exactly what is declared, plus names that match `extras`."""
    wanted = {source.name: source for parameter in parameters for source in parameter.sources}
    stored = mxfp4.as_matrices(checkpoint.tensors)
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
            if stored[name].dtype not in (*FLOAT_TYPES, mxfp4.DTYPE)
        ],
    }
    if found := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise SetupError(
            f"The checkpoint in {checkpoint.folder} {'; and it '.join(found)}. "
            "Check that config.json and any --hf-overrides belong to these weights."
        )


def _fits(shape: tuple[int, ...], source: Source) -> bool:
    return math.prod(shape) >= source.shape[0] if source.padded else shape == source.shape


def _some(names: Collection[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, cache: WeightCache, ops: Backend, numerics: Numerics) -> None:
        self._checkpoint, self._cache, self._ops, self._numerics = checkpoint, cache, ops, numerics
        self._stored = mxfp4.as_matrices(checkpoint.tensors)
        self.digest = cache.content_digest(checkpoint)

    def load(self, parameters: Sequence[Parameter], label: str) -> None:
        ops, numerics = self._ops, self._numerics
        layout = (ops.name, ops.packing_version, numerics.version, numerics.scheme, numerics.float_dtype)
        cached = self._cache.get(
            repr((self.digest, layout, parameters)), lambda: self._pack(parameters, label)
        )
        by_parameter: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in cached.items():
            owner, name = key.split("/")
            by_parameter[int(owner)][name] = tensor
        for number, parameter in enumerate(parameters):
            tensors = by_parameter[number]
            if isinstance(parameter, Array):
                parameter.value = tensors["value"].to(ops.device)
            else:
                shape, exact = (parameter.outputs, parameter.inputs), parameter.precision is Precision.FLOAT
                parameter.value = ops.bind(PackedMatrices(tensors, self._format(parameter), *shape, exact))

    def _format(self, matrix: Matrix) -> WeightFormat | None:
        if all(self._stored[s.name].dtype == mxfp4.DTYPE and _keeps_groups(s) for s in matrix.sources):
            return mxfp4.weight_format(self._numerics.activation_bits)
        return format_for(self._numerics.scheme, matrix.precision, matrix.inputs)

    def _pack(self, parameters: Sequence[Parameter], label: str) -> Iterator[tuple[str, Tensor]]:
        """One packed parameter is in memory at a time, and one of its experts unpacked."""
        scheme = self._numerics.scheme
        task = f"Packing {label}" if scheme == "none" else f"Quantizing {label} to {scheme}"
        for number, parameter in enumerate(track(parameters, task, console=Console(stderr=True))):
            packed = (
                self._pack_array(parameter) if isinstance(parameter, Array) else self._pack_all(parameter)
            )
            while packed:
                name = next(iter(packed))
                yield f"{number}/{name}", packed.pop(name)

    def _pack_array(self, array: Array) -> dict[str, Tensor]:
        value = _joined([self._read(source) for source in array.sources])
        if array.transposed:
            value = value.flatten(1).T
        return {"value": self._cast(value) if array.is_table else value.float()}

    def _pack_all(self, matrix: Matrix) -> dict[str, Tensor]:
        format, stacks = self._format(matrix), {}
        for number, sources in enumerate(matrix.experts):
            for name, tensor in self._ops.pack(self._matrix(matrix, sources, format), matrix.gated).items():
                if name not in stacks:
                    stacks[name] = tensor.new_empty(len(matrix.experts), *tensor.shape)
                stacks[name][number] = tensor
        return stacks

    def _matrix(
        self, matrix: Matrix, sources: Sequence[Source], format: WeightFormat | None
    ) -> Tensor | QuantizedMatrix:
        if format and format.fp4:
            parts = [mxfp4.read(self._checkpoint, s.name, format, s.rows, s.columns) for s in sources]
            return QuantizedMatrix(
                format, _joined([p.codes for p in parts]), _joined([p.scales for p in parts])
            )
        values = _joined([self._read(source).reshape(source.matrix_shape) for source in sources])
        if format:
            return quantize(values, format)
        return values if matrix.precision is Precision.FLOAT else self._cast(values)

    def _cast(self, values: Tensor) -> Tensor:
        return values.to(self._numerics.float_dtype or values.dtype)

    def _read(self, source: Source) -> Tensor:
        if (
            self._stored[source.name].dtype == mxfp4.DTYPE
        ):  # It is cut across its groups, or joined to float weights.
            values = dequantize(mxfp4.read(self._checkpoint, source.name, mxfp4.weight_format(16)))
        else:
            values = self._checkpoint.read(source.name, source.index)
        if source.padded:
            values = values.flatten()[: source.shape[0]]
        if source.rows:
            values = values[source.rows.start : source.rows.stop]
        if source.columns:
            values = values[:, source.columns.start : source.columns.stop]
        if not all(bound.isfinite() for bound in values.aminmax()):
            raise SetupError(
                f"{source.name} in {self._checkpoint.folder} holds NaN or infinity. Fetch the model again."
            )
        return values.T if source.transposed else values


def _keeps_groups(source: Source) -> bool:
    columns = source.columns or range(0)
    return not (source.transposed or columns.start % GROUP or columns.stop % GROUP)


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)
