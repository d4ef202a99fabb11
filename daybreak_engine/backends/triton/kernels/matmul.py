"""One matmul for every format, for a plain matrix, a matrix for each head, and grouped experts.

It computes the transpose, weights times activations. Hopper's instruction wants 64 rows of its left
operand, which may come from registers: so a few tokens waste little, and decoded weights go to the
tensor cores as they are.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.triton.kernels.activations import INPUT_BLOCK, Rounded
from daybreak_engine.backends.triton.kernels.common import Card, cdiv, dot, empty, kernel, power_of_two
from daybreak_engine.backends.triton.weights import Weight
from quant import schemes

GROUP = tl.constexpr(schemes.GROUP_SIZE)
MIN_SPLIT = 512  # Inputs. A shorter loop does not repay the sum of its parts.
MAX_SPLITS = 16


class Groups(NamedTuple):
    """The choices of experts, sorted by expert. A pair is a row's number * active + the choice's place."""

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, rows]


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tile(rows: int, weight: Weight, inputs: int, card: Card) -> Tile:
    """Few rows wait for memory, and take narrow tiles with long loads. Many fill the tensor cores."""
    rounding, is_packed = weight.rounding, weight.group_scales is not None
    size = rounding.dtype.itemsize
    is_cramped = size * rounding.planes > 2 or card.shared_bytes < 128 << 10
    tile_rows = min(power_of_two(rows, 16), 64 if is_cramped else 128)
    outputs, line_bytes = (64, 256) if tile_rows <= 32 else (128, 128)
    depth = INPUT_BLOCK if is_packed or inputs % (line_bytes // size) else line_bytes // size
    weight_bytes = outputs * depth * weight.codes.itemsize // (8 if is_packed else 1)
    stage_bytes = weight_bytes + tile_rows * depth * size * rounding.planes
    stages = card.stages(stage_bytes, outputs * depth * size, maximum=4)
    return Tile(tile_rows, outputs, depth, 8 if outputs > 64 else 4, stages)


@triton.jit
def _as_float16(bits):
    """Converting integers would be slower than memory, so codes are written into the fraction of 1024."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _decode_nibbles(words, scales, zeros, FP4: tl.constexpr):
    """From [outputs, inputs / 8] and [outputs, groups] to float16 [outputs, inputs], two at a time."""
    OUTPUTS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    # With joins, unlike a broadcast shift, the compiler keeps all of it in the threads that multiply.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    pairs = tl.permute(tl.reshape(pairs, (OUTPUTS, GROUPS, 4, 4)), (0, 1, 3, 2))
    if FP4:  # E2M1's bits, moved into a float16, give its level over 2^15.
        pairs = (pairs & 0x00080008) << 12 | (pairs & 0x00070007) << 9
        levels = tl.join(_as_float16(pairs), _as_float16(pairs >> 16)) * 32768.0
    else:
        pairs = pairs & 0x000F000F | 0x64006400
        levels = tl.join(_as_float16(pairs), _as_float16(pairs >> 16))
        if zeros is None:
            levels -= 1032.0
        else:
            levels -= _as_float16(zeros.to(tl.int16) + 0x6400)[:, :, None, None, None]
    spread = tl.broadcast_to(scales[:, :, None], (OUTPUTS, GROUPS, GROUP))
    return tl.reshape(levels, (OUTPUTS, GROUPS * GROUP)) * tl.reshape(spread, (OUTPUTS, GROUPS * GROUP))


@kernel
def _multiply(
    x, codes, scales, group_scales, zeros, bias, groups, out,
    rows, matrices, outputs, inputs, splits, sharing,
    FP4: tl.constexpr, PLANES: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The grid is row tiles, output tiles, and heads times splits. `sharing` pairs read one row of `x`."""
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
        if matrix >= matrices:  # The grid allows for the worst spread of rows.
            return
        place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        is_row = place < tl.load(groups.counts + matrix)
        target = tl.load(groups.pairs + matrix * rows + tl.where(is_row, place, 0)).to(tl.int64)
        source = target // sharing

    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    is_output = output < outputs
    line = matrix * outputs + output
    PER_CODE: tl.constexpr = 1 if group_scales is None else 8
    weights_at = codes + line * (inputs // INPUTS * (INPUTS // PER_CODE)) + tl.arange(0, INPUTS // PER_CODE)
    x_at = x.codes + source[None, :] * PLANES * inputs + tl.arange(0, INPUTS)[:, None]
    IS_INTEGER: tl.constexpr = x.codes.dtype.element_ty == tl.int8
    total = tl.full((OUTPUTS, ROWS), 0, tl.int32 if IS_INTEGER else tl.float32)
    steps = inputs // INPUTS
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        weights = tl.load(weights_at + step * (INPUTS // PER_CODE), is_output, 0)
        if group_scales is not None:
            group = (matrix * steps + step) * (INPUTS // GROUP) + tl.arange(0, INPUTS // GROUP)[None, :]
            at = group * outputs + output
            sizes = tl.load(group_scales + at, is_output, 0.0)
            if zeros is None:
                weights = _decode_nibbles(weights, sizes, None, FP4)
            else:
                weights = _decode_nibbles(weights, sizes, tl.load(zeros + at, is_output, 0), FP4)
        elif weights.dtype == tl.int8 and not IS_INTEGER:
            weights = _as_float16(weights.to(tl.int16) + 0x6480) - 1152.0
        for plane in tl.static_range(PLANES):
            total = dot(weights, tl.load(x_at + (plane * inputs + step * INPUTS)), total)

    result = total.to(tl.float32) * tl.load(x.scales + source)[None, :]
    if scales is not None:
        result *= tl.load(scales + line, is_output, 0.0)
    if bias is not None:
        result += tl.load(bias + line, is_output & (split == 0), 0.0)
    tl.store(out + target[None, :] * outputs + output, result, is_output & is_row[None, :])


def multiply(x: Rounded, weight: Weight, bias: Tensor | None, card: Card) -> Tensor:
    """[rows, heads * outputs]. With too few tiles to fill the card, the inputs are split as well."""
    rows, inputs = len(x.codes) // weight.matrices, x.codes.shape[2]
    tile = choose_tile(rows, weight, inputs, card)
    across, down = cdiv(rows, tile.rows), cdiv(weight.outputs, tile.outputs)
    splits = card.splits(across * down * weight.matrices, min(MAX_SPLITS, inputs // MIN_SPLIT))
    out = empty(x.codes, splits, rows, weight.matrices * weight.outputs)
    _launch((across, down, weight.matrices * splits), tile, x, weight, bias, None, out, rows, splits, 1)
    return out.sum(0) if splits > 1 else out[0]


def multiply_grouped(x: Rounded, weight: Weight, groups: Groups, pairs: int, card: Card) -> Tensor:
    """[pairs, outputs], undefined for skipped pairs. `x` has a row for each token, or for each pair."""
    experts, rows = groups.pairs.shape
    # Room for twice an expert's even share, so that most need one tile and read their weights once.
    tile = choose_tile(min(rows, cdiv(2 * pairs, experts)), weight, x.codes.shape[2], card)
    tiles = min(pairs, (pairs + experts * (tile.rows - 1)) // tile.rows)
    out = empty(x.codes, pairs, weight.outputs)
    grid = tiles, cdiv(weight.outputs, tile.outputs), 1
    _launch(grid, tile, x, weight, None, groups, out, rows, 1, pairs // len(x.codes))
    return out


def _launch(
    grid: tuple[int, int, int], tile: Tile, x: Rounded, weight: Weight, bias: Tensor | None,
    groups: Groups | None, out: Tensor, rows: int, splits: int, sharing: int,
) -> None:  # fmt: skip
    _, planes, inputs = x.codes.shape
    _multiply[grid](
        x, weight.codes, weight.scales, weight.group_scales, weight.zeros, bias, groups, out,
        rows, weight.matrices, weight.outputs, inputs, splits, sharing,
        weight.fp4, planes, power_of_two(weight.matrices, 128) if groups else 0,
        tile.rows, tile.outputs, tile.inputs, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
