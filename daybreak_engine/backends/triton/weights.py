"""Packs weights for the matmul kernel, as [outputs, inputs] with the inputs padded to a multiple of 128.

    float   The values as stored.
    8-bit   int8 codes, and a float32 scale for each output.
    4-bit   Four int32 words for each group of 32 inputs. Input 8j + 2w + b is in word w at bit 16b + 4j,
            so one word holds the values that one thread feeds to a tensor core. Integer codes have 8
            added. A group's scale is the product of a float32 power of two for the output and a float16
            for the group. A zero point is the code that stands for zero, stored in a byte.

In Daybreak's own 4-bit formats, a group's scale has 8 significant bits and a code has 3, so their product is
exact in float16. The tensor cores therefore multiply by exactly the same weights as the CPU backend. If a
checkpoint has zero points or more precise scales, the product is rounded to float16, as in that format's own
kernels. With float32 activations, the kernel multiplies by the rounding error too.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.reference import PackedMatrices
from daybreak_engine.backends.triton.kernels.activations import InputFormat, padded_inputs
from daybreak_engine.backends.triton.kernels.common import cdiv
from quant.schemes import GROUP_SIZE, QuantizedMatrix

# Each output's group scales are normalized to below 2^SCALE_BITS, and each row of activations to a maximum of
# FLOAT_MAX_ABS. In float16, a scale times a code then cannot overflow, and small values keep their precision.
SCALE_BITS, FLOAT_MAX_ABS = 11, 2.0**14


@dataclass(frozen=True)
class Weight:
    """Holds a layer's packed weight on the GPU, and the format to which its input must be quantized.

    The weight is one matrix, or one matrix per expert or head.
    """

    codes: Tensor  # [matrices, outputs, inputs], or [matrices, outputs, inputs / 8] int32 words for 4 bits
    scales: Tensor | None  # [matrices, outputs], or None for a float weight
    group_scales: Tensor | None  # [matrices, groups, outputs], or None unless the weight is 4-bit
    zeros: Tensor | None  # [matrices, groups, outputs], or None without zero points
    fp4: bool
    input_format: InputFormat

    @property
    def matrices(self) -> int:
        return self.codes.shape[0]

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]


def pack(matrix: Tensor | QuantizedMatrix) -> dict[str, Tensor]:
    """Convert an [outputs, inputs] weight matrix to the layout that the Triton matmul kernel reads.

    Return the tensors by name: "codes" holds the padded weights, with 4-bit values packed into int32 words. A
    quantized matrix also has "scales", and a 4-bit one has "group_scales" and possibly "zeros".
    """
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
    padding = groups.shape[1] - matrix.scales.shape[1]
    return ({} if matrix.zeros is None else {"zeros": F.pad(matrix.zeros + 8, (0, padding)).T}) | {
        "codes": (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32),
        "scales": scales,
        "group_scales": groups.half().T,
    }


def bind(packed: PackedMatrices, device: torch.device) -> Weight:
    """Move packed matrices to the device, and choose the format of their input activations."""
    tensors = {name: tensor.contiguous().to(device) for name, tensor in packed.tensors.items()}
    codes, format = tensors["codes"], packed.format
    if format is None:
        input_format = InputFormat(
            codes.dtype, FLOAT_MAX_ABS, planes=2 if packed.exact and codes.itemsize == 2 else 1
        )
    elif format.activation_bits == 8:
        input_format = InputFormat(
            torch.int8 if format.bits == 8 else torch.float16, 127.0, True, format.rotation
        )
    else:
        input_format = InputFormat(
            torch.float16, FLOAT_MAX_ABS, False, format.rotation, cdiv(format.activation_bits, 16)
        )
    fp4 = format is not None and format.fp4
    return Weight(
        codes, tensors.get("scales"), tensors.get("group_scales"), tensors.get("zeros"), fp4, input_format
    )


def _padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, padded_inputs(matrix.shape[1]) - matrix.shape[1]))
