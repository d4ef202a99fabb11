"""Implements the kernels for two learned replacements of the plain residual sum.

Attention residuals mix earlier layers' outputs with softmax weights. Hyper-connections keep several residual
streams, and mix the streams at each sublayer.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.triton.kernels.common import (
    as_rows,
    cdiv,
    empty,
    kernel,
    power_of_two,
    row_tile,
)


@kernel
def _weighted_sum(
    parts, weights, out, rows, width,
    PARTS: tl.constexpr, SUMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column, number = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.program_id(2)
    inside, total = (row < rows) & (column < width), tl.full((ROWS, COLUMNS), 0, tl.float32)
    for part in tl.static_range(PARTS):
        weight = tl.load(weights.data + row * weights.row + number * PARTS + part, row < rows, 0.0)
        total += weight * tl.load(parts[part].data + row * parts[part].row + column, inside, 0.0)
    tl.store(out + (row * SUMS + number) * width + column, total, inside)


def weighted_sum(parts: Sequence[Tensor], weights: Tensor) -> Tensor:
    (rows, width), sums = parts[0].shape, weights.shape[1] // len(parts)
    out, (tile_rows, columns, _) = empty(weights, rows, sums * width), row_tile(min(width, 1024))
    _weighted_sum[cdiv(rows, tile_rows), cdiv(width, columns), sums](
        tuple(map(as_rows, parts)), as_rows(weights), out, rows, width, len(parts), sums, tile_rows, columns
    )
    return out


@kernel
def _attention_residual_weights(
    parts, norm, query, eps, out, rows, width,
    PARTS: tl.constexpr, PADDED_PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column, part_index = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PADDED_PARTS)[None, :]
    direction = tl.load(norm + column, column < width, 0.0) * tl.load(query + column, column < width, 0.0)
    scores = tl.full((ROWS, PADDED_PARTS), -float("inf"), tl.float32)
    for part in tl.static_range(PARTS):
        x = tl.load(parts[part].data + row * parts[part].row + column, (row < rows) & (column < width), 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)
        scores = tl.where(part_index == part, tl.sum(x * direction, 1, keep_dims=True) * scale, scores)
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    tl.store(out + row * PARTS + part_index, weights, (row < rows) & (part_index < PARTS))


def attention_residual_weights(parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float) -> Tensor:
    rows, width = parts[0].shape
    out, (tile_rows, columns, warps) = empty(norm, rows, len(parts)), row_tile(width)
    _attention_residual_weights[(cdiv(rows, tile_rows),)](
        tuple(map(as_rows, parts)), norm, query, float(eps), out, rows, width,
        len(parts), power_of_two(len(parts)), tile_rows, columns, num_warps=warps,
    )  # fmt: skip
    return out


@kernel
def _hyper_connection_weights(
    logits, scales, bias, eps, out, rows, iterations, N: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr
):
    """Compute the per-token weights that mix the `N` parallel residual streams of hyper-connections.

    `Backend.hyper_connection_weights` defines the result. A tile is [ROWS tokens, old streams, new streams],
    and `SIDE` is `N` padded to a power of two.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    old, new = tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]
    logits_at, is_row = logits.data + tl.minimum(row, rows - 1) * logits.row, row < rows
    out += row * N * (N + 2)

    before = tl.load(logits_at + new, new < N, 0.0) * tl.load(scales) + tl.load(bias + new, new < N, 0.0)
    tl.store(out + new, 1 / (1 + tl.exp(-before)) + eps, is_row & (new < N))
    after = tl.load(logits_at + N + new, new < N, 0.0) * tl.load(scales + 1) + tl.load(
        bias + N + new, new < N, 0.0
    )
    tl.store(out + N + new * (N + 1) + N, 2 / (1 + tl.exp(-after)), is_row & (new < N))

    cell, is_cell = 2 * N + old * N + new, (old < N) & (new < N)
    mixing = tl.load(logits_at + cell, is_cell, 0.0) * tl.load(scales + 2) + tl.load(
        bias + cell, is_cell, -1e30
    )
    mixing = tl.exp(mixing - tl.max(mixing, 2, keep_dims=True))
    mixing = tl.where(is_cell, mixing / tl.sum(mixing, 2, keep_dims=True) + eps, 0.0)
    mixing /= tl.sum(mixing, 1, keep_dims=True) + eps
    for _ in range(iterations - 1):
        mixing /= tl.sum(mixing, 2, keep_dims=True) + eps
        mixing /= tl.sum(mixing, 1, keep_dims=True) + eps
    tl.store(out + N + new * (N + 1) + old, mixing, is_row & is_cell)


def hyper_connection_weights(
    logits: Tensor, scales: Tensor, bias: Tensor, streams: int, iterations: int, eps: float
) -> Tensor:
    out, rows = empty(logits, *logits.shape), len(logits)
    _hyper_connection_weights[(cdiv(rows, 32),)](
        as_rows(logits), scales, bias, float(eps), out, rows, iterations, streams, power_of_two(streams), 32
    )
    return out
