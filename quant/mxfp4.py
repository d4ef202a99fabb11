"""MXFP4 matrices as compressed-tensors stores them. They run as stored, with no second rounding.

`NAME_packed` is uint8 [outputs, inputs / 2], with the even input in the low nibble. `NAME_scale` is
uint8 [outputs, inputs / 32], and each byte stands for 2^(byte - 127).
"""

from collections.abc import Mapping

import torch

from mesh.errors import SetupError
from quant.checkpoint import Checkpoint, StoredTensor
from quant.schemes import GROUP, QuantizedMatrix, WeightFormat

DTYPE = "MXFP4"


def as_matrices(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The same tensors, with each sound pair of codes and scales listed as the matrix that it holds."""
    listed = dict(tensors)
    for name in (name.removesuffix("_packed") for name in tensors if name.endswith("_packed")):
        codes, scales = tensors[f"{name}_packed"], tensors.get(f"{name}_scale")
        if scales is None or {codes.dtype, scales.dtype} != {"U8"} or len(scales.shape) != 2:
            continue
        outputs, groups = scales.shape
        if codes.shape == (outputs, groups * GROUP // 2):
            del listed[f"{name}_packed"], listed[f"{name}_scale"]
            listed[name] = StoredTensor(codes.file, DTYPE, (outputs, groups * GROUP))
    return listed


def weight_format(activation_bits: int) -> WeightFormat:
    return WeightFormat(4, GROUP, activation_bits, fp4=True)


def read(
    checkpoint: Checkpoint,
    name: str,
    format: WeightFormat,
    rows: range | None = None,
    columns: range | None = None,
) -> QuantizedMatrix:
    """All of a matrix, or some rows and some whole groups of its columns."""
    packed, exponents = checkpoint.read(f"{name}_packed"), checkpoint.read(f"{name}_scale")
    if rows:
        packed, exponents = packed[rows.start : rows.stop], exponents[rows.start : rows.stop]
    if columns:
        packed = packed[:, columns.start // 2 : columns.stop // 2]
        exponents = exponents[:, columns.start // GROUP : columns.stop // GROUP]
    if exponents.max() == 255:
        raise SetupError(f"{name}_scale in {checkpoint.folder} holds NaN. Fetch the model again.")
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).view(torch.int8)
    # Halved, because the levels are doubled to make them whole.
    return QuantizedMatrix(format, codes, (exponents.int() << 23).view(torch.float32) / 2)
