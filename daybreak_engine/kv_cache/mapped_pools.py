"""Keeps the latent (MLA) KV of sparse-attention models in a memory-mapped file, for `--latent-pool-dir`.

Sparse attention reads the latents of only the tokens that its indexer selects, so the latents need not all be
in memory. Such cache tensors are marked `is_selected`. Tensors that a step reads in full stay in memory.

The file is [pages, layers, tokens, row]. A row is one token's latent in one layer, followed by its extra key,
so that a selected token costs one read. Reads and writes use the same stored format as without the
file.
"""

import mmap
import os
import weakref
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.state import PagedState, StateLayout
from daybreak_engine.kv_cache.access import Bytes, Pools
from daybreak_engine.kv_cache.latent_file import reserve_file
from daybreak_engine.kv_cache.pools import (
    StatePools,
    dtype_of,
    paged_views,
    slot_bytes,
    state_bytes,
    stored_tensors,
)
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS

ALIGNMENT = 16
READ_AHEAD_BYTES = 128 << 10  # The size of one read-ahead request. Linux may truncate a longer one.


def _rows(layout: StateLayout) -> list[list[PagedState]]:
    """Return the cache tensors that are kept in the memory-mapped file, as one list for each layer.

    A token's values from one list lie side by side in the file, and form one row.
    """
    selected = (state for state in layout.paged if state.is_selected)
    return [list(row) for _, row in groupby(selected, lambda state: state.name.partition(".")[0])]


def _padded_bytes(state: PagedState, kv_dtype: torch.dtype) -> int:
    size = state_bytes(state, kv_dtype)
    return size + -size % ALIGNMENT


def mapped_token_bytes(layout: StateLayout, kv_dtype: torch.dtype) -> int:
    """Return the bytes of KV per token, with padding, that --latent-pool-dir keeps in a file on disk."""
    return sum(_padded_bytes(state, kv_dtype) for state in layout.paged if state.is_selected)


class MappedPools(Pools):
    """Holds a CPU's KV cache, with sparse attention's latent KV memory-mapped from a file in `folder`."""

    def __init__(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int, folder: Path) -> None:
        super().__init__(stored_tensors(layout, dtype), BLOCK_TOKENS, slot_bytes(layout))
        resident = replace(layout, paged=tuple(state for state in layout.paged if not state.is_selected))
        self._resident = StatePools(resident, dtype, pages, slots)
        self._layout, self._dtype = layout, dtype

        rows = _rows(layout)
        sizes = [[_padded_bytes(state, dtype) for state in row] for row in rows]
        self._page_bytes = BLOCK_TOKENS * sum(map(sum, sizes))
        self._file = reserve_file(folder, pages * self._page_bytes)
        weakref.finalize(self, self._file.close)
        mapping = mmap.mmap(self._file.fileno(), 0)
        mapping.madvise(mmap.MADV_RANDOM)  # Otherwise each page fault would read dozens of other rows.
        memory = torch.frombuffer(mapping, dtype=torch.uint8).view(pages, -1)

        mapped = {}
        layers = memory.split([BLOCK_TOKENS * sum(row) for row in sizes], dim=1)
        for row, row_sizes, layer in zip(rows, sizes, layers, strict=True):
            parts = layer.view(pages, 1, BLOCK_TOKENS, -1).split(row_sizes, dim=3)
            for state, part in zip(row, parts, strict=True):
                mapped[state.name] = part.view(dtype_of(state, dtype))[..., : state.width]
        self.tensors = mapped | self._resident.tensors

    def _gather(self, kind: FrameKind, numbers: list[int]) -> Bytes:
        if kind is not FrameKind.BLOCK:
            return self._resident._gather(kind, numbers)
        blocks = np.empty((len(numbers), BLOCK_TOKENS * self.token_bytes), np.uint8)
        for name, stored in self._views(numbers, blocks).items():
            stored.copy_(self.tensors[name][numbers])
        return blocks

    def _scatter(self, kind: FrameKind, numbers: list[int], rows: list[Bytes]) -> None:
        if kind is not FrameKind.BLOCK:
            self._resident._scatter(kind, numbers, rows)
            return
        for name, stored in self._views(numbers, np.stack(rows)).items():
            self.tensors[name][numbers] = stored

    def _copy_page(self, source: int, target: int) -> None:
        self._scatter(FrameKind.BLOCK, [target], list(self._gather(FrameKind.BLOCK, [source])))

    def _copy_slot(self, source: int, target: int) -> None:
        self._resident._copy_slot(source, target)

    def _clear_slot(self, slot: int) -> None:
        self._resident._clear_slot(slot)

    def _views(self, pages: list[int], blocks: Bytes) -> dict[str, Tensor]:
        """Start reading `pages` from the file, and view each KV cache tensor in their stored `blocks`."""
        for page in pages:  # Even a write to a mapping first reads the old contents.
            self._read_ahead(page)
        return paged_views(self._layout, self._dtype, torch.from_numpy(blocks))

    def _read_ahead(self, page: int) -> None:
        end = (page + 1) * self._page_bytes
        for start in range(page * self._page_bytes, end, READ_AHEAD_BYTES):
            size = min(READ_AHEAD_BYTES, end - start)
            os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_WILLNEED)
