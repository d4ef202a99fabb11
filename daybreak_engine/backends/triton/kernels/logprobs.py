"""Finds each position's log-sum-exp and highest logits in one pass over the logits, without sorting.

One kernel summarizes each tile of the vocabulary, and a second merges a position's tiles. The tiles depend
only on the shard's width, so a position's result does not depend on the rest of the batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from daybreak_core.sampling_params import MAX_TOP_LOGPROBS
from daybreak_engine.backends import sampling
from daybreak_engine.backends.sampling_inputs import VocabShard
from daybreak_engine.backends.triton.kernels.common import (
    as_rows,
    cdiv,
    empty,
    kernel,
    power_of_two,
    vocabulary_tile,
)

TOP, INF = tl.constexpr(MAX_TOP_LOGPROBS), tl.constexpr(float("inf"))
RANKS = tl.constexpr(power_of_two(MAX_TOP_LOGPROBS))


@triton.jit
def _logsumexp(x):
    peak = tl.max(x, 1)[:, None]
    total = tl.sum(tl.exp(x - tl.where(peak == -INF, 0.0, peak)), 1)[:, None]
    return peak + tl.log(tl.where(peak == -INF, 1.0, total))


@triton.jit
def _pop_highest(x):
    """Return each row's highest value, its column (the first of equals), and `x` with -inf in its place."""
    value, column = tl.max(x, 1, return_indices=True)
    rest = tl.where(tl.arange(0, x.shape[1])[None, :] == column[:, None], -INF, x)
    return value[:, None], column[:, None], rest


@kernel
def _summarize_tile(
    logits, lse, top, top_ids, rows, width, first_token, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Write a tile's log-sum-exp, and its highest logits in descending order with their float32 token ids."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first, exists = tl.program_id(1) * COLUMNS, index < rows
    column, in_tiles = first + tl.arange(0, COLUMNS)[None, :], index * tl.num_programs(1) + tl.program_id(1)
    tile = tl.load(logits.data + index * logits.row + column, exists & (column < width), -INF)
    tl.store(lse + in_tiles, _logsumexp(tile), exists)
    for rank in range(TOP):
        value, offset, tile = _pop_highest(tile)
        tl.store(top + in_tiles * TOP + rank, value, exists)
        tl.store(top_ids + in_tiles * TOP + rank, (first_token + first + offset).to(tl.float32), exists)


@kernel
def _merge_tiles(
    logits, token_ids, lse, top, top_ids, out, rows, width, first_token, tiles,
    ROWS: tl.constexpr, TILES: tl.constexpr, CANDIDATES: tl.constexpr,
):  # fmt: skip
    """Write the shard's log-sum-exp, given token's logit, highest logits and their ids, side by side."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists, tile, candidate = index < rows, tl.arange(0, TILES)[None, :], tl.arange(0, CANDIDATES)[None, :]
    out += index * (2 + 2 * TOP)
    tl.store(out, _logsumexp(tl.load(lse + index * tiles + tile, exists & (tile < tiles), -INF)), exists)
    column = tl.load(token_ids + index, exists, 0) - first_token
    is_local = exists & (column >= 0) & (column < width)
    tl.store(out + 1, tl.load(logits.data + index * logits.row + column, is_local, -INF), exists)
    # Equal candidates are in the order of their ids, so the first of equals has the lowest.
    values = tl.load(top + index * tiles * TOP + candidate, exists & (candidate < tiles * TOP), -INF)
    # The results collect in registers, so that one gather finds all their ids.
    ranks = tl.arange(0, RANKS)[None, :]
    highest, offsets = tl.zeros((ROWS, RANKS), tl.float32), tl.zeros((ROWS, RANKS), tl.int32)
    for rank in range(TOP):
        value, offset, values = _pop_highest(values)
        highest, offsets = tl.where(ranks == rank, value, highest), tl.where(ranks == rank, offset, offsets)
    is_wanted = exists & (ranks < TOP)
    ids = tl.load(top_ids + index * tiles * TOP + offsets, is_wanted & (offsets < tiles * TOP), 0.0)
    tl.store(out + 2 + ranks, highest, is_wanted)
    tl.store(out + 2 + TOP + ranks, ids, is_wanted)


def logprobs(logits: Tensor, token_ids: Tensor, shard: VocabShard) -> Tensor:
    (rows, width), first_token = logits.shape, shard.token_ids.start
    tile_rows, tile_columns = vocabulary_tile(width)
    programs, tiles = cdiv(rows, tile_rows), cdiv(width, tile_columns)
    by_tile = [empty(logits, rows, tiles * size) for size in (1, MAX_TOP_LOGPROBS, MAX_TOP_LOGPROBS)]
    merged = empty(logits, rows, 2 + 2 * MAX_TOP_LOGPROBS)
    _summarize_tile[programs, tiles](
        as_rows(logits), *by_tile, rows, width, first_token, tile_rows, tile_columns
    )
    _merge_tiles[(programs,)](
        as_rows(logits), token_ids, *by_tile, merged, rows, width, first_token, tiles,
        tile_rows, power_of_two(tiles), power_of_two(tiles * MAX_TOP_LOGPROBS),
    )  # fmt: skip
    lse, own, top, top_ids = merged.split([1, 1, MAX_TOP_LOGPROBS, MAX_TOP_LOGPROBS], dim=1)
    return sampling.merge_logprobs(lse, own, top, top_ids, shard.group)
