"""What a checkpoint holds, under the names and shapes that its float original would have."""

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

CONVERTED = "converted"  # The type of an entry that is computed from several tensors.
INTEGER_TYPES = ("I8", "I32", "I64")


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it, or CONVERTED.
    read: Callable[[], Tensor | QuantizedMatrix]
    format: WeightFormat | None = None  # Set if `read` gives a quantized matrix.


class Contents:
    """At first the stored tensors. A format's reader claims some, and lists the matrices that they make.

    Until an entry is read, only headers and a few small tensors are.
    """

    def __init__(self, checkpoint: Checkpoint, wanted: Collection[str], activation_bits: int) -> None:
        """`activation_bits` is for formats that leave activations open."""
        self.checkpoint, self.wanted, self.activation_bits = checkpoint, wanted, activation_bits
        self.entries = {
            name: Entry(stored.shape, stored.dtype, partial(checkpoint.read, name))
            for name, stored in checkpoint.tensors.items()
        }

    def modules_with(self, part: str) -> list[str]:
        return [name.removesuffix(f".{part}") for name in self.entries if name.endswith(f".{part}")]

    def claim(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Take a tensor off the list. It must have one of the shapes, or with none given be a matrix."""
        if self.entries.pop(name, None) is None:
            raise self.fault(name, "is missing")
        stored = self.checkpoint.tensors[name]
        if stored.dtype not in dtypes:
            raise self.fault(name, f"is {stored.dtype}, not {' or '.join(dtypes)}")
        if not (stored.shape in shapes if shapes else len(stored.shape) == 2 and all(stored.shape)):
            raise self.fault(
                name, f"is {list(stored.shape)}, not {list(shapes[0]) if shapes else 'a matrix'}"
            )
        return stored

    def discard(self, module: str, *parts: str) -> None:
        for part in parts:
            self.entries.pop(f"{module}.{part}", None)

    def number(self, name: str) -> float:
        self.claim(name, (*FLOAT_TYPES, *INTEGER_TYPES), (1,), (), (1, 1))
        if not math.isfinite(value := self.checkpoint.read(name).item()):
            raise self.fault(name, "holds NaN or infinity")
        return value

    def static_scale(self, scale: str, zero_point: str | None) -> StaticScale:
        static = StaticScale(self.number(scale), round(self.number(zero_point)) if zero_point else 0)
        if static.step <= 0 or not -128 <= static.zero <= 127:
            raise self.fault(
                scale, f"is {static.step} with the zero point {static.zero}, which fit no 8-bit code"
            )
        return static

    def scales(self, name: str) -> Tensor:
        if not (scales := self.checkpoint.read(name).float()).isfinite().all():
            raise self.fault(name, "holds NaN or infinity")
        return scales

    def add(
        self, module: str, shape: tuple[int, ...], format: WeightFormat, read: Callable[[], QuantizedMatrix]
    ) -> None:
        self.entries[f"{module}.weight"] = Entry(shape, CONVERTED, read, format)
        # Some writers give every layer a bias.
        bias = self.entries.get(name := f"{module}.bias")
        if bias and name not in self.wanted and not self.checkpoint.read(name).any():
            del self.entries[name]

    def with_order(self, format: WeightFormat, name: str, inputs: int) -> WeightFormat:
        """Claim the tensor that gives each input's group."""
        self.claim(name, INTEGER_TYPES, (inputs,))
        groups, plain = self.checkpoint.read(name).long(), torch.arange(inputs) // format.group
        if groups.equal(plain):
            return format
        if not groups.sort().values.equal(plain):
            raise self.fault(name, f"does not make groups of {format.group}")
        return replace(format, order=xxhash.xxh3_64_intdigest(groups.numpy().tobytes()))

    def in_order(self, matrix: QuantizedMatrix, name: str) -> QuantizedMatrix:
        """Bring each group's columns together."""
        if not matrix.format.order:
            return matrix
        order = self.checkpoint.read(name).argsort(stable=True)
        return replace(matrix, codes=matrix.codes[:, order], order=order.int())

    def fault(self, name: str, what: str) -> SetupError:
        return SetupError(
            f"{name} in {self.checkpoint.folder} {what}. Fetch the model again, and check that its "
            "description of the quantization and any --hf-overrides belong to these weights."
        )


def unpack(words: Tensor, bits: int) -> Tensor:
    """From rows of integers that hold codes plus half their range, lowest first, to int8 codes."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return (octets ^ 0x80).view(torch.int8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1).view(torch.int8) - 8


def group_size(stated: int | None, inputs: int) -> int:
    """Formats have several ways to say that a whole row is one group."""
    return stated if stated and 0 < stated < inputs else inputs
