"""Which matrices are quantized, and which of them get 8 bits within a size."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from daybreak_core.errors import SetupError
from daybreak_core.settings import Quantization
from daybreak_engine.calibration.layerwise import LayerwiseModel
from daybreak_engine.layers.parameters import Array, Matrix
from quant.schemes import GROUP_SIZE, Precision, WeightFormat, format_for
from quant.writer import listing_bytes, stored_bytes

DEFAULT_ROOM = 0.08  # For raising matrices to 8 bits, as a share of what all take in 4.
CONFIG_BYTES = 8192  # For config.json and the manifest, besides the names that they list.


def name_of(matrix: Matrix) -> str:
    return matrix.experts[0][0].name


def layer_of(name: str) -> int | None:
    match = re.search(r"\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


class Budget:
    """Routed experts all keep the scheme's format, as other engines require.

    Embeddings and the output head stay in float, unless the size is below the default.
    """

    def __init__(
        self,
        layerwise: LayerwiseModel,
        scheme: Quantization,
        rotates: bool,
        max_size: int | None,
        others: int,
    ) -> None:
        """`others` is the size of the files that are copied."""
        self._layerwise, self._others = layerwise, others + CONFIG_BYTES
        self.formats: dict[str, WeightFormat] = {}  # By tensor.
        self._raised: dict[str, tuple[Matrix, WeightFormat]] = {}

        def format_of(precision: Precision, inputs: int) -> WeightFormat | None:
            format = format_for(scheme, precision, inputs)
            return replace(format, rotation=0) if format and not rotates else format

        tables = [
            each.sources[0] for each in layerwise.parameters if isinstance(each, Array) and each.is_table
        ]
        for matrix in layerwise.matrices:
            if layer_of(name_of(matrix)) is None:
                tables += matrix.sources
            elif not any(s.rows for s in matrix.sources) and (
                format := format_of(matrix.precision, matrix.inputs)
            ):
                self._set(matrix, format)
                high = format_of(Precision.HIGH, matrix.inputs)
                if high and format.bits == 4 and len(matrix.experts) == 1:
                    self._raised[name_of(matrix)] = matrix, high
        if not self.formats:
            raise SetupError(f"No matrix of this model has a width that is a multiple of {GROUP_SIZE}.")

        weights = sum(math.prod(layerwise.sources.entries[name].shape) for name in self.formats)
        default = self.size() + (int(weights / 2 * DEFAULT_ROOM) if self._raised else 0)
        self.max_size = max_size or default
        if self.max_size < default:
            self.formats |= {
                s.name: WeightFormat(8, s.shape[1], 16) for s in tables if s.shape[1] % GROUP_SIZE == 0
            }
        if self.max_size < self.size():
            raise SetupError(
                f"--max-size is {self.max_size} bytes, but this model needs {self.size()} in {scheme}. "
                "Raise it."
            )
        room = self.max_size - self.size()
        if sum(map(self._cost, self._raised)) <= room:
            self.raise_worst(dict.fromkeys(self._raised, 1.0))
        elif min(map(self._cost, self._raised)) > room:
            self._raised.clear()

    @property
    def candidates(self) -> dict[str, WeightFormat]:
        """The matrices among which only a measurement can choose."""
        return {name: self.formats[name] for name in self._raised}

    def raise_worst(self, divergences: Mapping[str, float]) -> None:
        room = self.max_size - self.size()
        for name in sorted(self._raised, key=lambda name: -divergences[name] / self._cost(name)):
            if (cost := self._cost(name)) <= room:
                room -= cost
                self._set(*self._raised[name])
        self._raised.clear()

    def size(self) -> int:
        """Of the whole folder, at most."""
        total, sources = self._others, self._layerwise.sources
        for name, source in {s.name: s for each in self._layerwise.parameters for s in each.sources}.items():
            shape = sources.entries[name].shape
            if format := self.formats.get(name):
                total += stored_bytes(name, shape[0], shape[1], format)
            else:
                total += math.prod(shape) * sources.dtype(source).itemsize + listing_bytes(name)
        return total

    def _set(self, matrix: Matrix, format: WeightFormat) -> None:
        self.formats |= dict.fromkeys((source.name for source in matrix.sources), format)

    def _cost(self, name: str) -> int:
        matrix, high = self._raised[name]
        low, new = (stored_bytes(name, matrix.outputs, matrix.inputs, f) for f in (self.formats[name], high))
        return new - low
