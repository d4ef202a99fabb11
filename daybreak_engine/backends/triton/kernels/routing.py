"""Choosing experts, sorting the choices by expert, and adding up the experts' results."""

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
from daybreak_engine.backends.triton.kernels.matmul import Groups

NEVER = tl.constexpr(-float("inf"))


@kernel
def _select_experts(
    logits, bias, topk_weights, topk_ids, rows,
    RULE: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr,
    PLACES: tl.constexpr,
):  # fmt: skip
    """Each group of SIZE experts is padded to MEMBERS columns."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, GROUPS * MEMBERS)[None, :]
    expert = column // MEMBERS * SIZE + column % MEMBERS
    is_expert = (column % MEMBERS < SIZE) & (column // MEMBERS < RULE.groups)
    scores = tl.load(logits.data + tl.minimum(row, rows - 1) * logits.row + expert, is_expert, NEVER)
    if RULE.sigmoid:
        scores = 1 / (1 + tl.exp(-scores))
        weights = scores
    else:
        weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        weights /= tl.sum(weights, 1, keep_dims=True)
    if bias is not None:
        scores += tl.load(bias + expert, is_expert, 0.0)
    # Even a row of NaN chooses distinct experts that exist, which later kernels rely on.
    scores = tl.where(is_expert, tl.where(scores > -1e38, scores, -1e38), NEVER)

    if RULE.groups > 1:
        grouped = tl.reshape(scores, (ROWS, GROUPS, MEMBERS))
        best, where = tl.max(grouped, 2, return_indices=True)
        is_best = tl.arange(0, MEMBERS)[None, None, :] == where[:, :, None]
        merit = best + tl.max(tl.where(is_best, NEVER, grouped), 2)
        mine, theirs, group = merit[:, :, None], merit[:, None, :], tl.arange(0, GROUPS)
        beaten = (theirs > mine) | ((theirs == mine) & (group[None, None, :] < group[None, :, None]))
        is_struck = tl.sum(beaten.to(tl.int32), 2, keep_dims=True) >= RULE.active_groups
        scores = tl.reshape(
            tl.where(is_struck, tl.minimum(grouped, -2e38), grouped), (ROWS, GROUPS * MEMBERS)
        )

    places = tl.arange(0, PLACES)[None, :]
    ids, kept = tl.full((ROWS, PLACES), 0, tl.int32), tl.full((ROWS, PLACES), 0, tl.float32)
    for place in range(RULE.active):
        winner = tl.argmax(scores, 1)[:, None]
        ids = tl.where(places == place, winner // MEMBERS * SIZE + winner % MEMBERS, ids)
        weight = tl.sum(tl.where(column == winner, weights, 0.0), 1, keep_dims=True)
        kept = tl.where(places == place, weight, kept)
        scores = tl.where(column == winner, NEVER, scores)
    if RULE.normalize:
        kept /= tl.sum(kept, 1, keep_dims=True) + 1e-20
    inside = (row < rows) & (places < RULE.active)
    tl.store(topk_weights + row * RULE.active + places, kept * RULE.scale, inside)
    tl.store(topk_ids + row * RULE.active + places, ids, inside)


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
        num_warps=1,  # Its chain of reductions then needs no barrier.
    )  # fmt: skip
    return topk_weights, topk_ids


@kernel
def _group(topk_ids, groups, pairs, rows, experts, EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """A row chooses an expert once at most, so `rows` places for each are enough."""
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[:, None]
    counts = tl.full((EXPERTS, 1), 0, tl.int32)
    for first in range(0, pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)[None, :]
        is_mine = (tl.load(topk_ids + pair, pair < pairs, -1) == expert) & (expert < experts)
        place = counts + tl.cumsum(is_mine.to(tl.int32), 1) - 1
        tl.store(groups.pairs + expert.to(tl.int64) * rows + place, pair, is_mine & (place < rows))
        counts += tl.sum(is_mine.to(tl.int32), 1, keep_dims=True)
    tl.store(groups.counts + expert, tl.minimum(counts, rows), expert < experts)


def group_by_expert(topk_ids: Tensor, experts: int) -> Groups:
    rows = len(topk_ids)
    groups = Groups(
        empty(topk_ids, experts, dtype=torch.int32), empty(topk_ids, experts, rows, dtype=torch.int32)
    )
    _group[(cdiv(experts, 4),)](topk_ids, groups, topk_ids.numel(), rows, experts, 4, 512)
    return groups


@kernel
def _add_up(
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
    for place in tl.static_range(ACTIVE):
        pair = row * ACTIVE + place
        is_used = tl.load(topk_ids + pair, row < rows, -1) >= 0
        result = tl.load(results + pair * width + column, is_used & (column < width), 0.0)
        total += tl.load(topk_weights + pair, is_used, 0.0) * result
    tl.store(out + row * width + column, total, (row < rows) & (column < width))


def add_up(results: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    (rows, active), width = topk_ids.shape, results.shape[1]
    out, (tile_rows, columns, _) = empty(results, rows, width), row_tile(min(width, 512))
    grid = cdiv(rows, tile_rows), cdiv(width, columns)
    _add_up[grid](results, topk_weights, topk_ids, out, rows, width, active, tile_rows, columns)
    return out
