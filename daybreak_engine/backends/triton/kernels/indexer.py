"""The indexer of sparse attention: score every past entry, then list the best without sorting."""

import torch
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.triton.kernels.attention import load_entries, load_queries
from daybreak_engine.backends.triton.kernels.common import (
    Card,
    as_pages,
    as_rows,
    as_step,
    cdiv,
    dot,
    empty,
    kernel,
    locate,
    power_of_two,
)

# A graph must allow for the longest context, so rows are scored a few at a time.
MAX_SCORES = 1 << 26


@kernel
def _score(
    queries, head_weights, keys, step, sequences, ranks, first_row, longest, count, heads,
    POOL: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A rank is a score's bits, changed so that they order as unsigned integers."""
    row = first_row + tl.program_id(0)
    entries = (tl.load(step.positions + row) + 1) // POOL
    if entries <= count:
        return
    sequence, _, _, _ = locate(step, sequences, row, 1)
    head = tl.arange(0, HEADS)
    q = load_queries(
        queries, row.to(tl.int64), head, head < heads, keys.data.dtype.element_ty, WIDTH, COLUMNS
    )
    weights = tl.load(head_weights.data + row.to(tl.int64) * head_weights.row + head, head < heads, 0.0)
    for first in range(tl.program_id(1) * KEYS, entries, tl.num_programs(1) * KEYS):
        entry = first + tl.arange(0, KEYS)
        is_entry = entry < entries
        page = tl.load(step.table + sequence * step.table_row + entry // PAGE, is_entry, 0).to(tl.int64)
        k = load_entries(keys, page, 0, entry % PAGE, is_entry, WIDTH, COLUMNS)
        scores = tl.sum(tl.maximum(dot(k, tl.trans(q)), 0.0) * weights[None, :], 1)
        bits = scores.to(tl.int32, bitcast=True)
        ordered = tl.where(scores < 0, ~bits, bits | -0x80000000)  # Both zeros get one rank.
        tl.store(ranks + tl.program_id(0).to(tl.int64) * longest + entry, ordered, is_entry)


@kernel
def _list_best(
    ranks, positions, out, first_row, longest, count, listed, POOL: tl.constexpr, ENTRIES: tl.constexpr
):
    row, offset = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, ENTRIES)
    length = tl.load(positions + row) + 1
    entries = length // POOL
    ranks += tl.program_id(0).to(tl.int64) * longest
    out += row * listed
    ranked = tl.where(entries > count, entries, 0)  # With few entries, all are listed unscored.

    # The worst rank that is kept, found a byte at a time, and how many of that very rank are.
    worst, ties, digit = tl.full((), 0, tl.int64), tl.full((), 0, tl.int32) + count, tl.arange(0, 256)
    for byte in range(4):
        counts = tl.full((256,), 0, tl.int32)
        for first in range(0, ranked, ENTRIES):
            is_entry = first + offset < ranked
            head = (tl.load(ranks + first + offset, is_entry, 0).to(tl.int64) & 0xFFFFFFFF) >> (24 - 8 * byte)
            counts += tl.histogram((head & 255).to(tl.int32), 256, mask=is_entry & (head >> 8 == worst))
        found = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= ties, digit, 0))
        ties -= tl.sum(tl.where(digit > found, counts, 0))
        worst = worst * 256 + found

    kept = 0
    for first in range(0, ranked, ENTRIES):
        entry = first + offset
        rank = tl.load(ranks + entry, entry < ranked, 0).to(tl.int64) & 0xFFFFFFFF
        is_tie = ((rank == worst) & (entry < ranked)).to(tl.int32)
        is_kept = (rank > worst) | ((is_tie > 0) & (tl.cumsum(is_tie) <= ties))
        place = kept + tl.cumsum(is_kept.to(tl.int32)) - 1
        for member in tl.static_range(POOL):
            tl.store(out + place * POOL + member, entry * POOL + member, is_kept)
        kept += tl.sum(is_kept.to(tl.int32))
        ties -= tl.sum(is_tie)

    for first in range(kept * POOL, listed, ENTRIES):
        position = first + offset + (ranked - kept) * POOL
        tl.store(out + first + offset, tl.where(position < length, position, -1), first + offset < listed)


def indexer_topk(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    batch: ForwardBatch,
    count: int,
    pool: int,
    card: Card,
) -> Tensor:
    (rows, heads, width), page = queries.shape, keys.shape[2]
    longest, listed = batch.page_table.shape[1] * page, (count + 1) * pool - 1
    max_rows, tile_keys = min(rows, max(1, MAX_SCORES // longest)), 256 // keys.itemsize
    out, ranks = (
        empty(queries, *shape, dtype=torch.int32) for shape in ((rows, listed), (max_rows, longest))
    )
    for first in range(0, rows, max_rows):
        some = min(max_rows, rows - first)
        _score[some, card.splits(some, cdiv(longest, tile_keys))](
            as_rows(queries), as_rows(head_weights), as_pages(keys), as_step(batch), len(batch.slots), ranks,
            first, longest, count, heads,
            pool, page, width, power_of_two(heads, 16), power_of_two(width, 16), tile_keys, num_stages=3,
        )  # fmt: skip
        _list_best[(some,)](
            ranks, batch.positions, out, first, longest, count, listed, pool, 2048, num_warps=16
        )
    return out
