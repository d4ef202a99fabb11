"""The indices that a step's layers share, each worked out once."""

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

PAGE_TOKENS = 128  # The one size that every attention operator takes.
MAX_RUNS = 4096


class _Run(NamedTuple):
    """Consecutive rows of one sequence."""

    sequence: int
    rows: int
    length: int  # Of the sequence, as far as the run goes.


@dataclass(frozen=True)
class Call:
    """Runs that go to the fused attention operator together. It takes each for a sequence."""

    rows: slice
    page_table: Tensor
    row_ends: list[int]
    lengths: list[int]


class StepMetadata:
    """In a decode step every tensor here is computed on the device, so that a graph computes it afresh."""

    def __init__(self, batch: ForwardBatch) -> None:
        self.batch, self.extents = batch, extents(batch)
        self.is_decode = len(batch.positions) == len(batch.slots)
        self._device, self._made_for = batch.positions.device, batch.step_number()
        self._calls: dict[tuple[int, int, bool], list[Call]] = {}
        self._entries: dict[int, Tensor] = {}

    def describes(self, batch: ForwardBatch) -> bool:
        return batch is self.batch and batch.step_number() == self._made_for

    @cached_property
    def rows(self) -> Tensor:
        return torch.arange(len(self.batch.positions), dtype=torch.int32, device=self._device)

    @cached_property
    def sequences(self) -> Tensor:
        """Each row's."""
        if self.is_decode:
            return self.rows
        counts = np.diff(self.extents.row_starts)
        return torch.from_numpy(np.arange(len(counts), dtype=np.int32).repeat(counts)).to(self._device)

    @cached_property
    def row_ends(self) -> Tensor:
        return self.batch.row_starts[1:].clone()  # A copy is aligned in memory.

    @cached_property
    def last_rows(self) -> Tensor:
        return self.row_ends - 1

    @cached_property
    def lengths(self) -> Tensor:
        return self.batch.positions.index_select(0, self.last_rows) + 1

    @cached_property
    def rows_before(self) -> Tensor:
        """For each row, how many of this step's rows come before it in its sequence."""
        return self.rows - self.batch.row_starts.index_select(0, self.sequences)

    def entries(self, per_page: int) -> Tensor:
        """Where each row's entry lies in a state that is flattened to [pages * per_page, ...]."""
        if per_page not in self._entries:
            table, positions = self.batch.page_table, self.batch.positions
            places = self.sequences * table.shape[1] + positions // PAGE_TOKENS
            within = positions % PAGE_TOKENS // (PAGE_TOKENS // per_page)
            self._entries[per_page] = table.flatten().index_select(0, places) * per_page + within
        return self._entries[per_page]

    def calls(self, pool_pages: int, max_rows: int, rectangular: bool = False) -> list[Call]:
        """The step as runs of at most `most_rows`. In a rectangular call, all runs have as many rows."""
        key = pool_pages, max_rows, rectangular
        if key not in self._calls:
            self._calls[key], first = [], 0
            for _, alike in groupby(self._runs(max_rows), lambda run: rectangular and run.rows):
                for runs in _within_pool(alike, pool_pages):
                    ends = list(accumulate(run.rows for run in runs))
                    rows = slice(first, first := first + ends[-1])
                    self._calls[key].append(Call(rows, self._table(runs), ends, [r.length for r in runs]))
        return self._calls[key]

    def is_one_call(self) -> bool:
        """Whether a decode step of the batch's present lengths needs one attention call for each layer."""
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
        table, first, last = self.batch.page_table, runs[0].sequence, runs[-1].sequence
        if len(runs) == last + 1 - first:
            return table[first : last + 1]
        return table.index_select(0, torch.tensor([run.sequence for run in runs], device=self._device))


def _within_pool(runs: Iterator[_Run], pool_pages: int) -> Iterator[list[_Run]]:
    """The operator counts a shared page once for each reader, and allows no more than the pool has."""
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
