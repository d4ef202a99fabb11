"""Weights as the matmul reads them: [outputs, inputs], with the inputs padded to a multiple of 128.

    float   as stored
    8-bit   int8, and a float32 scale for each output
    4-bit   four int32 words for each group of 32. Input 8j + 2w + b lies in word w at bit 16b + 4j, so a
            word holds what one thread gives a tensor core. Integers have 8 added. A group's scale is
            a power of two for the output, in float32, times a float16 for the group.
            A zero point is the code that stands for zero, in a byte.

A group's scale has 8 significant bits and a code 3, so their product is exact in float16. Tensor
cores therefore see the very weights that the CPU does. With a checkpoint's finer scales, the product is
rounded to float16, as its format's own kernels do.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.reference import PackedMatrices
from daybreak_engine.backends.triton.kernels.activations import Rounding, padded_inputs
from daybreak_engine.backends.triton.kernels.common import cdiv
from quant.schemes import GROUP_SIZE, QuantizedMatrix

# Where scales and activations peak. Float16 then has room for a scale times a code, and for small values.
SCALE_BITS, FLOAT_PEAK = 11, 2.0**14


@dataclass(frozen=True)
class Weight:
    codes: Tensor  # [matrices, outputs, inputs or their words]
    scales: Tensor | None  # [matrices, outputs]
    group_scales: Tensor | None  # [matrices, groups, outputs]
    zeros: Tensor | None  # Like the group scales.
    fp4: bool
    rounding: Rounding

    @property
    def matrices(self) -> int:
        return self.codes.shape[0]

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]


def pack(matrix: Tensor | QuantizedMatrix) -> dict[str, Tensor]:
    if isinstance(matrix, Tensor):
        return {"codes": _padded(matrix)}
    codes = _padded(matrix.codes)
    if matrix.format.bits == 8:
        return {"codes": codes, "scales": matrix.scales.flatten()}
    nibbles = (codes if matrix.format.fp4 else codes + 8).view(torch.uint8)
    nibbles = nibbles.reshape(len(codes), -1, 4, 4, 2).permute(0, 1, 3, 4, 2).flatten(1)
    exponents = torch.frexp(matrix.scales.abs().amax(1)).exponent
    scales = torch.exp2((exponents - SCALE_BITS).clamp_min(-126).float())
    groups = F.pad(
        matrix.scales / scales[:, None], (0, codes.shape[1] // GROUP_SIZE - matrix.scales.shape[1])
    )
    lacking = groups.shape[1] - matrix.scales.shape[1]
    return ({} if matrix.zeros is None else {"zeros": F.pad(matrix.zeros + 8, (0, lacking)).T}) | {
        "codes": (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32),
        "scales": scales,
        "group_scales": groups.half().T,
    }


def bind(packed: PackedMatrices, device: torch.device) -> Weight:
    tensors = {name: tensor.contiguous().to(device) for name, tensor in packed.tensors.items()}
    codes, format = tensors["codes"], packed.format
    if format is None:
        rounding = Rounding(codes.dtype, FLOAT_PEAK, planes=2 if packed.exact and codes.itemsize == 2 else 1)
    elif format.activation_bits == 8:
        rounding = Rounding(torch.int8 if format.bits == 8 else torch.float16, 127.0, True, format.rotation)
    else:
        rounding = Rounding(
            torch.float16, FLOAT_PEAK, False, format.rotation, cdiv(format.activation_bits, 16)
        )
    fp4 = format is not None and format.fp4
    return Weight(
        codes, tensors.get("scales"), tensors.get("group_scales"), tensors.get("zeros"), fp4, rounding
    )


def _padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, padded_inputs(matrix.shape[1]) - matrix.shape[1]))
