"""Implements one matmul kernel for all weight formats, and for plain, per-head and per-expert weights.

The kernel computes the transposed product, weights times activations. Hopper's `wgmma` instruction needs 64
rows in its left operand, which may come from registers. With the weights on the left, a small batch wastes
little work, and dequantized weights go from registers straight to the tensor cores.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.triton.kernels.activations import INPUT_BLOCK, QuantizedInput
from daybreak_engine.backends.triton.kernels.common import (
    GpuProperties,
    cdiv,
    dot,
    empty,
    kernel,
    power_of_two,
)
from daybreak_engine.backends.triton.weights import Weight
from quant import schemes

GROUP = tl.constexpr(schemes.GROUP_SIZE)
# The minimum number of inputs in a split-K part. With fewer, summing the parts costs more than it saves.
MIN_SPLIT = 512
MAX_SPLITS = 16


class ExpertGroups(NamedTuple):
    """Lists the (token, expert) pairs that are routed to each expert.

    A pair is stored as its index into the flattened `topk_ids`, which is `token * top_k + choice`.
    """

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, rows]


class Tile(NamedTuple):
    """Holds the matmul's launch configuration: its tile sizes, warps and pipeline stages."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tile(rows: int, weight: Weight, inputs: int, gpu: GpuProperties) -> Tile:
    """Choose the matmul's tile sizes, warps and stages for multiplying a [rows, inputs] batch by `weight`.

    A small batch is memory-bound, and gets narrow tiles with long loads. A large batch gets tiles that fill
    the tensor cores.
    """
    input_format, is_packed = weight.input_format, weight.group_scales is not None
    size = input_format.dtype.itemsize
    needs_small_tile = size * input_format.planes > 2 or gpu.shared_bytes < 128 << 10
    tile_rows = min(power_of_two(rows, 16), 64 if needs_small_tile else 128)
    outputs, line_bytes = (64, 256) if tile_rows <= 32 else (128, 128)
    depth = INPUT_BLOCK if is_packed or inputs % (line_bytes // size) else line_bytes // size
    weight_bytes = outputs * depth * weight.codes.itemsize // (8 if is_packed else 1)
    stage_bytes = weight_bytes + tile_rows * depth * size * input_format.planes
    stages = gpu.stages(stage_bytes, outputs * depth * size, maximum=4)
    return Tile(tile_rows, outputs, depth, 8 if outputs > 64 else 4, stages)


@triton.jit
def _as_float16(bits):
    """Reinterpret the low 16 bits of `bits` as a float16.

    This lets dequantization avoid integer-to-float conversions, which would take longer than loading the
    weights. An integer weight q is put in the mantissa of 1024.0, which gives 1024 + q, and the caller
    subtracts the offset. An FP4 weight's bits are shifted into place, and the caller rescales the result.
    """
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _decode_nibbles(words, scales, zeros, FP4: tl.constexpr):
    """Unpack a tile of 4-bit weights, two at a time, into float16 [outputs, inputs] levels and their scales.

    `words` is [outputs, inputs / 8], and `scales` and `zeros` are [outputs, groups].
    """
    OUTPUTS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    # With `tl.join`, unlike a broadcast shift, the compiler keeps each value in the thread that multiplies
    # it.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    pairs = tl.permute(tl.reshape(pairs, (OUTPUTS, GROUPS, 4, 4)), (0, 1, 3, 2))
    if FP4:  # An E2M1 code's bits, moved into a float16, give its `FP4_LEVELS` entry / 2^15.
        pairs = (pairs & 0x00080008) << 12 | (pairs & 0x00070007) << 9
        levels = tl.join(_as_float16(pairs), _as_float16(pairs >> 16)) * 32768.0
    else:
        pairs = pairs & 0x000F000F | 0x64006400
        levels = tl.join(_as_float16(pairs), _as_float16(pairs >> 16))
        if zeros is None:
            levels -= 1032.0
        else:
            levels -= _as_float16(zeros.to(tl.int16) + 0x6400)[:, :, None, None, None]
    broadcast = tl.broadcast_to(scales[:, :, None], (OUTPUTS, GROUPS, GROUP))
    return tl.reshape(levels, (OUTPUTS, GROUPS * GROUP)), tl.reshape(broadcast, (OUTPUTS, GROUPS * GROUP))


@kernel
def _multiply(
    x, codes, scales, group_scales, zeros, bias, groups, out,
    rows, matrices, outputs, inputs, splits, pairs_per_row,
    FP4: tl.constexpr, PLANES: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Compute one output tile of the matmul of the activations `x` by the weight in `codes` and its scales.

    The grid is (row tiles, output tiles, heads * splits). For MoE, `groups` lists each expert's (token,
    expert) pairs, and a row tile holds pairs of one expert. `pairs_per_row` consecutive pairs then read the
    same row of `x`.
    """
    tile, split = tl.program_id(0), tl.program_id(2) % splits
    if groups is None:
        matrix = (tl.program_id(2) // splits).to(tl.int64)
        row = tile * ROWS + tl.arange(0, ROWS)
        is_row = row < rows
        source = tl.minimum(row, rows - 1).to(tl.int64) * matrices + matrix
        target = split.to(tl.int64) * rows * matrices + source
    else:
        experts = tl.arange(0, EXPERTS)
        tiles = (tl.load(groups.counts + experts, experts < matrices, 0) + ROWS - 1) // ROWS
        is_before = tl.cumsum(tiles) <= tile
        matrix = tl.sum(is_before.to(tl.int32)).to(tl.int64)
        if matrix >= matrices:  # The grid is sized for the worst distribution of rows over experts.
            return
        index = (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        is_row = index < tl.load(groups.counts + matrix)
        target = tl.load(groups.pairs + matrix * rows + tl.where(is_row, index, 0)).to(tl.int64)
        source = target // pairs_per_row

    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    is_output = output < outputs
    weight_row = matrix * outputs + output
    PER_CODE: tl.constexpr = 1 if group_scales is None else 8
    weights_at = (
        codes + weight_row * (inputs // INPUTS * (INPUTS // PER_CODE)) + tl.arange(0, INPUTS // PER_CODE)
    )
    x_at = x.codes + source[None, :] * PLANES * inputs + tl.arange(0, INPUTS)[:, None]
    IS_INTEGER: tl.constexpr = x.codes.dtype.element_ty == tl.int8
    total = tl.full((OUTPUTS, ROWS), 0, tl.int32 if IS_INTEGER else tl.float32)
    steps = inputs // INPUTS
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        weights = tl.load(weights_at + step * (INPUTS // PER_CODE), is_output, 0)
        if group_scales is not None:
            group = (matrix * steps + step) * (INPUTS // GROUP) + tl.arange(0, INPUTS // GROUP)[None, :]
            at = group * outputs + output
            tile_scales = tl.load(group_scales + at, is_output, 0.0)
            if zeros is None:
                levels, factors = _decode_nibbles(weights, tile_scales, None, FP4)
            else:
                tile_zeros = tl.load(zeros + at, is_output, 0)
                levels, factors = _decode_nibbles(weights, tile_scales, tile_zeros, FP4)
            weights = levels * factors
            if PLANES == 2 and not FP4:  # For float32 activations, add what that product lost to rounding.
                lost = levels.to(tl.float32) * factors.to(tl.float32) - weights.to(tl.float32)
                total = dot(lost.to(tl.float16), tl.load(x_at + step * INPUTS), total)
        elif weights.dtype == tl.int8 and not IS_INTEGER:
            weights = _as_float16(weights.to(tl.int16) + 0x6480) - 1152.0
        for plane in tl.static_range(PLANES):
            total = dot(weights, tl.load(x_at + (plane * inputs + step * INPUTS)), total)

    result = total.to(tl.float32) * tl.load(x.scales + source)[None, :]
    if scales is not None:
        result *= tl.load(scales + weight_row, is_output, 0.0)
    if bias is not None:
        result += tl.load(bias + weight_row, is_output & (split == 0), 0.0)
    tl.store(out + target[None, :] * outputs + output, result, is_output & is_row[None, :])


def multiply(x: QuantizedInput, weight: Weight, bias: Tensor | None, gpu: GpuProperties) -> Tensor:
    """Return `x @ weight.T + bias` as [tokens, outputs].

    If `weight` has one matrix per head, the result is [tokens, heads * outputs]. If there are too few tiles
    to fill the GPU, the inputs are also split among programs (split-K).
    """
    rows, inputs = len(x.codes) // weight.matrices, x.codes.shape[2]
    tile = choose_tile(rows, weight, inputs, gpu)
    row_tiles, output_tiles = cdiv(rows, tile.rows), cdiv(weight.outputs, tile.outputs)
    splits = gpu.splits(row_tiles * output_tiles * weight.matrices, min(MAX_SPLITS, inputs // MIN_SPLIT))
    out = empty(x.codes, splits, rows, weight.matrices * weight.outputs)
    _launch(
        (row_tiles, output_tiles, weight.matrices * splits), tile, x, weight, bias, None, out, rows, splits, 1
    )
    return out.sum(0) if splits > 1 else out[0]


def multiply_grouped(
    x: QuantizedInput, weight: Weight, groups: ExpertGroups, pairs: int, gpu: GpuProperties
) -> Tensor:
    """Run the MoE grouped matmul: multiply each token by the matrix of each expert that it is routed to.

    `pairs` is the number of (token, expert) pairs, and the result is [pairs, outputs]. `x` has one row for
    each token, or one for each pair. The result is undefined for pairs that `groups` does not list.
    """
    experts, rows = groups.pairs.shape
    # A tile has room for twice the average number of rows per expert, so most experts need one tile and load
    # their weights once.
    tile = choose_tile(min(rows, cdiv(2 * pairs, experts)), weight, x.codes.shape[2], gpu)
    tiles = min(pairs, (pairs + experts * (tile.rows - 1)) // tile.rows)
    out = empty(x.codes, pairs, weight.outputs)
    grid = tiles, cdiv(weight.outputs, tile.outputs), 1
    _launch(grid, tile, x, weight, None, groups, out, rows, 1, pairs // len(x.codes))
    return out


def _launch(
    grid: tuple[int, int, int], tile: Tile, x: QuantizedInput, weight: Weight, bias: Tensor | None,
    groups: ExpertGroups | None, out: Tensor, rows: int, splits: int, pairs_per_row: int,
) -> None:  # fmt: skip
    _, planes, inputs = x.codes.shape
    _multiply[grid](
        x, weight.codes, weight.scales, weight.group_scales, weight.zeros, bias, groups, out,
        rows, weight.matrices, weight.outputs, inputs, splits, pairs_per_row,
        weight.fp4, planes, power_of_two(weight.matrices, 128) if groups else 0,
        tile.rows, tile.outputs, tile.inputs, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
