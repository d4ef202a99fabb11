"""Defines the stored format, in which KV is serialized, and the CPU's KV cache, which has the same layout.

The stored format is what KV transfers and the KV store carry. It depends on neither the backend, the page
size nor the parallel sizes, so a prompt that was prefilled on an NPU can be decoded on a CPU.

A state is one cached tensor of one layer. A paged state, such as keys or values, grows with the tokens. A
recurrent state has a fixed size, and lives in a request's slot.

- A block holds the paged states in their declared order, in the KV dtype. Keys are [heads, width, tokens],
  and other states [heads, tokens, width]. An int8 state is followed by its float32 scales. A state that pools
  several tokens into one entry has an entry for each complete group of tokens. In a partial block, zeros pad
  that state so that its size stays proportional to the tokens.
- A state checkpoint holds the recurrent states of one slot in their declared order, in float32.

An int8 state has one scale for each head of each token: the largest magnitude divided by 127, stored as
[heads, tokens]. No scale depends on another token, so the bytes are the same however a prompt is split into
chunks.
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
    """Holds the memory of a KV cache: its pages, and its slots for recurrent state.

    The methods copy KV blocks and recurrent state in and out, as `scheduler.step.Runner` documents. They are
    synchronous, even on an accelerator.
    """

    # Each state's tensor by name, as the forward batch's `state` gives them to layers.
    tensors: dict[str, Tensor]

    def read_block(self, page: int, block: int, tokens: int) -> bytes: ...
    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None: ...
    def read_slot(self, slot: int) -> bytes: ...
    def write_slot(self, slot: int, data: bytes | memoryview) -> None: ...
    def copy_slot(self, source: int, target: int) -> None: ...
    def clear_slot(self, slot: int) -> None: ...


def token_values(state: PagedState) -> int:
    """Return the number of elements per token in one KV cache tensor, such as one layer's keys."""
    return state.heads * state.width // state.pool


def dtype_of(state: PagedState, kv_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of one KV cache tensor: `state.dtype` if that is set, and otherwise `kv_dtype`."""
    return getattr(torch, state.dtype) if state.dtype else kv_dtype


def state_bytes(state: PagedState, kv_dtype: torch.dtype) -> int:
    """Return the bytes per token of one KV cache tensor, such as one layer's keys."""
    return token_values(state) * dtype_of(state, kv_dtype).itemsize


def token_bytes(layout: StateLayout, kv_dtype: torch.dtype) -> int:
    """Return the bytes of KV cache that one token takes, over all layers."""
    return sum(state_bytes(state, kv_dtype) for state in layout.paged)


def slot_bytes(layout: StateLayout) -> int:
    """Return the bytes of one request's recurrent state, over all layers."""
    return sum(math.prod(state.shape) for state in layout.slots) * torch.float32.itemsize


def _zeros(rows: int, row_bytes: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(rows, row_bytes, dtype=torch.uint8, device=device)
    # Unlike torch, numpy leaves the memory uncommitted until it is used, and asks for huge pages.
    memory = np.zeros(rows * row_bytes + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][: rows * row_bytes]).view(rows, row_bytes)


class StatePools:
    """Holds a KV cache whose memory layout is the serialized format of KV transfers, as the CPU uses.

    A page is exactly one block, so reading or writing a full block, or a slot of recurrent state, is a single
    copy.
    """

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
        for part, held in self._state_views(page, stored):
            part.copy_(held)
        return _to_bytes(stored)

    def _write_states(self, page: int, data: bytes | memoryview) -> None:
        stored = self._pages.new_empty(len(data))
        _from_bytes(stored, data)
        for part, held in self._state_views(page, stored):
            held.copy_(part)

    def _state_views(self, page: int, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield two views for each KV cache tensor: its data in the serialized block `stored`, and in `page`.

        The two have the same shape, so the caller can copy either way. They are views of bytes, because the
        tensors in a partial block are not aligned.
        """
        tokens, states = len(stored) // self._token_bytes, self._layout.paged
        parts = stored.split([tokens * state_bytes(state, self._dtype) for state in states])
        for state, part in zip(states, parts, strict=True):
            if entries := tokens // state.pool:
                values = self.tensors[state.name][page, :, :entries]
                held = (values.mT if state.is_key else values).view(torch.uint8)
                yield part[: held.numel()].view(held.shape), held


def _by_entry(state: PagedState, blocks: Tensor) -> Tensor:
    """View one KV cache tensor's data, `blocks`, as [blocks, heads, entries, width].

    `blocks` has one flat row for each serialized block. An entry is one token, or one group of `state.pool`
    tokens.
    """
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
