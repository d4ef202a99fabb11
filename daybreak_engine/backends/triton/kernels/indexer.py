"""Implements sparse attention's indexer, which selects the top-k cached tokens for each query token.

One kernel scores every cached key on the tensor cores. A second kernel finds the best keys by radix
selection, without sorting. One program makes a query token's whole selection, so the time grows with the
context length.
"""

import torch
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.triton.kernels.attention import load_entries, load_queries
from daybreak_engine.backends.triton.kernels.common import (
    GpuProperties,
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

# The size limit of the score buffer. A captured graph must allow for the longest context, so rows are scored
# in groups that fit.
MAX_SCORES = 1 << 26


@kernel
def _score(
    queries, head_weights, keys, step, sequences, sort_keys, first_row, max_entries, count, heads,
    POOL: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Score the cached indexer keys against one query token, and write the scores to `sort_keys`.

    A sort key is a score's bits, transformed so that they order correctly as unsigned integers. A token that
    sees at most `count` keys is skipped, because all those keys are selected.
    """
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
        ordered = tl.where(scores < 0, ~bits, bits | -0x80000000)  # +0 and -0 get the same sort key.
        tl.store(sort_keys + tl.program_id(0).to(tl.int64) * max_entries + entry, ordered, is_entry)


@kernel
def _select_topk(
    sort_keys, positions, out, first_row, max_entries, count, out_width,
    POOL: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    """Select one query token's `count` highest-scoring keys by radix selection, and write their positions.

    Each key stands for a group of `POOL` consecutive tokens. The query's row of `out` gets the selected
    groups' token positions in ascending order, then the latest positions that do not yet fill a group, then
    -1 as padding.
    """
    row, offset = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, ENTRIES)
    length = tl.load(positions + row) + 1
    entries = length // POOL
    sort_keys += tl.program_id(0).to(tl.int64) * max_entries
    out += row * out_width
    # A row with few entries was not scored, and takes them all.
    scored = tl.where(entries > count, entries, 0)

    # Radix selection, a byte at a time. `threshold` becomes the lowest sort key that is selected, and `ties`
    # the number of entries to select that equal it.
    threshold, ties, digit = tl.full((), 0, tl.int64), tl.full((), 0, tl.int32) + count, tl.arange(0, 256)
    for byte in range(4):
        counts = tl.full((256,), 0, tl.int32)
        for first in range(0, scored, ENTRIES):
            is_entry = first + offset < scored
            head = (tl.load(sort_keys + first + offset, is_entry, 0).to(tl.int64) & 0xFFFFFFFF) >> (
                24 - 8 * byte
            )
            counts += tl.histogram((head & 255).to(tl.int32), 256, mask=is_entry & (head >> 8 == threshold))
        found = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= ties, digit, 0))
        ties -= tl.sum(tl.where(digit > found, counts, 0))
        threshold = threshold * 256 + found

    kept = 0
    for first in range(0, scored, ENTRIES):
        entry = first + offset
        sort_key = tl.load(sort_keys + entry, entry < scored, 0).to(tl.int64) & 0xFFFFFFFF
        is_tie = ((sort_key == threshold) & (entry < scored)).to(tl.int32)
        is_kept = (sort_key > threshold) | ((is_tie > 0) & (tl.cumsum(is_tie) <= ties))
        index = kept + tl.cumsum(is_kept.to(tl.int32)) - 1
        for member in tl.static_range(POOL):
            tl.store(out + index * POOL + member, entry * POOL + member, is_kept)
        kept += tl.sum(is_kept.to(tl.int32))
        ties -= tl.sum(is_tie)

    for first in range(kept * POOL, out_width, ENTRIES):
        position = first + offset + (scored - kept) * POOL
        tl.store(out + first + offset, tl.where(position < length, position, -1), first + offset < out_width)


def indexer_topk(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    batch: ForwardBatch,
    count: int,
    pool: int,
    longest: int | None,
    gpu: GpuProperties,
) -> Tensor:
    """Return `Backend.indexer_topk`. `longest` is the batch's longest context, or None to allow for any."""
    (rows, heads, width), page = queries.shape, keys.shape[2]
    max_entries, out_width = batch.page_table.shape[1] * page, (count + 1) * pool - 1
    # The buffer's size does not depend on `longest`, so that the profile run measures the most it can be.
    sort_keys = empty(queries, min(rows, max(1, MAX_SCORES // max_entries)) * max_entries, dtype=torch.int32)
    if longest is not None:
        max_entries = min(max_entries, power_of_two(longest // pool, 16))
    max_rows, tile_keys = min(rows, len(sort_keys) // max_entries), 256 // keys.itemsize
    out = empty(queries, rows, out_width, dtype=torch.int32)
    for first in range(0, rows, max_rows):
        num_rows = min(max_rows, rows - first)
        _score[num_rows, gpu.splits(num_rows, cdiv(max_entries, tile_keys))](
            as_rows(queries), as_rows(head_weights), as_pages(keys), as_step(batch), len(batch.slots),
            sort_keys, first, max_entries, count, heads,
            pool, page, width, power_of_two(heads, 16), power_of_two(width, 16), tile_keys, num_stages=3,
        )  # fmt: skip
        _select_topk[(num_rows,)](
            sort_keys, batch.positions, out, first, max_entries, count, out_width, pool, 2048, num_warps=16
        )
    return out
