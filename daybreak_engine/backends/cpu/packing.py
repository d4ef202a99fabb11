"""Packs weight matrices into the layout that the CPU GEMM microkernels read.

A matrix is split into panels of 16 outputs. Each panel is contiguous, and its layout depends on the format:

    float   [inputs][16]
    8-bit   [inputs / 4][16][4] codes, with 128 added. The per-output scales are a separate tensor.
    4-bit   For each group of 32 inputs: [4][16][4] bytes, then 16 bfloat16 scales. The jth 64-byte line
            has inputs 8j to 8j + 3 in its low nibbles and the next four in its high nibbles, with 8 added.
            FP4 codes have the same layout, with nothing added.
    affine  Like 4-bit, for formats with zero points or scales more precise than bfloat16. The scales are
            float32, and their lowest four bits are replaced by the zero point plus 8. That loses nothing
            of a float16 scale.

An output's weights for four consecutive inputs are adjacent because the dot-product instructions of both x86
and Arm take four bytes in each 32-bit lane. A gated matrix alternates gate and up panels, so that an expert
is read sequentially.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_core.errors import SetupError
from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.reference import PackedMatrices
from quant.schemes import GROUP_SIZE, QuantizedMatrix, WeightFormat

PANEL = 16  # The number of output channels in a panel, the tile in which weights are packed.


def pack(matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
    """Pack an [outputs, inputs] weight matrix for the CPU GEMM kernels, and return the tensors by name.

    "panels" holds the weights, with one row for each panel (a tile of 16 output channels). An 8-bit matrix
    also has "scales", and a matrix whose columns are permuted has "order". If `gated`, the matrix is an
    expert's gate projection stacked on its up projection. A `SetupError` is then raised unless each
    projection fills whole panels.
    """
    if isinstance(matrix, Tensor):
        return {"panels": _panels(matrix, gated).transpose(1, 2).flatten(1)}
    codes, scales = _panels(matrix.codes.contiguous(), gated), _panels(matrix.scales, gated)
    order = {} if matrix.order is None else {"order": matrix.order}
    if matrix.format.bits == 8:
        quads = (codes.view(torch.uint8) ^ 0x80).view(torch.int32)
        return {
            "panels": quads.transpose(1, 2).flatten(1).view(torch.uint8),
            "scales": scales.flatten(),
            **order,
        }
    quads = (codes if matrix.format.fp4 else codes + 8).view(torch.int32)
    lines = (
        (quads[..., 0::2] | quads[..., 1::2] << 4)
        .transpose(1, 2)
        .reshape(len(codes), -1, GROUP_SIZE * PANEL // 8)
    )
    if _is_affine(matrix.format):
        zeros = 8 if matrix.zeros is None else _panels(matrix.zeros, gated).int() + 8
        scales = scales.view(torch.int32) + 8 & ~15 | zeros
    else:
        scales = scales.bfloat16()
    group_scales = scales.transpose(1, 2).contiguous().view(torch.uint8)
    return {"panels": torch.cat([lines.view(torch.uint8), group_scales], dim=2).flatten(1), **order}


def _is_affine(format: WeightFormat) -> bool:
    return format.bits == 4 and (format.zero_points or format.fine_scales)


def bind(packed: PackedMatrices) -> _native.Weight:
    """Wrap packed weight matrices, without copying, in the `Weight` object that the C++ matmuls take.

    The object also tells the kernels how to quantize the activations that the weight is multiplied by.
    """
    panels, scales, format = packed.tensors["panels"], packed.tensors.get("scales"), packed.format
    storage = str(panels.dtype).removeprefix("torch.")
    if format:
        storage = "fp4" if format.fp4 else "affine4" if _is_affine(format) else f"int{format.bits}"
    step, zero = format.static if format and format.static else (0.0, 0)
    # `planes` is the bytes in a quantized activation. An 8-bit code minus its zero point needs nine bits.
    planes = 2 if zero else format.activation_bits // 8 if format else 0
    return _native.Weight(
        panels.view(torch.uint8),
        None if scales is None else scales.flatten(),
        _native.Storage[storage],
        packed.outputs,
        packed.inputs,
        planes=planes,
        rotation=format.rotation if format else 0,
        order=packed.tensors["order"][0] if format and format.order else None,
        static_step=step,
        static_zero=zero,
    )


def _panels(rows: Tensor, gated: bool) -> Tensor:
    """Split a weight matrix into panels of 16 output channels, as a zero-padded [panels, 16, width] tensor.

    If `gated`, the first half of `rows` is a gate projection and the second half is an up projection, and
    their panels are interleaved. The halves are not padded: raise a `SetupError` unless each fills whole
    panels.
    """
    if not gated:
        return torch.unflatten(F.pad(rows, (0, 0, 0, -len(rows) % PANEL)), 0, (-1, PANEL))
    if len(rows) % (2 * PANEL):
        raise SetupError(
            f"The experts are {len(rows) // 2} wide, but the CPU kernels need a multiple of {PANEL}."
        )
    return torch.unflatten(rows, 0, (2, -1, PANEL)).transpose(0, 1).flatten(0, 1)
