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
from daybreak_engine.staging import Staging

PAGE_TOKENS = 128  # The only page size that all the attention operators support.
MAX_RUNS = 4096  # The maximum number of sequences in one call of the fused attention operator.


class _Run(NamedTuple):
    """Describes a piece of one sequence's query tokens, which the attention operator sees as a sequence.

    Long prefills are split into such pieces when the NPU's operator limits the queries per sequence.
    """

    sequence: int
    rows: int
    length: int  # The sequence's length up to and including the run's last row.


@dataclass(frozen=True)
class AttentionCall:
    """Holds the batch metadata for one call of the NPU's fused attention operator.

    `rows` selects the call's tokens in the step. `page_table`, `row_ends` (cumulative query lengths) and
    `lengths` (context lengths) have one entry for each sequence, or piece of a sequence, in the call.
    """

    rows: slice
    page_table: Tensor
    row_ends: list[int]
    lengths: list[int]


class StepMetadata:
    """Holds one step's attention metadata for the NPU, such as sequence lengths and the slot mapping.

    Each item is computed on first use and cached for the other layers. In a decode step, every tensor is
    computed on the device, so that a graph replay recomputes it. Nothing here waits for the device.
    """

    def __init__(self, batch: ForwardBatch, staging: Staging) -> None:
        self.batch, self.extents, self._staging = batch, extents(batch), staging
        self.is_decode = len(batch.positions) == len(batch.slots)
        self._device, self._step_number = batch.positions.device, batch.step_number()
        self._calls: dict[tuple[int, int, bool], list[AttentionCall]] = {}
        self._entries: dict[int, Tensor] = {}

    def describes(self, batch: ForwardBatch) -> bool:
        """Return whether this metadata was made for `batch`, and `batch` has not been refilled since."""
        return batch is self.batch and batch.step_number() == self._step_number

    @cached_property
    def rows(self) -> Tensor:
        """Return each token's index in the batch, which is `arange(number of tokens)`."""
        return torch.arange(len(self.batch.positions), dtype=torch.int32, device=self._device)

    @cached_property
    def sequences(self) -> Tensor:
        """Return, for each token in the batch, the index of the sequence that the token belongs to."""
        if self.is_decode:
            return self.rows
        counts = np.diff(self.extents.row_starts)
        return self._staging.upload(np.arange(len(counts), dtype=np.int32).repeat(counts))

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
        """Return each token's offset from the first token that its sequence has in this step."""
        return self.rows - self.batch.row_starts.index_select(0, self.sequences)

    @cached_property
    def page_table_by_token(self) -> Tensor:
        """Return the page table with a row for each token in the batch, which lists its sequence's pages."""
        if self.is_decode:
            return self.batch.page_table
        return self._pages_up_to(int(self.extents.lengths.max())).index_select(0, self.sequences)

    def entries(self, per_page: int) -> Tensor:
        """Return the slot mapping: each token's index in a cache flattened to [pages * per_page, ...].

        `per_page` is the number of cache entries in a page. That is `PAGE_TOKENS`, or fewer for a cache of
        pooled indexer keys, in which several tokens share one entry.
        """
        if per_page not in self._entries:
            table, positions = self.batch.page_table, self.batch.positions
            table_indices = self.sequences * table.shape[1] + positions // PAGE_TOKENS
            within = positions % PAGE_TOKENS // (PAGE_TOKENS // per_page)
            self._entries[per_page] = table.flatten().index_select(0, table_indices) * per_page + within
        return self._entries[per_page]

    def calls(self, pool_pages: int, max_rows: int, rectangular: bool = False) -> list[AttentionCall]:
        """Split the step's attention into as many calls of the NPU's fused operator as its limits require.

        Each sequence's query tokens are cut into pieces of at most `max_rows` tokens. If `rectangular`, all
        pieces in a call have the same length. `pool_pages` is the size of the KV cache in pages, which is
        also the most pages that one call may read.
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
        """Return whether the decode batch, at its current lengths, fits in one attention call per layer.

        A captured graph can be replayed only if the batch fits. The limits are those that `calls` has been
        given so far, so the result is True if it has not been called.
        """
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
        """Return the page table for one attention call: for each item of `runs`, its sequence's pages."""
        table, first, last = self.batch.page_table, runs[0].sequence, runs[-1].sequence
        if len(runs) == last + 1 - first:
            return table[first : last + 1]
        sequences = self._staging.upload(np.array([run.sequence for run in runs], np.int32))
        return self._pages_up_to(max(run.length for run in runs)).index_select(0, sequences)

    def _pages_up_to(self, length: int) -> Tensor:
        """Return the page table's columns for `length` tokens. Whole rows are as long as --max-model-len."""
        return self.batch.page_table[:, : -(-length // PAGE_TOKENS)].contiguous()


def _within_pool(runs: Iterator[_Run], pool_pages: int) -> Iterator[list[_Run]]:
    """Split `runs` (sequences, or pieces of them) into groups that each fit in one NPU attention call.

    A group has at most `MAX_RUNS` items, and reads at most `pool_pages` pages, the size of the KV cache. The
    operator rejects a larger total, and counts a shared page once for each item that reads the page.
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
