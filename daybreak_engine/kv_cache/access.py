"""Defines `Pools`, the base of every KV cache layout, which reads and writes batches in the stored format.

A layout implements only copies of whole blocks and slots. Partial blocks, and the ordering of KV transfers
against steps, are handled here. This module imports no torch.
"""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daybreak_engine.scheduler.runner_kv import Operation, Place, RunnerKV
from kvstore.frame import FrameKind, Payload
from kvstore.keys import BLOCK_TOKENS

if TYPE_CHECKING:
    from torch import Tensor

    from daybreak_engine.staging import Event

Bytes = NDArray[np.uint8]

# How many tickets keep their own event. A wait for an older ticket uses the oldest event that is left.
_KEPT_EVENTS = 256


class StoredTensor(NamedTuple):
    """Gives the shape that one KV cache tensor has in a stored block: [rows, entries, entry_bytes]."""

    rows: int
    entry_bytes: int
    tokens_per_entry: int = 1


class Region(NamedTuple):
    """Describes one allocation that holds a part of every block or slot: [states, items, size] bytes."""

    address: int
    states: int
    items: int
    size: int


class Pools(RunnerKV):
    """Holds the memory of a KV cache on one device: its pages, and its slots for recurrent state.

    Any thread may read and write, even during a step, and the calls return when the copy has ended. A reader
    checks afterwards that the memory was not reused meanwhile. A writer must own it.
    """

    # Each state's tensor by name, as the forward batch's `state` gives them to layers.
    tensors: dict[str, "Tensor"]
    # Whether reads and writes are plain copies in host memory, which never wait for a device or a disk.
    is_host_memory = False

    def __init__(self, stored: Sequence[StoredTensor], page_tokens: int, slot_bytes: int) -> None:
        super().__init__()
        self.page_blocks = page_tokens // BLOCK_TOKENS
        self.token_bytes = sum(each.rows * each.entry_bytes // each.tokens_per_entry for each in stored)
        self.slot_bytes = slot_bytes
        self._stored = stored
        self._progress = threading.Condition()
        self._enqueued = self._finished = 0  # Tickets.
        self._events: deque[tuple[int, Event]] = deque(maxlen=_KEPT_EVENTS)

    def read(self, places: Sequence[Place]) -> list[memoryview]:
        """Return copies of the blocks and slots at `places`, in the stored format."""
        payloads = []
        for kind, run in groupby(places, lambda place: place.kind):
            alike = list(run)
            for place, row in zip(alike, self._gather(kind, [p.number for p in alike]), strict=True):
                if place.tokens < BLOCK_TOKENS:
                    full, row = row, np.zeros(place.tokens * self.token_bytes, np.uint8)
                    for part, held in self._partial_views(row, full):
                        part[...] = held
                payloads.append(row.data)
        return payloads

    def write(self, places: Sequence[Place], payloads: Sequence[Payload]) -> None:
        """Write what `read` returned to `places`. The rest of a partial block is filled with zeros."""
        for kind, run in groupby(zip(places, payloads, strict=True), lambda pair: pair[0].kind):
            numbers, rows = [], []
            for place, payload in run:
                row = np.frombuffer(payload, np.uint8)
                if place.tokens < BLOCK_TOKENS:
                    partial, row = row, np.zeros(BLOCK_TOKENS * self.token_bytes, np.uint8)
                    for part, held in self._partial_views(partial, row):
                        held[...] = part
                numbers.append(place.number)
                rows.append(row)
            self._scatter(kind, numbers, rows)

    def enqueue(self, operation: Operation, *arguments: int) -> None:
        match operation:
            case "copy_page":
                self._copy_page(*arguments)
            # A pipeline stage may have no recurrent layer, and then has no slots.
            case "copy_slot" if self.slot_bytes:
                self._copy_slot(*arguments)
            case "clear_slot" if self.slot_bytes:
                self._clear_slot(*arguments)
        event = self._record_event()
        with self._progress:
            self._enqueued += 1
            if event is None:
                self._finished = self._enqueued
            else:
                self._events.append((self._enqueued, event))
            self._progress.notify_all()

    def has_finished(self, ticket: int) -> bool:
        """Return whether the work that `ticket` stands for is known to have ended."""
        return ticket <= self._finished

    def wait_for(self, ticket: int) -> None:
        """Block until the device has finished the work that `ticket` stands for.

        A rank may learn of a ticket before its main thread has come to that work.
        """
        with self._progress:
            self._progress.wait_for(lambda: ticket <= self._enqueued)
            if self.has_finished(ticket):
                return
            reached, event = next(pair for pair in self._events if pair[0] >= ticket)
        event.synchronize()
        with self._progress:
            self._finished = max(self._finished, reached)

    def regions(self) -> Mapping[FrameKind, Sequence[Region]]:
        """Return the memory that holds the blocks and the slots, for a peer's direct reads.

        A kind is left out if its memory cannot be registered with a network card.
        """
        return {}

    def enter_device(self) -> None:
        """Make this KV cache's device the calling thread's current one."""

    # The next four methods serve the tools that check a backend or a model, which copy one item at a time.

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        """Return the KV of the first `tokens` tokens of a page's `block`-th block, for all layers."""
        self.wait_for(self._enqueued)
        return bytes(self.read([Place(FrameKind.BLOCK, page * self.page_blocks + block, tokens)])[0])

    def write_block(self, page: int, block: int, data: Payload) -> None:
        self.wait_for(self._enqueued)
        tokens = len(data) // self.token_bytes
        self.write([Place(FrameKind.BLOCK, page * self.page_blocks + block, tokens)], [data])

    def read_slot(self, slot: int) -> bytes:
        self.wait_for(self._enqueued)
        return bytes(self.read([Place(FrameKind.STATE_CHECKPOINT, slot)])[0])

    def write_slot(self, slot: int, data: Payload) -> None:
        self.wait_for(self._enqueued)
        self.write([Place(FrameKind.STATE_CHECKPOINT, slot)], [data])

    @abstractmethod
    def _gather(self, kind: FrameKind, numbers: list[int]) -> Bytes:
        """Return a copy of these full blocks or slots in the stored format, as [len(numbers), bytes]."""

    @abstractmethod
    def _scatter(self, kind: FrameKind, numbers: list[int], rows: list[Bytes]) -> None:
        """Write full blocks or slots, each given as one row of bytes in the stored format."""

    @abstractmethod
    def _copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _copy_slot(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _clear_slot(self, slot: int) -> None: ...

    def _record_event(self) -> "Event | None":
        """Return an event after the work that the compute stream has so far, or None if that has ended."""
        return None

    def _partial_views(self, partial: Bytes, full: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """Yield two views for each KV cache tensor: its data in a `partial` block, and in a `full` one."""
        tokens, offset = len(partial) // self.token_bytes, 0
        for rows, entry_bytes, tokens_per_entry in self._stored:
            end, entries = offset + rows * entry_bytes // tokens_per_entry, tokens // tokens_per_entry
            if size := entries * entry_bytes:
                held = full[offset * BLOCK_TOKENS : end * BLOCK_TOKENS].reshape(rows, -1)[:, :size]
                yield partial[offset * tokens : offset * tokens + rows * size].reshape(rows, size), held
            offset = end


class HostPools(Pools):
    """Holds a KV cache whose memory is the stored format itself, so that each block or slot is one copy.

    `blocks` and `slots` are arrays of bytes with a row for each.
    """

    is_host_memory = True

    def __init__(self, stored: Sequence[StoredTensor], page_tokens: int, blocks: Bytes, slots: Bytes) -> None:
        super().__init__(stored, page_tokens, slots.shape[1])
        self._rows = {FrameKind.BLOCK: blocks, FrameKind.STATE_CHECKPOINT: slots}

    def regions(self) -> Mapping[FrameKind, Sequence[Region]]:
        return {
            kind: [Region(rows.ctypes.data, 1, len(rows), rows.shape[1])]
            for kind, rows in self._rows.items()
            if rows.size
        }

    def _gather(self, kind: FrameKind, numbers: list[int]) -> Bytes:
        return self._rows[kind].take(numbers, axis=0)

    def _scatter(self, kind: FrameKind, numbers: list[int], rows: list[Bytes]) -> None:
        memory = self._rows[kind]
        for number, row in zip(numbers, rows, strict=True):
            memory[number] = row

    def _copy_page(self, source: int, target: int) -> None:
        blocks, count = self._rows[FrameKind.BLOCK], self.page_blocks
        blocks[target * count : (target + 1) * count] = blocks[source * count : (source + 1) * count]

    def _copy_slot(self, source: int, target: int) -> None:
        slots = self._rows[FrameKind.STATE_CHECKPOINT]
        slots[target] = slots[source]

    def _clear_slot(self, slot: int) -> None:
        self._rows[FrameKind.STATE_CHECKPOINT][slot] = 0
