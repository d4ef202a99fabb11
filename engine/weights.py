"""From a checkpoint to the values of a model's declared parameters, by way of the weight cache."""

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
from quant.cache import WeightCache
from quant.checkpoint import FLOAT_TYPES, Checkpoint
from quant.rounding import quantize
from quant.schemes import Precision, WeightFormat, format_for


def check_tensors(checkpoint: Checkpoint, parameters: Sequence[Parameter], extras: str) -> None:
    """Refuse a checkpoint that does not hold exactly what is declared, plus names that match `extras`."""
    wanted = {source.name: source.shape for parameter in parameters for source in parameter.sources}
    stored = checkpoint.tensors
    both = [name for name in wanted if name in stored]
    faults = {
        "lacks": [name for name in wanted if name not in stored],
        "has tensors that nothing uses:": [
            n for n in stored if n not in wanted and not re.fullmatch(extras, n)
        ],
        "has wrong shapes:": [
            f"{name} is {list(stored[name].shape)}, not {list(wanted[name])}"
            for name in both
            if stored[name].shape != wanted[name]
        ],
        "has types that are not float:": [
            f"{name} is {stored[name].dtype}" for name in both if stored[name].dtype not in FLOAT_TYPES
        ],
    }
    if found := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise SetupError(
            f"The checkpoint in {checkpoint.folder} {'; and it '.join(found)}. "
            "Check that config.json and any --hf-overrides belong to these weights."
        )


def _some(names: Collection[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, cache: WeightCache, ops: Backend, numerics: Numerics) -> None:
        self._checkpoint, self._cache, self._ops, self._numerics = checkpoint, cache, ops, numerics
        self.digest = cache.content_digest(checkpoint)

    def load(self, parameters: Sequence[Parameter], label: str) -> None:
        ops, numerics = self._ops, self._numerics
        layout = (ops.name, ops.packing_version, numerics.version, numerics.scheme, numerics.float_dtype)
        cached = self._cache.get(
            repr((self.digest, layout, parameters)), lambda: self._pack(parameters, label)
        )
        by_parameter: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in cached.items():
            number, name = key.split("/")
            by_parameter[int(number)][name] = tensor
        for number, parameter in enumerate(parameters):
            tensors = by_parameter[number]
            if isinstance(parameter, Array):
                parameter.value = tensors["value"].to(ops.device)
            else:
                shape = parameter.outputs, parameter.inputs
                parameter.value = ops.bind(PackedMatrices(tensors, self._format(parameter), *shape))

    def _format(self, matrix: Matrix) -> WeightFormat | None:
        return format_for(self._numerics.scheme, matrix.precision, matrix.inputs)

    def _pack(self, parameters: Sequence[Parameter], label: str) -> Iterator[tuple[str, Tensor]]:
        """One parameter is in memory at a time."""
        scheme = self._numerics.scheme
        task = f"Packing {label}" if scheme == "none" else f"Quantizing {label} to {scheme}"
        for number, parameter in enumerate(track(parameters, task, console=Console(stderr=True))):
            if isinstance(parameter, Array):
                value = torch.cat([self._read(source) for source in parameter.sources])
                yield f"{number}/value", self._cast(value) if parameter.is_table else value.float()
                continue
            experts = [self._pack_matrix(parameter, sources) for sources in parameter.experts]
            for name in list(experts[0]):
                yield f"{number}/{name}", torch.stack([expert.pop(name) for expert in experts])

    def _pack_matrix(self, matrix: Matrix, sources: Sequence[Source]) -> dict[str, Tensor]:
        values = torch.cat([self._read(source).reshape(source.matrix_shape) for source in sources])
        if format := self._format(matrix):
            return self._ops.pack(quantize(values, format), matrix.gated)
        return self._ops.pack(
            values if matrix.precision is Precision.FLOAT else self._cast(values), matrix.gated
        )

    def _cast(self, values: Tensor) -> Tensor:
        return values.to(self._numerics.float_dtype or values.dtype)

    def _read(self, source: Source) -> Tensor:
        values = self._checkpoint.read(source.name, source.index)
        if not all(bound.isfinite() for bound in values.aminmax()):
            raise SetupError(
                f"{source.name} in {self._checkpoint.folder} holds NaN or infinity. Fetch the model again."
            )
        return values
