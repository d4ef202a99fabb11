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
    """Holds a list of a checkpoint's weights, which the reader of a format such as GPTQ or AWQ edits.

    `entries` starts with one entry per stored tensor. For each quantized matrix, a reader removes the raw
    tensors, such as `qweight` and `scales`, with `claim`, and then adds one entry for the whole matrix. Only
    headers and a few small tensors are read until an entry's `read` is called.
    """

    def __init__(self, checkpoint: Checkpoint, wanted: Collection[str], activation_bits: int) -> None:
        """Start the list with one entry for each tensor that the checkpoint stores.

        `wanted` holds the tensor names that the model loads. `activation_bits` (8 or 16) is the activation
        precision to use with weight-only formats such as GPTQ.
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
        """Remove a raw tensor, such as a `qweight`, from the list of weights, and return its metadata.

        Raises a SetupError unless the tensor exists and has one of `dtypes` and one of `shapes`. If no shape
        is given, any non-empty 2-D shape is accepted.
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
        """Return the value of the one-element tensor `name`, and remove it from the list of weights."""
        self.claim(name, (*FLOAT_TYPES, *INTEGER_TYPES), (1,), (), (1, 1))
        if not math.isfinite(value := self.checkpoint.read(name).item()):
            raise self.error(name, "holds NaN or infinity")
        return value

    def static_scale(self, scale: str, zero_point: str | None) -> StaticScale:
        """Read a static activation scale and zero point, and remove their tensors from the list of weights.

        `scale` and `zero_point` are tensor names. `zero_point` is None for symmetric quantization.
        """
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
        """Add a quantized matrix to the list of weights, as `<module>.weight`. `read` loads it on demand.

        Also removes the module's bias from the list, if it is all zeros and the model does not load it.
        """
        self.entries[f"{module}.weight"] = WeightEntry(shape, CONVERTED, read, format)
        # Some tools give every layer a bias. Drop one that is all zeros, if the model has no use for it.
        bias = self.entries.get(name := f"{module}.bias")
        if bias and name not in self.wanted and not self.checkpoint.read(name).any():
            del self.entries[name]

    def claim_group_index(self, format: WeightFormat, name: str, inputs: int) -> WeightFormat:
        """Validate the GPTQ `g_idx` tensor `name`, and remove it from `entries`, as it is not a weight.

        `g_idx` gives the quantization group of each column of a matrix, and `inputs` is the number of
        columns. Returns `format` unchanged if the groups are in order. Otherwise (act-order), returns a copy
        whose `order` is a hash of `g_idx`, so that formats with different column orders compare unequal.
        """
        self.claim(name, INTEGER_TYPES, (inputs,))
        groups, plain = self.checkpoint.read(name).long(), torch.arange(inputs) // format.group
        if groups.equal(plain):
            return format
        if not groups.sort().values.equal(plain):
            raise self.error(name, f"does not make groups of {format.group}")
        return replace(format, order=xxhash.xxh3_64_intdigest(groups.numpy().tobytes()))

    def sort_by_group(self, matrix: QuantizedMatrix, name: str) -> QuantizedMatrix:
        """Return a matrix with its columns reordered by the `g_idx` tensor `name`, so groups are contiguous.

        The result's `order` holds the permutation. If the matrix's format has no column order, the matrix is
        returned unchanged and `name` is not read.
        """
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
    """Unpack rows of integers that hold several `bits`-bit quantized values into one signed int8 per value.

    The first value is in the lowest bits. Values are stored unsigned, so 2^(bits - 1) is subtracted from
    each.
    """
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return (octets ^ 0x80).view(torch.int8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1).view(torch.int8) - 8


def group_size(stated: int | None, inputs: int) -> int:
    """Return the number of input channels that share a scale, given the config's group size `stated`.

    If `stated` is None, below 1 or above `inputs`, one group spans all `inputs` channels.
    """
    return stated if stated and 0 < stated < inputs else inputs
