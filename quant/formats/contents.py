"""Lists a checkpoint's weights under the names and shapes that the unquantized model would have."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
import xxhash
from torch import Tensor

from daybreak_core.errors import SetupError
from quant.checkpoint import FLOAT_TYPES, Checkpoint, StoredTensor
from quant.schemes import QuantizedMatrix, StaticScale, WeightFormat

CONVERTED = "converted"  # The dtype of an entry that is computed from several stored tensors.
INTEGER_TYPES = ("I8", "I32", "I64")


@dataclass(frozen=True)
class WeightEntry:
    """Describes one weight of a checkpoint, and holds the function that reads it."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors names it, or CONVERTED.
    read: Callable[[], Tensor | QuantizedMatrix]
    format: WeightFormat | None = None  # Set if `read` gives a quantized matrix.


class CheckpointListing:
    """Holds the listing of a checkpoint's weights while a format's reader converts it.

    `entries` starts as the stored tensors. The reader claims the raw tensors of each quantized matrix, and
    adds one entry for the matrix in their place. Only headers and a few small tensors are read until an
    entry's `read` is called.
    """

    def __init__(self, checkpoint: Checkpoint, wanted: Collection[str], activation_bits: int) -> None:
        """List the stored tensors.

        `wanted` has the names that the model loads. `activation_bits` applies to formats that quantize only
        weights.
        """
        self.checkpoint, self.wanted, self.activation_bits = checkpoint, wanted, activation_bits
        self.entries = {
            name: WeightEntry(stored.shape, stored.dtype, partial(checkpoint.read, name))
            for name, stored in checkpoint.tensors.items()
        }

    def modules_with(self, part: str) -> list[str]:
        """Return the modules that have an entry named `<module>.<part>`."""
        return [name.removesuffix(f".{part}") for name in self.entries if name.endswith(f".{part}")]

    def claim(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Remove a raw tensor from the listing, check its dtype and shape, and return its description.

        The tensor must have one of `shapes`. If none is given, it must be a matrix.
        """
        if self.entries.pop(name, None) is None:
            raise self.error(name, "is missing")
        stored = self.checkpoint.tensors[name]
        if stored.dtype not in dtypes:
            raise self.error(name, f"is {stored.dtype}, not {' or '.join(dtypes)}")
        if not (stored.shape in shapes if shapes else len(stored.shape) == 2 and all(stored.shape)):
            raise self.error(
                name, f"is {list(stored.shape)}, not {list(shapes[0]) if shapes else 'a matrix'}"
            )
        return stored

    def discard(self, module: str, *parts: str) -> None:
        for part in parts:
            self.entries.pop(f"{module}.{part}", None)

    def number(self, name: str) -> float:
        """Claim a one-element tensor, and return its value."""
        self.claim(name, (*FLOAT_TYPES, *INTEGER_TYPES), (1,), (), (1, 1))
        if not math.isfinite(value := self.checkpoint.read(name).item()):
            raise self.error(name, "holds NaN or infinity")
        return value

    def static_scale(self, scale: str, zero_point: str | None) -> StaticScale:
        """Claim the named tensors of a static activation scale, and return their values."""
        static = StaticScale(self.number(scale), round(self.number(zero_point)) if zero_point else 0)
        if static.step <= 0 or not -128 <= static.zero <= 127:
            raise self.error(
                scale, f"is {static.step} with the zero point {static.zero}, which fit no 8-bit code"
            )
        return static

    def scales(self, name: str) -> Tensor:
        if not (scales := self.checkpoint.read(name).float()).isfinite().all():
            raise self.error(name, "holds NaN or infinity")
        return scales

    def add(
        self, module: str, shape: tuple[int, ...], format: WeightFormat, read: Callable[[], QuantizedMatrix]
    ) -> None:
        """List a module's quantized matrix as `<module>.weight`."""
        self.entries[f"{module}.weight"] = WeightEntry(shape, CONVERTED, read, format)
        # Some tools give every layer a bias. Drop one that is all zeros, if the model has no use for it.
        bias = self.entries.get(name := f"{module}.bias")
        if bias and name not in self.wanted and not self.checkpoint.read(name).any():
            del self.entries[name]

    def claim_group_index(self, format: WeightFormat, name: str, inputs: int) -> WeightFormat:
        """Claim a `g_idx` tensor, and return `format` with the activation order that the tensor describes."""
        self.claim(name, INTEGER_TYPES, (inputs,))
        groups, plain = self.checkpoint.read(name).long(), torch.arange(inputs) // format.group
        if groups.equal(plain):
            return format
        if not groups.sort().values.equal(plain):
            raise self.error(name, f"does not make groups of {format.group}")
        return replace(format, order=xxhash.xxh3_64_intdigest(groups.numpy().tobytes()))

    def sort_by_group(self, matrix: QuantizedMatrix, name: str) -> QuantizedMatrix:
        """Reorder a matrix's columns by the `g_idx` tensor `name`, so that each group is contiguous."""
        if not matrix.format.order:
            return matrix
        order = self.checkpoint.read(name).argsort(stable=True)
        return replace(matrix, codes=matrix.codes[:, order], order=order.int())

    def error(self, name: str, what: str) -> SetupError:
        return SetupError(
            f"{name} in {self.checkpoint.folder} {what}. Fetch the model again, and check that its "
            "description of the quantization and any --hf-overrides belong to these weights."
        )


def unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack rows of packed integers into signed int8 codes.

    Each code is stored with half its range added, and the first code is in the lowest bits.
    """
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return (octets ^ 0x80).view(torch.int8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1).view(torch.int8) - 8


def group_size(stated: int | None, inputs: int) -> int:
    """Return the effective group size. None, a value below 1, or one past the row's length means the row."""
    return stated if stated and 0 < stated < inputs else inputs
