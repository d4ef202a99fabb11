"""Implements the KV cache on a GPU or an NPU, in the layout that their kernels expect.

A state is one cached tensor of one layer, such as its keys, its values or its recurrent state. Each state is
contiguous: [pages, tokens, heads, width] or [slots, ...]. States of one shape are stacked in one tensor, so a
KV block moves in a few copies however many layers there are. The copies run on a second stream.

Reads and writes convert to and from the backend-independent stored format, which `kv_cache.pools` describes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.kv_cache.pools import dtype_of, slot_bytes, state_bytes, token_bytes
from kvstore.keys import BLOCK_TOKENS

State = TypeVar("State", PagedState, SlotState)


@dataclass(frozen=True)
class _Stack(Generic[State]):
    """Holds cache tensors of equal shape and dtype, such as every layer's keys, stacked in one tensor."""

    states: list[State]
    # Each state's byte offset in the stored format. For paged states it is per token of the block.
    offsets: list[int]
    memory: Tensor  # [states, pages or slots, ...]

    @property
    def names(self) -> list[str]:
        return [state.name for state in self.states]


def _stacks(
    states: Sequence[State], size: Callable[[State], int], allocate: Callable[[State, int], Tensor]
) -> list[_Stack[State]]:
    """Group the layers' cache tensors (`states`) by shape and dtype, and allocate one stack per group.

    `size(state)` returns a state's bytes in a serialized block (per token) or slot. `allocate(state, count)`
    returns a tensor for `count` such states.
    """
    offsets = list(accumulate(map(size, states), initial=0))
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, state in enumerate(states):
        alike[replace(state, name="")].append(number)
    return [
        _Stack(
            [states[n] for n in group], [offsets[n] for n in group], allocate(states[group[0]], len(group))
        )
        for group in alike.values()
    ]


class DevicePools:
    """Holds the KV cache of a GPU or an NPU: its pages, and its slots for recurrent state."""

    extra_page_bytes = 0  # The bytes that the backend keeps for each page besides the declared states.

    def __init__(
        self,
        layout: StateLayout,
        dtype: torch.dtype,
        pages: int,
        slots: int,
        page_tokens: int,
        device: torch.device,
        accelerator: Accelerator | None,
    ) -> None:
        self._token_bytes, self._slot_bytes = token_bytes(layout, dtype), slot_bytes(layout)
        self._copying: Callable[[], AbstractContextManager[None]] = (
            accelerator.copying if accelerator else nullcontext
        )
        self._paged = _stacks(
            layout.paged,
            lambda state: state_bytes(state, dtype),
            lambda state, count: torch.zeros(
                (count, pages, page_tokens // state.pool, state.heads, state.width),
                dtype=dtype_of(state, dtype),
                device=device,
            ),
        )
        self._slots = _stacks(
            layout.slots,
            lambda state: math.prod(state.shape) * torch.float32.itemsize,
            lambda state, count: torch.zeros(count, slots, *state.shape, device=device),
        )
        self.tensors: dict[str, Tensor] = {}
        for paged in self._paged:
            self.tensors.update(zip(paged.names, paged.memory.transpose(2, 3), strict=True))
        for slotted in self._slots:
            self.tensors.update(zip(slotted.names, slotted.memory, strict=True))
        # Finish zeroing now, or it could overwrite a block that the copy stream writes later.
        if accelerator:
            accelerator.synchronize()

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        return self._read(self._block(page, block, tokens), tokens * self._token_bytes)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        self._write(self._block(page, block, len(data) // self._token_bytes), data)

    def read_slot(self, slot: int) -> bytes:
        return self._read(self._slot(slot), self._slot_bytes)

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        self._write(self._slot(slot), data)

    def copy_slot(self, source: int, target: int) -> None:
        with self._copying():
            for stack in self._slots:
                stack.memory[:, target].copy_(stack.memory[:, source].clone())

    def clear_slot(self, slot: int) -> None:
        with self._copying():
            for stack in self._slots:
                stack.memory[:, slot].zero_()

    def _block(self, page: int, block: int, tokens: int) -> list[tuple[list[int], Tensor]]:
        """Locate the first `tokens` tokens of a page's `block`-th KV block, in order to read or write them.

        Return a pair for each stack of layers: the byte offset of each layer's data in the serialized block,
        and a view of that data on the device, with its axes in serialized order.
        """
        parts = []
        for stack in self._paged:
            state = stack.states[0]
            first = block * BLOCK_TOKENS // state.pool
            if entries := tokens // state.pool:
                view = stack.memory[:, page, first : first + entries]
                order = (0, 2, 3, 1) if state.is_key else (0, 2, 1, 3)
                parts.append(([offset * tokens for offset in stack.offsets], view.permute(order)))
        return parts

    def _slot(self, slot: int) -> list[tuple[list[int], Tensor]]:
        return [(stack.offsets, stack.memory[:, slot]) for stack in self._slots]

    def _read(self, parts: list[tuple[list[int], Tensor]], size: int) -> bytes:
        with self._copying():
            copies = [view.clone(memory_format=torch.contiguous_format).cpu() for _, view in parts]
        stored = np.zeros(size, np.uint8)
        for (offsets, _), copy in zip(parts, copies, strict=True):
            for offset, row in zip(offsets, copy.flatten(1).view(torch.uint8).numpy(), strict=True):
                stored[offset : offset + len(row)] = row
        return stored.tobytes()

    def _write(self, parts: list[tuple[list[int], Tensor]], data: bytes | memoryview) -> None:
        stored = np.frombuffer(data, np.uint8)
        with self._copying():
            for offsets, view in parts:
                size = view[0].numel() * view.dtype.itemsize
                rows = torch.from_numpy(np.stack([stored[offset : offset + size] for offset in offsets]))
                view.copy_(rows.view(view.dtype).view(view.shape).to(view.device))
