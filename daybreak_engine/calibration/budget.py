"""Chooses which matrices are quantized, and which 4-bit ones are promoted to 8 bits within a size limit."""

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

# The default space for promoting matrices to 8 bits, as a fraction of the size of all weights in 4 bits.
DEFAULT_HEADROOM = 0.08
CONFIG_BYTES = 8192  # Reserved for config.json and the manifest, apart from the tensor names in them.


def name_of(matrix: Matrix) -> str:
    """Return the name of a matrix's first checkpoint tensor, by which calibration refers to the matrix."""
    return matrix.experts[0][0].name


def layer_of(name: str) -> int | None:
    """Return the decoder layer's index in a tensor's name, or None for a tensor outside the layers."""
    match = re.search(r"\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


class SizeBudget:
    """Assigns a quantization format to each tensor, so that the output checkpoint fits in `max_size` bytes.

    Spare space is used to store some 4-bit matrices in 8 bits. Routed experts all keep the requested format,
    because other engines require that. A matrix that is only part of a tensor, such as half of MLA's
    `kv_b_proj`, stays in float. The embeddings and the LM head also stay in float, but become 8-bit if
    `max_size` is below its default.
    """

    def __init__(
        self,
        layerwise: LayerwiseModel,
        scheme: Quantization,
        rotates: bool,
        max_size: int | None,
        copied_bytes: int,
    ) -> None:
        """Choose each weight matrix's initial format under `scheme`, and set the output's size limit.

        `max_size` limits the whole output folder, in bytes. None means the size under `scheme`, plus some
        room to promote 4-bit matrices to 8 bits. A limit below that default also puts the embeddings and the
        output head in 8 bits. Raises SetupError if the output is still too large. If there is room for every
        possible promotion, all are made at once.

        `layerwise` is the model to quantize. `rotates` allows Hadamard rotations. `copied_bytes` is the size
        of the files that are copied to the output unchanged, such as the tokenizer's.
        """
        self._layerwise, self._fixed_bytes = layerwise, copied_bytes + CONFIG_BYTES
        self.formats: dict[str, WeightFormat] = {}  # By tensor name. Tensors that stay in float are absent.
        self._promotions: dict[str, tuple[Matrix, WeightFormat]] = {}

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
                    self._promotions[name_of(matrix)] = matrix, high
        if not self.formats:
            raise SetupError(f"No matrix of this model has a width that is a multiple of {GROUP_SIZE}.")

        weights = sum(math.prod(layerwise.sources.entries[name].shape) for name in self.formats)
        default = self.size() + (int(weights / 2 * DEFAULT_HEADROOM) if self._promotions else 0)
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
        headroom = self.max_size - self.size()
        if sum(map(self._cost, self._promotions)) <= headroom:
            self.promote_most_sensitive(dict.fromkeys(self._promotions, 1.0))
        elif min(map(self._cost, self._promotions)) > headroom:
            self._promotions.clear()

    @property
    def candidates(self) -> dict[str, WeightFormat]:
        """The 4-bit matrices that compete for promotion to 8 bits, with their current formats.

        This is empty if all or none of them fit, since their sensitivity then need not be measured.
        """
        return {name: self.formats[name] for name in self._promotions}

    def promote_most_sensitive(self, divergences: Mapping[str, float]) -> None:
        """Switch the most sensitive 4-bit matrices to 8 bits, as far as the size limit allows.

        `divergences` has the KL divergence that quantizing each matrix alone causes. Matrices with the most
        divergence per extra byte go first, and one that does not fit is skipped. Afterwards, `candidates` is
        empty.
        """
        headroom = self.max_size - self.size()
        for name in sorted(self._promotions, key=lambda name: -divergences[name] / self._cost(name)):
            if (cost := self._cost(name)) <= headroom:
                headroom -= cost
                self._set(*self._promotions[name])
        self._promotions.clear()

    def size(self) -> int:
        """Return an upper bound on the output folder's size in bytes, with the current formats."""
        total, sources = self._fixed_bytes, self._layerwise.sources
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
        """Return the extra bytes that the matrix `name` would take in 8 bits instead of 4."""
        matrix, high = self._promotions[name]
        low, new = (stored_bytes(name, matrix.outputs, matrix.inputs, f) for f in (self.formats[name], high))
        return new - low
