"""Reads MXFP4 matrices as compressed-tensors stores them.

`weight_packed` is uint8 [outputs, inputs / 2], with the even input in the low nibble. `weight_scale` is
uint8 [outputs, inputs / 32], and each byte stands for 2^(byte - 127).
"""

from dataclasses import replace

import torch

from quant.formats.contents import CheckpointListing, unpack
from quant.schemes import GROUP_SIZE, QuantizedMatrix, WeightFormat


def weight_format(activation_bits: int) -> WeightFormat:
    return WeightFormat(4, GROUP_SIZE, activation_bits, fp4=True)


def list_matrix(contents: CheckpointListing, module: str, rotation: int) -> None:
    outputs, groups = contents.claim(scales := f"{module}.weight_scale", ["U8"]).shape
    contents.claim(codes := f"{module}.weight_packed", ["U8"], (outputs, groups * GROUP_SIZE // 2))
    format = replace(weight_format(contents.activation_bits), rotation=rotation)

    def read() -> QuantizedMatrix:
        exponents = contents.checkpoint.read(scales)
        if exponents.max() == 255:
            raise contents.error(scales, "holds NaN")
        # The scales are halved, because FP4_LEVELS doubles the levels to make them integers.
        powers = (exponents.int() << 23).view(torch.float32) / 2
        return QuantizedMatrix(format, unpack(contents.checkpoint.read(codes), 4) + 8, powers)

    contents.add(module, (outputs, groups * GROUP_SIZE), format, read)
