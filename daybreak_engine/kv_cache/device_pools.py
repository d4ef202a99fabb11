"""Implements the KV cache on a GPU or an NPU, in the layout that their kernels expect.

A state is one cached tensor of one layer, such as its keys, its values or its recurrent state. Each state is
contiguous: [pages, tokens, heads, width] or [slots, ...]. States of one shape are stacked in one tensor, so a
batch of blocks takes one gather or scatter for each stack, however many layers and blocks there are.

The device converts a batch to or from the stored format, which `kv_cache.pools` describes, and the batch
crosses to the host in one copy through pinned memory. All of that runs on the copy stream.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.kv_cache.access import Bytes, Pools, Region
from daybreak_engine.kv_cache.pools import dtype_of, slot_bytes, stored_tensors
from daybreak_engine.staging import Event, Staging
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS

State = TypeVar("State", PagedState, SlotState)


@dataclass(frozen=True)
class _Stack:
    """Holds cache tensors of equal shape and dtype, such as every layer's keys, stacked in one tensor."""

    positions: list[int]  # Where each state comes in the stored format.
    memory: Tensor  # [states, blocks, entries, heads, width] or [states, slots, ...]
    stored_axes: tuple[int, ...]  # The permutation that puts `rows` in the order of the stored format.

    @property
    def rows(self) -> Tensor:
        """A view with one row for each block or slot of each state."""
        return self.memory.flatten(0, 1)

    @property
    def row_bytes(self) -> int:
        return self.memory.shape[2:].numel() * self.memory.dtype.itemsize

    def row_numbers(self, numbers: list[int]) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        """Return the indices in `rows` of these blocks or slots, state by state."""
        states, count = self.memory.shape[:2]
        return np.add.outer(np.arange(states, dtype=np.int64) * count, numbers).ravel()


def _stacks(states: Sequence[State], allocate: Callable[[State, list[int]], _Stack]) -> list[_Stack]:
    """Group `states` by shape and dtype, and call `allocate(state, positions)` for each group."""
    alike: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, state in enumerate(states):
        alike[replace(state, name="")].append(position)
    return [allocate(states[positions[0]], positions) for positions in alike.values()]


class DevicePools(Pools):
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
        super().__init__(stored_tensors(layout, dtype), page_tokens, slot_bytes(layout))
        self._accelerator, self._staging = accelerator, accelerator or Staging(device)

        def paged(state: PagedState, positions: list[int]) -> _Stack:
            block = BLOCK_TOKENS // state.pool, state.heads, state.width
            shape = len(positions), pages * self.page_blocks, *block
            memory = torch.zeros(shape, dtype=dtype_of(state, dtype), device=device)
            return _Stack(positions, memory, (0, 2, 3, 1) if state.is_key else (0, 2, 1, 3))

        def slotted(state: SlotState, positions: list[int]) -> _Stack:
            memory = torch.zeros(len(positions), slots, *state.shape, device=device)
            return _Stack(positions, memory, tuple(range(memory.dim() - 1)))

        self._paged, self._slots = _stacks(layout.paged, paged), _stacks(layout.slots, slotted)
        self._stacks = {FrameKind.BLOCK: self._paged, FrameKind.STATE_CHECKPOINT: self._slots}
        self.tensors = {}
        for stack in self._paged:
            by_page = stack.memory.unflatten(1, (pages, self.page_blocks)).flatten(2, 3).transpose(2, 3)
            self.tensors.update(zip((layout.paged[n].name for n in stack.positions), by_page, strict=True))
        for stack in self._slots:
            names = (layout.slots[n].name for n in stack.positions)
            self.tensors.update(zip(names, stack.memory, strict=True))
        # Finish zeroing now, or it could overwrite a block that the copy stream writes later.
        if accelerator:
            accelerator.synchronize()

    def regions(self) -> Mapping[FrameKind, Sequence[Region]]:
        return {
            kind: [Region(s.memory.data_ptr(), len(s.memory), s.memory.shape[1], s.row_bytes) for s in stacks]
            for kind, stacks in self._stacks.items()
            if stacks
        }

    def enter_device(self) -> None:
        if self._accelerator:
            self._accelerator.make_current()

    def _gather(self, kind: FrameKind, numbers: list[int]) -> Bytes:
        size = BLOCK_TOKENS * self.token_bytes if kind is FrameKind.BLOCK else self.slot_bytes
        with self._staging.copying():
            host = self._staging.pinned((len(numbers), size), torch.uint8)
            self._download(self._stacks[kind], numbers, host)
        return host.numpy()

    def _scatter(self, kind: FrameKind, numbers: list[int], rows: list[Bytes]) -> None:
        self.enter_device()
        host = self._staging.pinned((len(rows), len(rows[0])), torch.uint8)
        np.stack(rows, out=host.numpy())
        with self._staging.copying():
            self._upload(self._stacks[kind], numbers, host)

    def _download(self, stacks: Sequence[_Stack], numbers: list[int], host: Tensor) -> None:
        """Enqueue the device's work that puts these blocks or slots in `host`, in the stored format."""
        parts: dict[int, Tensor] = {}
        for stack in stacks:
            taken = stack.rows.index_select(0, self._staging.upload(stack.row_numbers(numbers)))
            stored = taken.permute(stack.stored_axes).contiguous().view(-1).view(torch.uint8)
            parts.update(zip(stack.positions, stored.view(-1, len(numbers), stack.row_bytes), strict=True))
        host.copy_(torch.cat([parts[position] for position in range(len(parts))], dim=1), non_blocking=True)

    def _upload(self, stacks: Sequence[_Stack], numbers: list[int], host: Tensor) -> None:
        """Enqueue the device's work that does the reverse of `_download`."""
        sizes = sorted((position, stack.row_bytes) for stack in stacks for position in stack.positions)
        parts = host.to(self._staging.device, non_blocking=True).split([size for _, size in sizes], dim=1)
        for stack in stacks:
            target, axes = stack.rows, stack.stored_axes
            stored = torch.cat([parts[position] for position in stack.positions]).view(target.dtype)
            values = stored.view(-1, *target.permute(axes).shape[1:]).permute(*np.argsort(axes).tolist())
            target[self._staging.upload(stack.row_numbers(numbers))] = values

    def _copy_page(self, source: int, target: int) -> None:
        for stack in self._paged:
            pages = stack.memory.unflatten(1, (-1, self.page_blocks))
            pages[:, target].copy_(pages[:, source].clone())

    def _copy_slot(self, source: int, target: int) -> None:
        for stack in self._slots:
            stack.memory[:, target].copy_(stack.memory[:, source].clone())

    def _clear_slot(self, slot: int) -> None:
        for stack in self._slots:
            stack.memory[:, slot].zero_()

    def _record_event(self) -> Event | None:
        return self._accelerator.record() if self._accelerator else None
