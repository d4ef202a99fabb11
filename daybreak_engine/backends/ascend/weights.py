"""Matrices in the forms that the NPU multiplies by: [inputs, outputs], alone or in a stack.

A stack holds experts or heads, and meets rows that are sorted by matrix, with a count for each.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.ascend.tensors import cast, filled, hadamard, hadamard_gain, joined, npu
from daybreak_engine.backends.reference import PackedMatrices
from quant.schemes import FP4_LEVELS, QuantizedMatrix

MAX_SIDE, MAX_MATRICES = 65535, 1024
OUTPUT_STEP = 32  # NZ tiles and int4 words must be whole.
PIECE = 61440  # A wider matrix, such as an output head, is cut into pieces of this many outputs.
NZ = 29  # The tiled format that the matrix unit reads directly.


def pack(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """Two 4-bit codes to a byte. The device's own layouts are not published, so `bind` makes those."""
    low, high = matrix.codes.chunk(2, dim=1)
    zeros = {} if matrix.zeros is None else {"zeros": matrix.zeros}
    return {"nibbles": low & 15 | high << 4, "scales": matrix.scales, **zeros}


def codes_of(packed: PackedMatrices, index: int) -> Tensor:
    if "codes" in packed.tensors:
        return packed.tensors["codes"][index]
    nibbles = packed.tensors["nibbles"][index]
    codes = torch.cat([nibbles << 4, nibbles], dim=1) >> 4
    return codes & 15 if packed.format and packed.format.fp4 else codes


def count_of(packed: PackedMatrices) -> int:
    return len(next(iter(packed.tensors.values())))


def obstacle(packed: PackedMatrices) -> str | None:
    """What puts a weight outside the operators' limits, if anything does."""
    count, format = count_of(packed), packed.format
    if format and format.activation_bits > 16:
        return "float32 activations on quantized weights"
    if count > MAX_MATRICES:
        return f"{count} matrices"
    if count > 1 and packed.outputs > PIECE:
        return f"{packed.outputs} outputs"
    if (format or count > 1) and packed.inputs * (2 if format and format.fp4 else 1) > MAX_SIDE:
        return f"{packed.inputs} inputs"
    return None


class Weight(ABC):
    def __init__(self, packed: PackedMatrices, dtype: torch.dtype) -> None:
        self.count, self.outputs, self.dtype = count_of(packed), packed.outputs, dtype

    def __call__(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        return self.multiply(self.prepare(x), counts)

    def prepare(self, x: Tensor) -> Tensor:
        """What can be done to a row once, before it is copied for each of its experts."""
        return cast(x, self.dtype)

    @abstractmethod
    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        """Rows past the sum of the counts give undefined results."""

    def _grouped(self, x: Tensor, values: Tensor, counts: Tensor | None, **operands: Tensor) -> Tensor:
        out: Tensor = npu.npu_grouped_matmul(
            [x],
            [values],
            group_list=counts,
            group_list_type=1,
            group_type=0,
            split_item=2,
            output_dtype=self.dtype,
            **{name: [operand] for name, operand in operands.items()},
        )[0]
        return out[:, : self.outputs]


class FloatWeight(Weight):
    def __init__(self, packed: PackedMatrices, device: torch.device) -> None:
        values = packed.tensors["values"]
        super().__init__(packed, torch.float32 if packed.exact else values.dtype)
        self._values = cast(values.to(device).mT, self.dtype)

    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        return x @ self._values[0] if self.count == 1 else self._grouped(x, self._values, counts)


class QuantizedWeight(Weight):
    """Its pieces are pairs of codes and scales. A stack has one piece."""

    def __init__(self, packed: PackedMatrices, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(packed, dtype)
        assert packed.format
        self.format, self._pieces = packed.format, []
        for first in range(0, packed.outputs, PIECE):
            part = replace(
                packed, tensors={n: t[:, first : first + PIECE] for n, t in packed.tensors.items()}
            )
            matrices = [self._lay_out(codes_of(part, index), device) for index in range(self.count)]
            scales = _transposed(part.tensors["scales"] * hadamard_gain(self.format.rotation), device)
            piece = (matrices[0], scales[0]) if self.count == 1 else (torch.stack(matrices), scales)
            self._pieces.append(self._finish(*piece))

    def prepare(self, x: Tensor) -> Tensor:
        x, block = cast(x, self.dtype), self.format.rotation
        return (x.view(-1, block) @ hadamard(block, self.dtype, x.device)).view(x.shape) if block else x

    def _lay_out(self, codes: Tensor, device: torch.device) -> Tensor:
        return _transposed(codes, device)

    @abstractmethod
    def _finish(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]: ...


class IntegerWeight(QuantizedWeight):
    """W8A8."""

    def _finish(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        # A grouped product in bfloat16 takes its scales only in bfloat16.
        is_short = self.count > 1 and self.dtype == torch.bfloat16
        return npu.npu_format_cast(codes, NZ), cast(
            scales[..., 0, :], self.dtype if is_short else scales.dtype
        )

    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        codes, row_scales = npu.npu_dynamic_quant(x)
        return self.multiply_codes(codes, row_scales, counts)

    def multiply_codes(self, x: Tensor, row_scales: Tensor, counts: Tensor | None) -> Tensor:
        if self.count > 1:
            ((codes, scales),) = self._pieces
            return self._grouped(x, codes, counts, scale=scales, per_token_scale=row_scales)
        products = [
            npu.npu_quant_matmul(x, codes, scales, pertoken_scale=row_scales, output_dtype=self.dtype)
            for codes, scales in self._pieces
        ]
        return joined(products, 1)[:, : self.outputs]


class ExpandedWeight(QuantizedWeight):
    """Codes that the operator expands to 16 bits on the way: W4A16 and W8A16, and on those W4A8 and MXFP4.

    An MXFP4 level is the sum of two int4 codes. So the matrix is both halves on top of each other,
    and meets each input twice.
    """

    def __init__(self, packed: PackedMatrices, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(packed, dtype, device)
        self._offsets: list[Tensor | None] = [None] * len(self._pieces)
        if (zeros := packed.tensors.get("zeros")) is not None:  # The operators add theirs.
            self._offsets = [
                _transposed(-part.to(dtype), device).view(scales.shape)
                for part, (_, scales) in zip(zeros.split(PIECE, dim=1), self._pieces, strict=True)
            ]

    def prepare(self, x: Tensor) -> Tensor:
        x = super().prepare(x)
        if self.format.activation_bits == 8:
            codes, row_scales = npu.npu_dynamic_quant(x)
            x = (codes.float() * row_scales[:, None]).to(self.dtype)
        return torch.cat([x, x], dim=1) if self.format.fp4 else x

    def _lay_out(self, codes: Tensor, device: torch.device) -> Tensor:
        if self.format.fp4:
            levels = codes.new_tensor(FP4_LEVELS)[codes.int()]
            codes = torch.cat([levels >> 1, levels - (levels >> 1)], dim=1)
        codes = _transposed(codes, device)
        return npu.npu_convert_weight_to_int4pack(codes.int()) if self.format.bits == 4 else codes

    def _finish(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        if self.format.fp4:
            scales = torch.cat([scales, scales], dim=-2)
        return codes, cast(scales[:, 0] if self.count > 1 and scales.shape[1] == 1 else scales, self.dtype)

    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        if self.count > 1:
            ((codes, scales),), (offsets,) = self._pieces, self._offsets
            if offsets is None:  # They are required.
                offsets = filled(scales.shape, 0, self.dtype, x.device)
            return self._grouped(x, codes, counts, antiquant_scale=scales, antiquant_offset=offsets)
        group = self.format.group if self.format.group < x.shape[1] else 0  # 0 is one scale for each output.
        products = [
            npu.npu_weight_quant_batchmatmul(x, codes, scales, offsets, antiquant_group_size=group)
            for (codes, scales), offsets in zip(self._pieces, self._offsets, strict=True)
        ]
        return joined(products, 1)[:, : self.outputs]


class ReferenceWeight(Weight):
    """One that is outside the operators' limits. `linear` is the reference's."""

    def __init__(
        self, packed: PackedMatrices, device: torch.device, linear: Callable[[Tensor, PackedMatrices], Tensor]
    ) -> None:
        super().__init__(packed, torch.float32)
        self._linear, self._matrices = linear, []
        for index in range(self.count):
            tensors = {name: tensor[index] for name, tensor in packed.tensors.items() if name != "nibbles"}
            if packed.format:
                tensors["codes"] = codes_of(packed, index)
            self._matrices.append(
                replace(packed, tensors={n: t[None].to(device) for n, t in tensors.items()})
            )

    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        sizes = [len(x)] if counts is None else counts.tolist()
        *parts, unused = x.split([*sizes, len(x) - sum(sizes)])
        products = [self._linear(*pair) for pair in zip(parts, self._matrices, strict=True) if len(pair[0])]
        return torch.cat([*products, x.new_zeros(len(unused), self.outputs)])


def _transposed(matrix: Tensor, device: torch.device) -> Tensor:
    """From [..., outputs, n] on the host to [..., n, whole steps of outputs] on the device."""
    if lacking := -matrix.shape[-2] % OUTPUT_STEP:
        matrix = F.pad(matrix, (0, 0, 0, lacking))
    return matrix.to(device).mT.contiguous()
