"""Converts weights to the [inputs, outputs] layouts of the NPU's matmul operators, and runs the matmuls.

A weight is either one matrix, or a stack with one matrix per expert or head. For a stack, the input rows must
be sorted by the matrix that they are multiplied by, and the `counts` argument gives the number of rows for
each matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.ascend.tensors import cast, concat, filled, hadamard, hadamard_gain, npu
from daybreak_engine.backends.reference import PackedMatrices
from quant.schemes import FP4_LEVELS, QuantizedMatrix

MAX_SIDE, MAX_MATRICES = 65535, 1024  # The operators' limits on a matrix's dimensions, and on a stack's size.
OUTPUT_ALIGNMENT = 32  # Outputs are padded to a multiple of this, to fill whole NZ tiles and int4 words.
SLICE_OUTPUTS = 61440  # A wider matrix, such as the LM head, is split into slices of this many outputs.
NZ = 29  # The tiled format that the matrix unit reads directly.


def pack(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """Pack a quantized matrix's 4-bit values two to a byte, and return the tensors to cache on disk.

    The NPU's own weight layouts are not published, so `AscendBackend.bind` converts to them on the device.
    """
    low, high = matrix.codes.chunk(2, dim=1)
    zeros = {} if matrix.zeros is None else {"zeros": matrix.zeros}
    return {"nibbles": low & 15 | high << 4, "scales": matrix.scales, **zeros}


def codes_of(packed: PackedMatrices, index: int) -> Tensor:
    """Return the quantized values of expert or head `index` as int8, unpacking them if they are 4-bit."""
    if "codes" in packed.tensors:
        return packed.tensors["codes"][index]
    nibbles = packed.tensors["nibbles"][index]
    codes = torch.cat([nibbles << 4, nibbles], dim=1) >> 4
    return codes & 15 if packed.format and packed.format.fp4 else codes


def count_of(packed: PackedMatrices) -> int:
    """Return the number of matrices in `packed`: one per expert or head, or 1 for a plain linear layer."""
    return len(next(iter(packed.tensors.values())))


def fallback_cause(packed: PackedMatrices) -> str | None:
    """Return why the NPU's matmul operators do not support this weight, or None if they do."""
    count, format = count_of(packed), packed.format
    if format and format.activation_bits > 16:
        return "float32 activations on quantized weights"
    if count > MAX_MATRICES:
        return f"{count} matrices"
    if count > 1 and packed.outputs > SLICE_OUTPUTS:
        return f"{packed.outputs} outputs"
    if (format or count > 1) and packed.inputs * (2 if format and format.fp4 else 1) > MAX_SIDE:
        return f"{packed.inputs} inputs"
    return None


class Weight(ABC):
    """Holds a weight on the NPU: one matrix, or one per expert or head. `weight(x)` runs the matmul."""

    def __init__(self, packed: PackedMatrices, dtype: torch.dtype) -> None:
        self.count, self.outputs, self.dtype = count_of(packed), packed.outputs, dtype

    def __call__(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        return self.multiply(self.prepare(x), counts)

    def prepare(self, x: Tensor) -> Tensor:
        """Cast the activations `x` for `multiply`, and apply any Hadamard rotation that the format needs.

        MoE layers call this once, before each token is copied to its experts.
        """
        return cast(x, self.dtype)

    @abstractmethod
    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        """Return the product of the weight and the activations `x`, which must come from `prepare`.

        If the weight has one matrix per expert or head, the rows of `x` are sorted by matrix, and `counts`
        gives the number of rows for each matrix. Results for rows beyond the sum of `counts` are undefined.
        For a single matrix, `counts` may be None.
        """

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
    """Holds an unquantized weight on the NPU, and multiplies by it with a plain or grouped matmul."""

    def __init__(self, packed: PackedMatrices, device: torch.device) -> None:
        values = packed.tensors["values"]
        super().__init__(packed, torch.float32 if packed.exact else values.dtype)
        self._values = cast(values.to(device).mT, self.dtype)

    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        return x @ self._values[0] if self.count == 1 else self._grouped(x, self._values, counts)


class QuantizedWeight(Weight):
    """Holds a quantized weight on the NPU, as integer values (codes) and scales. Subclasses multiply.

    A matrix that is too wide for one matmul, such as the LM head, is split into slices of `SLICE_OUTPUTS`
    outputs. A weight with one matrix per expert or head is never split.
    """

    def __init__(self, packed: PackedMatrices, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(packed, dtype)
        assert packed.format
        self.format, self._slices = packed.format, []
        for first in range(0, packed.outputs, SLICE_OUTPUTS):
            part = replace(
                packed, tensors={n: t[:, first : first + SLICE_OUTPUTS] for n, t in packed.tensors.items()}
            )
            matrices = [self._lay_out(codes_of(part, index), device) for index in range(self.count)]
            scales = _transposed(part.tensors["scales"] * hadamard_gain(self.format.rotation), device)
            weight_slice = (matrices[0], scales[0]) if self.count == 1 else (torch.stack(matrices), scales)
            self._slices.append(self._finish(*weight_slice))

    def prepare(self, x: Tensor) -> Tensor:
        x, block = cast(x, self.dtype), self.format.rotation
        return (x.view(-1, block) @ hadamard(block, self.dtype, x.device)).view(x.shape) if block else x

    def _lay_out(self, codes: Tensor, device: torch.device) -> Tensor:
        """Move one quantized [outputs, inputs] matrix to the NPU, in the layout that its matmul reads."""
        return _transposed(codes, device)

    @abstractmethod
    def _finish(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantized values and their scales in the memory format and dtype that the matmul takes.

        This is the last step of loading, after the experts' or heads' matrices have been stacked.
        """


class W8A8Weight(QuantizedWeight):
    """Multiplies int8 weights, in the NPU's tiled NZ format, by activations quantized to int8 per token."""

    def _finish(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        # A grouped matmul with bfloat16 output accepts only bfloat16 scales.
        needs_bfloat16 = self.count > 1 and self.dtype == torch.bfloat16
        return npu.npu_format_cast(codes, NZ), cast(
            scales[..., 0, :], self.dtype if needs_bfloat16 else scales.dtype
        )

    def multiply(self, x: Tensor, counts: Tensor | None) -> Tensor:
        codes, row_scales = npu.npu_dynamic_quant(x)
        return self.multiply_codes(codes, row_scales, counts)

    def multiply_codes(self, x: Tensor, row_scales: Tensor, counts: Tensor | None) -> Tensor:
        """Multiply the weight by activations `x` that are already int8, with per-token `row_scales`.

        For a grouped matmul, `counts` gives the number of rows of `x` for each expert or head.
        """
        if self.count > 1:
            ((codes, scales),) = self._slices
            return self._grouped(x, codes, counts, scale=scales, per_token_scale=row_scales)
        products = [
            npu.npu_quant_matmul(x, codes, scales, pertoken_scale=row_scales, output_dtype=self.dtype)
            for codes, scales in self._slices
        ]
        return concat(products, 1)[:, : self.outputs]


class WeightOnlyQuantWeight(QuantizedWeight):
    """Multiplies 16-bit activations by integer weights, which the NPU's matmul dequantizes on the fly.

    This class implements W4A16 and W8A16. It also emulates W4A8, by first rounding the activations to int8
    and back. For MXFP4, each weight is written as the sum of two int4 values: the two int4 matrices are
    concatenated along the inputs, and the activations are repeated to match.
    """

    def __init__(self, packed: PackedMatrices, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(packed, dtype, device)
        self._offsets: list[Tensor | None] = [None] * len(self._slices)
        # The operators add an offset, so the zero points are negated.
        if (zeros := packed.tensors.get("zeros")) is not None:
            self._offsets = [
                _transposed(-part.to(dtype), device).view(scales.shape)
                for part, (_, scales) in zip(zeros.split(SLICE_OUTPUTS, dim=1), self._slices, strict=True)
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
            ((codes, scales),), (offsets,) = self._slices, self._offsets
            if offsets is None:  # The grouped matmul requires offsets.
                offsets = filled(scales.shape, 0, self.dtype, x.device)
            return self._grouped(x, codes, counts, antiquant_scale=scales, antiquant_offset=offsets)
        group = self.format.group if self.format.group < x.shape[1] else 0  # 0 means one scale per output.
        products = [
            npu.npu_weight_quant_batchmatmul(x, codes, scales, offsets, antiquant_group_size=group)
            for (codes, scales), offsets in zip(self._slices, self._offsets, strict=True)
        ]
        return concat(products, 1)[:, : self.outputs]


class ReferenceWeight(Weight):
    """Holds a weight that the NPU's fused matmuls do not support, and multiplies by it in plain torch."""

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
    """Move `matrix` to the device, transposed from [..., outputs, n] to [..., n, outputs].

    The outputs are zero-padded to a multiple of `OUTPUT_ALIGNMENT`.
    """
    if padding := -matrix.shape[-2] % OUTPUT_ALIGNMENT:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    return matrix.to(device).mT.contiguous()
