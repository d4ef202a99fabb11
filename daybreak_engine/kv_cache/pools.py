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

from daybreak_core.architectures.state import PagedState, StateLayout
from kvstore.keys import BLOCK_TOKENS


class Pools(Protocol):
    """The methods are those of `daybreak_engine.scheduler.step.Runner`. Each has finished its work when it
    returns.
    """

    tensors: dict[str, Tensor]  # As `Batch.state`.

    def read_block(self, page: int, block: int, tokens: int) -> bytes: ...
    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None: ...
    def read_slot(self, slot: int) -> bytes: ...
    def write_slot(self, slot: int, data: bytes | memoryview) -> None: ...
    def copy_slot(self, source: int, target: int) -> None: ...
    def clear_slot(self, slot: int) -> None: ...


def token_values(state: PagedState) -> int:
    return state.heads * state.width // state.pool


def dtype_of(state: PagedState, kv_dtype: torch.dtype) -> torch.dtype:
    return getattr(torch, state.dtype) if state.dtype else kv_dtype


def state_bytes(state: PagedState, kv_dtype: torch.dtype) -> int:
    """For one token."""
    return token_values(state) * dtype_of(state, kv_dtype).itemsize


def token_bytes(layout: StateLayout, kv_dtype: torch.dtype) -> int:
    return sum(state_bytes(state, kv_dtype) for state in layout.paged)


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
        sizes = [BLOCK_TOKENS * state_bytes(state, dtype) for state in layout.paged]
        self.tensors = {
            state.name: _by_entry(state, part.view(dtype_of(state, dtype)))
            for state, part in zip(layout.paged, self._pages.split_with_sizes(sizes, dim=1), strict=True)
        }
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
        return self._read_states(page, tokens)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        if len(data) == BLOCK_TOKENS * self._token_bytes:
            _from_bytes(self._pages[page], data)
        else:
            self._write_states(page, data)

    def read_slot(self, slot: int) -> bytes:
        return _to_bytes(self._slots[slot])

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        _from_bytes(self._slots[slot], data)

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target] = self._slots[source]

    def clear_slot(self, slot: int) -> None:
        self._slots[slot] = 0

    def _read_states(self, page: int, tokens: int) -> bytes:
        stored = self._pages.new_zeros(tokens * self._token_bytes)
        for part, held in self._places(page, stored):
            part.copy_(held)
        return _to_bytes(stored)

    def _write_states(self, page: int, data: bytes | memoryview) -> None:
        stored = self._pages.new_empty(len(data))
        _from_bytes(stored, data)
        for part, held in self._places(page, stored):
            held.copy_(part)

    def _places(self, page: int, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each state in a stored block and in the page. As bytes, since a partial block aligns nothing."""
        tokens, states = len(stored) // self._token_bytes, self._layout.paged
        parts = stored.split([tokens * state_bytes(state, self._dtype) for state in states])
        for state, part in zip(states, parts, strict=True):
            if entries := tokens // state.pool:
                values = self.tensors[state.name][page, :, :entries]
                held = (values.mT if state.is_key else values).view(torch.uint8)
                yield part[: held.numel()].view(held.shape), held


def _by_entry(state: PagedState, blocks: Tensor) -> Tensor:
    """From one state's part of some stored blocks to [blocks, heads, entries, width]."""
    entries = BLOCK_TOKENS // state.pool
    if state.is_key:
        return torch.unflatten(blocks, 1, (state.heads, state.width, entries)).mT
    return torch.unflatten(blocks, 1, (state.heads, entries, state.width))


def _to_bytes(memory: Tensor) -> bytes:
    return memory.cpu().numpy().tobytes()


def _from_bytes(memory: Tensor, data: bytes | memoryview) -> None:
    source = np.frombuffer(data, np.uint8)
    if memory.is_cpu:
        memory.numpy()[:] = source
    else:
        memory.copy_(torch.tensor(source))
