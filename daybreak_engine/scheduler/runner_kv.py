"""Defines how the scheduler changes the memory of a runner's KV cache, and how KV transfers are ordered.

The scheduler's copies run on the device, in order with the steps, and the host does not wait for them. KV
transfers run beside the steps, on other threads and another stream. Tickets connect the two: each copy gets
the next number, and a transfer waits for the ticket of the last copy or fence that concerns its memory.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS

Operation = Literal["copy_page", "copy_slot", "clear_slot", "fence"]


class Place(NamedTuple):
    """Locates one KV block, or one slot of recurrent state, in a KV cache."""

    kind: FrameKind
    number: int  # The slot, or the block, counted through all pages.
    tokens: int = BLOCK_TOKENS  # Fewer for the partial block at a request's end.


class RunnerKV(ABC):
    """Copies pages and recurrent state within a runner's KV cache, in order with the runner's steps.

    `kv_cache.access.Pools` implements it on one device, and `executor.replica_kv.ReplicaKV` on several ranks.
    Only the engine thread calls it, except that any thread may call `last_copy_into`.
    """

    def __init__(self) -> None:
        self._tickets = 0
        self._page_tickets: dict[int, int] = {}
        self._slot_tickets: dict[int, int] = {}

    def copy_page(self, source: int, target: int) -> None:
        self._page_tickets[target] = self._issue("copy_page", source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self._slot_tickets[target] = self._issue("copy_slot", source, target)

    def clear_slot(self, slot: int) -> None:
        self._slot_tickets[slot] = self._issue("clear_slot", slot)

    def fence(self) -> int:
        """Return a ticket that stands for all the steps and copies that have been started so far.

        A step in flight may still write to pages that were just freed. Their next owner's KV transfer
        therefore waits for such a ticket.
        """
        return self._issue("fence")

    def last_copy_into(self, kind: FrameKind, page_or_slot: int) -> int:
        """Return the ticket that a reader of this page or slot must wait for, or 0 if there is none."""
        return (self._page_tickets if kind is FrameKind.BLOCK else self._slot_tickets).get(page_or_slot, 0)

    @abstractmethod
    def enqueue(self, operation: Operation, *arguments: int) -> None:
        """Start an operation after all earlier steps. Its ticket is the number of calls so far."""

    def _issue(self, operation: Operation, *arguments: int) -> int:
        self.enqueue(operation, *arguments)
        self._tickets += 1
        return self._tickets
