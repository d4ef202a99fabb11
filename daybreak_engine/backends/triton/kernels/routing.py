"""Implements MoE routing: selecting experts, grouping tokens by expert, and summing the experts' outputs."""

import torch
import triton.language as tl
from torch import Tensor

from daybreak_core.architectures.layers import Routing
from daybreak_engine.backends.triton.kernels.common import (
    as_rows,
    cdiv,
    empty,
    kernel,
    power_of_two,
    row_tile,
)
from daybreak_engine.backends.triton.kernels.matmul import ExpertGroups

NEG_INF = tl.constexpr(-float("inf"))


@kernel
def _select_experts(
    logits, bias, topk_weights, topk_ids, rows,
    ROUTING: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr, TOP_K: tl.constexpr,
):  # fmt: skip
    """Select the top-k experts for a tile of `ROWS` tokens, and write their ids and weights.

    For grouped routing, each group of `SIZE` experts takes `MEMBERS` columns of the tile. `MEMBERS`, `GROUPS`
    and `TOP_K` are the group size, the number of groups and the top-k, padded to powers of two.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, GROUPS * MEMBERS)[None, :]
    expert = column // MEMBERS * SIZE + column % MEMBERS
    is_expert = (column % MEMBERS < SIZE) & (column // MEMBERS < ROUTING.groups)
    scores = tl.load(logits.data + tl.minimum(row, rows - 1) * logits.row + expert, is_expert, NEG_INF)
    if ROUTING.sigmoid:
        scores = 1 / (1 + tl.exp(-scores))
        weights = scores
    else:
        weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        weights /= tl.sum(weights, 1, keep_dims=True)
    if bias is not None:
        scores += tl.load(bias + expert, is_expert, 0.0)
    # Even a row of NaNs must select distinct, valid experts, because later kernels rely on that.
    scores = tl.where(is_expert, tl.where(scores > -1e38, scores, -1e38), NEG_INF)

    if ROUTING.groups > 1:
        grouped = tl.reshape(scores, (ROWS, GROUPS, MEMBERS))
        best, where = tl.max(grouped, 2, return_indices=True)
        is_best = tl.arange(0, MEMBERS)[None, None, :] == where[:, :, None]
        group_scores = best + tl.max(tl.where(is_best, NEG_INF, grouped), 2)
        mine, theirs, group = group_scores[:, :, None], group_scores[:, None, :], tl.arange(0, GROUPS)
        beaten = (theirs > mine) | ((theirs == mine) & (group[None, None, :] < group[None, :, None]))
        is_excluded = tl.sum(beaten.to(tl.int32), 2, keep_dims=True) >= ROUTING.active_groups
        scores = tl.reshape(
            tl.where(is_excluded, tl.minimum(grouped, -2e38), grouped), (ROWS, GROUPS * MEMBERS)
        )

    topk_columns = tl.arange(0, TOP_K)[None, :]
    ids, kept = tl.full((ROWS, TOP_K), 0, tl.int32), tl.full((ROWS, TOP_K), 0, tl.float32)
    for index in range(ROUTING.active):
        winner = tl.argmax(scores, 1)[:, None]
        ids = tl.where(topk_columns == index, winner // MEMBERS * SIZE + winner % MEMBERS, ids)
        weight = tl.sum(tl.where(column == winner, weights, 0.0), 1, keep_dims=True)
        kept = tl.where(topk_columns == index, weight, kept)
        scores = tl.where(column == winner, NEG_INF, scores)
    if ROUTING.normalize:
        kept /= tl.sum(kept, 1, keep_dims=True) + 1e-20
    inside = (row < rows) & (topk_columns < ROUTING.active)
    tl.store(topk_weights + row * ROUTING.active + topk_columns, kept * ROUTING.scale, inside)
    tl.store(topk_ids + row * ROUTING.active + topk_columns, ids, inside)


def select_experts(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, size = len(logits), logits.shape[1] // routing.groups
    groups, members = power_of_two(routing.groups), power_of_two(size)
    topk_weights, topk_ids = (
        empty(logits, rows, routing.active),
        empty(logits, rows, routing.active, dtype=torch.int32),
    )
    tile_rows = max(1, min(32, 512 // (groups * members)))
    _select_experts[(cdiv(rows, tile_rows),)](
        as_rows(logits), bias, topk_weights, topk_ids, rows,
        routing, size, tile_rows, groups, members, power_of_two(routing.active),
        num_warps=1,  # With one warp, the kernel's chain of reductions needs no barriers.
    )  # fmt: skip
    return topk_weights, topk_ids


@kernel
def _group(topk_ids, groups, pairs, rows, experts, EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """For each expert, write to `groups` the indices of the entries of `topk_ids` that select that expert.

    Each program handles `EXPERTS` experts. `pairs` is the size of `topk_ids`, and `rows` is the number of
    tokens. A token selects an expert at most once, so an expert's list needs at most `rows` entries.
    """
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[:, None]
    counts = tl.full((EXPERTS, 1), 0, tl.int32)
    for first in range(0, pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)[None, :]
        is_match = (tl.load(topk_ids + pair, pair < pairs, -1) == expert) & (expert < experts)
        index = counts + tl.cumsum(is_match.to(tl.int32), 1) - 1
        tl.store(groups.pairs + expert.to(tl.int64) * rows + index, pair, is_match & (index < rows))
        counts += tl.sum(is_match.to(tl.int32), 1, keep_dims=True)
    tl.store(groups.counts + expert, tl.minimum(counts, rows), expert < experts)


def group_by_expert(topk_ids: Tensor, experts: int) -> ExpertGroups:
    """Group the (token, expert) pairs by expert on the GPU, leaving out those with an id of -1."""
    rows = len(topk_ids)
    groups = ExpertGroups(
        empty(topk_ids, experts, dtype=torch.int32), empty(topk_ids, experts, rows, dtype=torch.int32)
    )
    _group[(cdiv(experts, 4),)](topk_ids, groups, topk_ids.numel(), rows, experts, 4, 512)
    return groups


@kernel
def _moe_sum(
    results,
    topk_weights,
    topk_ids,
    out,
    rows,
    width,
    ACTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for index in tl.static_range(ACTIVE):
        pair = row * ACTIVE + index
        is_used = tl.load(topk_ids + pair, row < rows, -1) >= 0
        result = tl.load(results + pair * width + column, is_used & (column < width), 0.0)
        total += tl.load(topk_weights + pair, is_used, 0.0) * result
    tl.store(out + row * width + column, total, (row < rows) & (column < width))


def moe_sum(results: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """Return each token's sum of its experts' `results`, weighted by `topk_weights`. Skip ids of -1.

    `results` has one row for each (token, expert) pair, in the order of the flattened `topk_ids`.
    """
    (rows, active), width = topk_ids.shape, results.shape[1]
    out, (tile_rows, columns, _) = empty(results, rows, width), row_tile(min(width, 512))
    grid = cdiv(rows, tile_rows), cdiv(width, columns)
    _moe_sum[grid](results, topk_weights, topk_ids, out, rows, width, active, tile_rows, columns)
    return out
