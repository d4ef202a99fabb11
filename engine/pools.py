"""The memory behind pages and slots, and its translation to and from stored bytes.

A stored block holds the paged states in their declared order, each as [heads, width, tokens] if it
is a key and [heads, tokens, width] if not. A pooled state has an entry for each finished pool, then
zeros up to its share of a partial block. A snapshot holds the slot states in their declared order.
"""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from families.state import PagedState, StateLayout
from kvstore.keys import BLOCK_TOKENS


class Pools(Protocol):
    """The methods are those of `engine.step.Runner`. Each has finished its work when it returns."""

    tensors: dict[str, Tensor]  # As `Batch.state`.

    def read_block(self, page: int, block: int, tokens: int) -> bytes: ...
    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None: ...
    def read_slot(self, slot: int) -> bytes: ...
    def write_slot(self, slot: int, data: bytes | memoryview) -> None: ...
    def copy_slot(self, source: int, target: int) -> None: ...
    def clear_slot(self, slot: int) -> None: ...


def token_values(state: PagedState) -> int:
    return state.heads * state.width // state.pool


def token_bytes(layout: StateLayout, dtype: torch.dtype) -> int:
    return sum(token_values(state) for state in layout.paged) * dtype.itemsize


def slot_bytes(layout: StateLayout) -> int:
    return sum(math.prod(state.shape) for state in layout.slots) * torch.float32.itemsize


def _zeros(rows: int, row_bytes: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(rows, row_bytes, dtype=torch.uint8, device=device)
    # Unlike torch, numpy leaves the memory uncommitted until it is used, and asks for huge pages.
    memory = np.zeros(rows * row_bytes + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][: rows * row_bytes]).view(rows, row_bytes)


class StatePools:
    """A page is laid out as one stored block, and a slot as a snapshot, so one copy moves either."""

    def __init__(
        self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int, device: torch.device
    ) -> None:
        self._layout, self._dtype = layout, dtype
        self._token_bytes = token_bytes(layout, dtype)
        self._pages = _zeros(pages, BLOCK_TOKENS * self._token_bytes, device)
        self._slots = _zeros(slots, slot_bytes(layout), device)
        self.tensors = dict(
            zip((state.name for state in layout.paged), self._views(self._pages), strict=True)
        )
        offset = 0
        for state in layout.slots:
            size = math.prod(state.shape)
            self.tensors[state.name] = self._slots.view(torch.float32)[:, offset : offset + size].unflatten(
                1, state.shape
            )
            offset += size

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        if tokens == BLOCK_TOKENS:
            return _to_bytes(self._pages[page])
        stored = self._pages.new_zeros(1, tokens * self._token_bytes)
        for part, pool in zip(self._views(stored), self.tensors.values(), strict=False):
            part[0] = pool[page, :, : part.shape[2]]
        return _to_bytes(stored)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        tokens = len(data) // self._token_bytes
        if tokens == BLOCK_TOKENS:
            _from_bytes(self._pages[page], data)
            return
        stored = self._pages.new_empty(1, tokens * self._token_bytes)
        _from_bytes(stored[0], data)
        for part, pool in zip(self._views(stored), self.tensors.values(), strict=False):
            pool[page, :, : part.shape[2]] = part[0]

    def read_slot(self, slot: int) -> bytes:
        return _to_bytes(self._slots[slot])

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        _from_bytes(self._slots[slot], data)

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target] = self._slots[source]

    def clear_slot(self, slot: int) -> None:
        self._slots[slot] = 0

    def _views(self, blocks: Tensor) -> Iterator[Tensor]:
        """Each paged state of some stored blocks, as [blocks, heads, entries, width]."""
        tokens = blocks.shape[1] // self._token_bytes
        sizes = [tokens * token_values(state) for state in self._layout.paged]
        for state, values in zip(
            self._layout.paged, blocks.view(self._dtype).split(sizes, dim=1), strict=True
        ):
            entries = tokens // state.pool
            values = values[:, : state.heads * entries * state.width]
            if state.is_key:
                yield values.unflatten(1, (state.heads, state.width, entries)).transpose(2, 3)
            else:
                yield values.unflatten(1, (state.heads, entries, state.width))


def _to_bytes(memory: Tensor) -> bytes:
    return memory.cpu().numpy().tobytes()


def _from_bytes(memory: Tensor, data: bytes | memoryview) -> None:
    source = np.frombuffer(data, np.uint8)
    if memory.is_cpu:
        memory.numpy()[:] = source
    else:
        memory.copy_(torch.tensor(source))
