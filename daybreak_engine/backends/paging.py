"""Reading a batch and its pages from torch code."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from daybreak_engine.backends.forward_batch import Batch, Extents, Int8Pages, Pages


def extents(batch: Batch) -> Extents:
    if batch.extents:
        return batch.extents
    row_starts = batch.row_starts.cpu().numpy()
    return Extents(row_starts, batch.positions.cpu().numpy()[row_starts[1:] - 1] + 1)


def sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Each sequence's number and rows. This reads the device, so that no graph can freeze them."""
    return enumerate(slice(*bounds) for bounds in pairwise(batch.row_starts.tolist()))


def row_tiles(batch: Batch, max_rows: int = 32) -> Iterator[tuple[int, slice]]:
    """The same in short runs, which bound the size of a queries-by-context matrix."""
    for sequence, rows in sequences(batch):
        for first in range(rows.start, rows.stop, max_rows):
            yield sequence, slice(first, min(first + max_rows, rows.stop))


def gather(pages: Pages, table: Tensor, entries: int) -> Tensor:
    """A sequence's first entries, as [heads, entries, width]."""
    if isinstance(pages, Int8Pages):
        return gather(pages.codes, table, entries) * gather(pages.scales, table, entries)
    used = table[: -(-entries // pages.shape[2])]
    # In this order an accelerator's pages are contiguous. An NPU would otherwise copy them all first.
    return pages.transpose(1, 2)[used].flatten(0, 1)[:entries].transpose(0, 1).float()


def scatter(pages: Pages, table: Tensor, entries: Tensor, values: Tensor) -> None:
    """Write [entries, heads * width], rounded to the pages' type and kept within its range."""
    _, heads, page_entries, width = pages.shape
    values, places = (
        values.unflatten(1, (heads, width)),
        (table[entries // page_entries], entries % page_entries),
    )
    if isinstance(pages, Int8Pages):
        scales = values.abs().amax(-1, keepdim=True).clamp_min(1e-30) * (1 / 127)
        pages.codes.transpose(1, 2)[places] = (values / scales).round().to(torch.int8)
        pages.scales.transpose(1, 2)[places] = scales
    else:
        limit = torch.finfo(pages.dtype).max
        pages.transpose(1, 2)[places] = values.clamp(-limit, limit).to(pages.dtype)
