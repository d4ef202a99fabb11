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

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.state import PagedState, StateLayout
from daybreak_engine.kv_cache.access import Bytes, HostPools, StoredTensor
from kvstore.keys import BLOCK_TOKENS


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


def stored_tensors(layout: StateLayout, kv_dtype: torch.dtype) -> list[StoredTensor]:
    """Return the shape that each KV cache tensor has in a stored block."""
    shapes = []
    for state in layout.paged:
        rows, values = (state.heads * state.width, 1) if state.is_key else (state.heads, state.width)
        shapes.append(StoredTensor(rows, values * dtype_of(state, kv_dtype).itemsize, state.pool))
    return shapes


def _zeros(rows: int, row_bytes: int) -> Bytes:
    # Unlike torch, numpy leaves the memory uncommitted until it is used, and asks for huge pages.
    memory = np.zeros(rows * row_bytes + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: rows * row_bytes].reshape(rows, row_bytes)


class StatePools(HostPools):
    """Holds the CPU's KV cache, whose memory layout is the stored format. A page is exactly one block."""

    def __init__(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> None:
        blocks = _zeros(pages, BLOCK_TOKENS * token_bytes(layout, dtype))
        states = _zeros(slots, slot_bytes(layout))
        super().__init__(stored_tensors(layout, dtype), BLOCK_TOKENS, blocks, states)
        self.tensors = paged_views(layout, dtype, torch.from_numpy(blocks))
        sizes = [math.prod(state.shape) * torch.float32.itemsize for state in layout.slots]
        parts = torch.from_numpy(states).split_with_sizes(sizes, dim=1)
        for state, part in zip(layout.slots, parts, strict=True):
            self.tensors[state.name] = torch.unflatten(part.view(torch.float32), 1, state.shape)


def paged_views(layout: StateLayout, dtype: torch.dtype, blocks: Tensor) -> dict[str, Tensor]:
    """View each KV cache tensor in `blocks`, which has a row of bytes for each block in the stored format."""
    sizes = [BLOCK_TOKENS * state_bytes(state, dtype) for state in layout.paged]
    return {
        state.name: _by_entry(state, part.view(dtype_of(state, dtype)))
        for state, part in zip(layout.paged, blocks.split_with_sizes(sizes, dim=1), strict=True)
    }


def _by_entry(state: PagedState, blocks: Tensor) -> Tensor:
    """View one KV cache tensor's data, `blocks`, as [blocks, heads, entries, width].

    `blocks` has one flat row for each serialized block. An entry is one token, or one group of `state.pool`
    tokens.
    """
    entries = BLOCK_TOKENS // state.pool
    if state.is_key:
        return torch.unflatten(blocks, 1, (state.heads, state.width, entries)).mT
    return torch.unflatten(blocks, 1, (state.heads, entries, state.width))
