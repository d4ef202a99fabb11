"""Computes the attention metadata and index tensors that a step's layers share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.paging import extents

PAGE_TOKENS = 128  # The only page size that all the attention operators support.
MAX_RUNS = 4096  # The maximum number of sequences in one call of the fused attention operator.


class _Run(NamedTuple):
    """Describes consecutive rows of one sequence, which the attention operator treats as a whole sequence."""

    sequence: int
    rows: int
    length: int  # The sequence's length up to and including the run's last row.


@dataclass(frozen=True)
class AttentionCall:
    """Holds the arguments of one call of the fused attention operator, with one entry per `_Run`."""

    rows: slice
    page_table: Tensor
    row_ends: list[int]
    lengths: list[int]


class StepMetadata:
    """Computes the indices that the operators need for one step, on first use, and caches them.

    In a decode step, every tensor here is computed on the device, so that a graph replay recomputes it.
    """

    def __init__(self, batch: ForwardBatch) -> None:
        self.batch, self.extents = batch, extents(batch)
        self.is_decode = len(batch.positions) == len(batch.slots)
        self._device, self._step_number = batch.positions.device, batch.step_number()
        self._calls: dict[tuple[int, int, bool], list[AttentionCall]] = {}
        self._entries: dict[int, Tensor] = {}

    def describes(self, batch: ForwardBatch) -> bool:
        """Return whether this metadata was made for the current contents of `batch`."""
        return batch is self.batch and batch.step_number() == self._step_number

    @cached_property
    def rows(self) -> Tensor:
        """Return the row numbers, from 0 to the size of the batch."""
        return torch.arange(len(self.batch.positions), dtype=torch.int32, device=self._device)

    @cached_property
    def sequences(self) -> Tensor:
        """Return the index of each row's sequence."""
        if self.is_decode:
            return self.rows
        counts = np.diff(self.extents.row_starts)
        return torch.from_numpy(np.arange(len(counts), dtype=np.int32).repeat(counts)).to(self._device)

    @cached_property
    def row_ends(self) -> Tensor:
        return self.batch.row_starts[1:].clone()  # Unlike the slice, a copy is aligned in memory.

    @cached_property
    def last_rows(self) -> Tensor:
        return self.row_ends - 1

    @cached_property
    def lengths(self) -> Tensor:
        """Return each sequence's length, including this step's tokens."""
        return self.batch.positions.index_select(0, self.last_rows) + 1

    @cached_property
    def rows_before(self) -> Tensor:
        """Return, for each row, how many of this step's rows come before it in its sequence."""
        return self.rows - self.batch.row_starts.index_select(0, self.sequences)

    def entries(self, per_page: int) -> Tensor:
        """Return each row's index into a cache tensor that is flattened to [pages * per_page, ...].

        vLLM calls this the slot mapping. `per_page` is less than `PAGE_TOKENS` for pooled indexer keys.
        """
        if per_page not in self._entries:
            table, positions = self.batch.page_table, self.batch.positions
            table_indices = self.sequences * table.shape[1] + positions // PAGE_TOKENS
            within = positions % PAGE_TOKENS // (PAGE_TOKENS // per_page)
            self._entries[per_page] = table.flatten().index_select(0, table_indices) * per_page + within
        return self._entries[per_page]

    def calls(self, pool_pages: int, max_rows: int, rectangular: bool = False) -> list[AttentionCall]:
        """Split the step into calls of the attention operator, in runs of at most `max_rows` rows.

        If `rectangular`, all runs in a call have the same number of rows. `pool_pages` is the size of the KV
        cache in pages, which limits how much one call may read.
        """
        key = pool_pages, max_rows, rectangular
        if key not in self._calls:
            self._calls[key], first = [], 0
            for _, same_size in groupby(self._runs(max_rows), lambda run: rectangular and run.rows):
                for runs in _within_pool(same_size, pool_pages):
                    ends = list(accumulate(run.rows for run in runs))
                    rows = slice(first, first := first + ends[-1])
                    self._calls[key].append(
                        AttentionCall(rows, self._table(runs), ends, [r.length for r in runs])
                    )
        return self._calls[key]

    def is_one_call(self) -> bool:
        """Return whether a decode step at the current lengths needs only one attention call per layer."""
        lengths = extents(self.batch).lengths
        needed = (-(-lengths // PAGE_TOKENS)).sum()
        return all(needed <= pool_pages and len(lengths) <= MAX_RUNS for pool_pages, *_ in self._calls)

    def _runs(self, max_rows: int) -> Iterator[_Run]:
        bounds = zip(pairwise(self.extents.row_starts.tolist()), self.extents.lengths.tolist(), strict=True)
        for sequence, ((start, stop), length) in enumerate(bounds):
            for first in range(start, stop, max_rows):
                end = min(first + max_rows, stop)
                yield _Run(sequence, end - first, length - (stop - end))

    def _table(self, runs: list[_Run]) -> Tensor:
        """Return a page table with one row for each run."""
        table, first, last = self.batch.page_table, runs[0].sequence, runs[-1].sequence
        if len(runs) == last + 1 - first:
            return table[first : last + 1]
        return table.index_select(0, torch.tensor([run.sequence for run in runs], device=self._device))


def _within_pool(runs: Iterator[_Run], pool_pages: int) -> Iterator[list[_Run]]:
    """Split `runs` into groups that each read at most `pool_pages` pages and hold at most `MAX_RUNS` runs.

    The operator counts a shared page once for each run that reads it, and rejects a total above the pool's
    size.
    """
    group: list[_Run] = []
    total = 0
    for run in runs:
        pages = -(-run.length // PAGE_TOKENS)
        if group and (total + pages > pool_pages or len(group) == MAX_RUNS):
            yield group
            group, total = [], 0
        group.append(run)
        total += pages
    yield group
