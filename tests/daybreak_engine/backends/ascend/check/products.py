"""Defines stand-ins for the matmul operators.

The real NZ and int4 layouts are not published, so the stand-ins use layouts of their own. A weight that skips
a conversion, or is modified after one, therefore gives wrong results.
"""

import math

import torch

from tests.daybreak_engine.backends.ascend.check.stand_in import DTYPES, FLOAT, HALF, require, stand_in


@stand_in
def npu_format_cast(input, acl_format):
    require(acl_format == 29 and input.dtype == torch.int8, "int8 is cast to NZ")
    require(input.shape[-2] % 16 == 0 and input.shape[-1] % 32 == 0, "the tiles are whole")
    return ~input.flip(-1)


def _from_nz(weight):
    return ~weight.flip(-1)


@stand_in
def npu_convert_weight_to_int4pack(weight):
    require(weight.dtype == torch.int32 and weight.ndim == 2, "the weight is an int32 matrix")
    require(weight.shape[1] % 8 == 0 and weight.min() >= -8 and weight.max() <= 7, "whole words of int4")
    low, high = (7 - weight).to(torch.uint8).chunk(2, 1)
    return (low | high << 4).view(torch.int32)


def _unpacked(weight):
    if weight.dtype == torch.int8:
        return weight
    pairs = weight.view(torch.uint8)
    return 7 - torch.cat([pairs & 15, pairs >> 4], -1).to(torch.int8)


def _require_sides(x, weight, outputs):
    require(x.ndim == 2 and x.shape[1] == weight.shape[-2], "the weight is [K, N]")
    require(max(x.shape[1], outputs) <= 65535, "K and N are at most 65535")


def _require_integers(x, weight, row_scales):
    require(x.dtype == weight.dtype == torch.int8, "both sides are int8")
    require(row_scales.dtype == torch.float32, "the rows' scales are float32")
    require(row_scales.shape == x.shape[:1], "each row has a scale")


def _expanded(weight, scale, offset=0):
    """Dequantize a weight, rounding each value to 16 bits as the device does."""
    scale = scale.view(-1, 1, scale.shape[-1])
    codes = _unpacked(weight).view(len(scale), -1, scale.shape[2]) + offset
    return (codes.float() * scale.float()).to(scale.dtype).flatten(0, 1).float()


@stand_in
def npu_quant_matmul(x1, x2, scale, pertoken_scale, output_dtype):
    dtype = DTYPES[output_dtype or 1]
    _require_integers(x1, x2, pertoken_scale)
    _require_sides(x1, x2, x2.shape[1])
    require(dtype in HALF, "with scales for rows, the output has 16 bits")
    require(scale.dtype == torch.float32 or scale.dtype == dtype == torch.bfloat16, "the scale's type")
    require(scale.shape in ((1,), x2.shape[1:]), "each output has a scale")
    return (x1.float() @ _from_nz(x2).float() * scale * pertoken_scale[:, None]).to(dtype)


@stand_in
def npu_weight_quant_batchmatmul(x, weight, antiquant_scale, antiquant_offset, antiquant_group_size):
    require(x.dtype in HALF and antiquant_scale.dtype == x.dtype, "rows and scales have one 16-bit type")
    require(weight.ndim == 2 and weight.dtype in (torch.int8, torch.int32), "the weight is int8 or int4")
    (inputs, outputs), group = _unpacked(weight).shape, antiquant_group_size
    _require_sides(x, weight, outputs)
    require(group == 0 or (group % 32 == 0 and group < inputs), "groups are multiples of 32, under K")
    require(antiquant_scale.shape == (inputs // (group or inputs), outputs), "scales are [K / group, N]")
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    require((offset.shape, offset.dtype) == (antiquant_scale.shape, x.dtype), "offsets are as scales")
    return (x.float() @ _expanded(weight, antiquant_scale, offset[:, None].float())).to(x.dtype)


@stand_in
def npu_grouped_matmul(
    x, weight, scale, antiquant_scale, antiquant_offset, per_token_scale, group_list, split_item, group_type,
    group_list_type, output_dtype,
):  # fmt: skip
    require(len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0, "one tensor each")
    (x,), (weight,), dtype = x, weight, DTYPES[output_dtype]
    require(weight.ndim == 3 and 1 < len(weight) <= 1024, "there are 2 to 1024 matrices")
    count, outputs = len(weight), weight.shape[2] * (8 if weight.dtype == torch.int32 else 1)
    _require_sides(x, weight, outputs)
    require(group_list.dtype == torch.int64, "the group list is int64")
    require(group_list_type == 1 and group_list.shape == (count,), "each matrix has a count")
    require(group_list.min() >= 0 and group_list.sum() <= len(x), "the counts are those of rows")
    if scale:
        _require_integers(x, weight, per_token_scale[0])
        wanted = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}.get(dtype)
        require((scale[0].shape, scale[0].dtype) == ((count, outputs), wanted), "scales are [E, N], by type")
        x = x * per_token_scale[0][:, None]
    elif antiquant_scale:
        _require_expansion(x, weight, outputs, antiquant_scale[0], antiquant_offset, dtype)
    else:
        require(x.dtype == weight.dtype == dtype and dtype in FLOAT, "floats have one type")

    def matrix(index):
        if scale:
            return _from_nz(weight[index]).float() * scale[0][index]
        if antiquant_scale:
            offset = antiquant_offset[0][index].view(-1, 1, outputs).float()
            return _expanded(weight[index], antiquant_scale[0][index], offset)
        return weight[index].float()

    out, first = torch.full((len(x), outputs), math.nan), 0
    for index, size in enumerate(group_list.tolist()):
        if size:
            out[first : first + size] = x[first : first + size].float() @ matrix(index)
        first += size
    return [out.to(dtype)]


def _require_expansion(x, weight, outputs, scale, offsets, dtype):
    require(x.dtype == scale.dtype == dtype and dtype in HALF, "rows and scales have one 16-bit type")
    require(offsets and (offsets[0].shape, offsets[0].dtype) == (scale.shape, dtype), "offsets are as scales")
    require((scale.shape[0], scale.shape[-1]) == (len(weight), outputs), "scales are [E, K / group, N]")
    if scale.ndim == 3:
        require(weight.dtype == torch.int32, "only int4 has groups")
        require(x.shape[1] % (32 * scale.shape[1]) == 0, "groups are multiples of 32 that divide K")
