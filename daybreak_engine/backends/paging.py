"""Provides torch helpers that iterate over a batch's sequences, and read and write the paged KV cache."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from daybreak_engine.backends.forward_batch import Extents, ForwardBatch, Int8Pages, Pages


def extents(batch: ForwardBatch) -> Extents:
    """Return each sequence's query offset and total length as NumPy arrays.

    If the batch carries no CPU copy of them, they are read from the device, which forces a sync.
    """
    if batch.extents:
        return batch.extents
    row_starts = batch.row_starts.cpu().numpy()
    return Extents(row_starts, batch.positions.cpu().numpy()[row_starts[1:] - 1] + 1)


def sequences(batch: ForwardBatch) -> Iterator[tuple[int, slice]]:
    """Yield (sequence index, slice) for each sequence, where the slice selects its tokens in the batch.

    The slice bounds are read from the device on purpose. The sync makes graph capture reject the step, which
    is necessary because a graph would replay with stale bounds.
    """
    return enumerate(slice(*bounds) for bounds in pairwise(batch.row_starts.tolist()))


def row_tiles(batch: ForwardBatch, max_rows: int = 32) -> Iterator[tuple[int, slice]]:
    """Yield (sequence index, slice of the batch's tokens), with at most `max_rows` tokens in each slice.

    A longer sequence yields several slices. Short slices bound the size of the attention score matrix.
    """
    for sequence, rows in sequences(batch):
        for first in range(rows.start, rows.stop, max_rows):
            yield sequence, slice(first, min(first + max_rows, rows.stop))


def gather(pages: Pages, table: Tensor, entries: int) -> Tensor:
    """Read the start of one sequence's KV cache from its pages, as float32 [heads, entries, width].

    `table` is the sequence's row of the page table. `entries` is the number of cached vectors to read per
    head, which is one per token unless the cache holds pooled keys. Int8 pages are dequantized.
    """
    if isinstance(pages, Int8Pages):
        return gather(pages.codes, table, entries) * gather(pages.scales, table, entries)
    used = table[: -(-entries // pages.shape[2])]
    # An accelerator's pages are contiguous in this transposed order. Without it, an NPU would copy the whole
    # cache first.
    return pages.transpose(1, 2)[used].flatten(0, 1)[:entries].transpose(0, 1).float()


def scatter(pages: Pages, table: Tensor, entries: Tensor, values: Tensor) -> None:
    """Write `values`, [entries, heads * width], into one sequence's pages of the KV cache.

    `table` is the sequence's row of the page table. `entries` holds each value's index within the sequence,
    which is the token position unless the cache holds pooled keys. The values are quantized for int8 pages,
    and otherwise clamped and rounded to the pages' dtype.
    """
    _, heads, page_entries, width = pages.shape
    values = values.unflatten(1, (heads, width))
    index = (table[entries // page_entries], entries % page_entries)
    if isinstance(pages, Int8Pages):
        scales = values.abs().amax(-1, keepdim=True).clamp_min(1e-30) * (1 / 127)
        pages.codes.transpose(1, 2)[index] = (values / scales).round().to(torch.int8)
        pages.scales.transpose(1, 2)[index] = scales
    else:
        limit = torch.finfo(pages.dtype).max
        pages.transpose(1, 2)[index] = values.clamp(-limit, limit).to(pages.dtype)
