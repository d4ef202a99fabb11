"""Implements an API server's side of the queues, which its coordinator runs for the whole gateway.

A request costs one round trip to reserve its places, and another for each choice to get a running slot.
"""

import asyncio
import itertools
from collections.abc import Iterator, Sequence

from gateway.admission.queue import SCHEDULE_SECONDS, Capacity, QueueEntry
from gateway.api_servers.link import Link
from gateway.api_servers.messages import Choice, Join, Leave, Preempt, Reserve, Start, WorkerCapacity


class Tickets:
    """Numbers an API server's choices in all of the coordinator's queues, and passes its decisions to them.

    A choice gets a new ticket whenever it comes back to a queue, so a late decision finds no choice.
    """

    def __init__(self) -> None:
        self.numbers: Iterator[int] = itertools.count()
        self.entries: dict[int, QueueEntry] = {}

    def apply(self, decision: Start | Preempt) -> None:
        if entry := self.entries.get(decision.ticket):
            if isinstance(decision, Start):
                entry.is_aged = decision.is_aged
                entry.start()
            else:
                entry.preempt()


class RemoteQueue:
    """Stands in for one revision's `FairQueue`, which is in the coordinator, and has the same methods.

    It also tells the coordinator what this process's router knows of the workers' capacity.
    """

    def __init__(self, link: Link, tickets: Tickets, name: str, capacity: Capacity) -> None:
        self._link, self._tickets, self._name, self._capacity = link, tickets, name, capacity
        self._ticket_of: dict[QueueEntry, int] = {}
        self._joined: set[QueueEntry] = set()
        self._reported: WorkerCapacity | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def num_waiting(self) -> int:
        """The number of this process's choices that are waiting for a slot."""
        return sum(not entry.has_slot.is_set() for entry in self._joined)

    async def try_reserve(self, entries: Sequence[QueueEntry]) -> float | None:
        request = Reserve(self._name, [self._describe(entry) for entry in entries])
        self._report_capacity()
        try:
            retry_after: float | None = await self._link.call(request)
        except BaseException:
            self.leave(*entries)
            raise
        if retry_after is not None:
            self.leave(*entries)
        return retry_after

    def join(self, entry: QueueEntry) -> None:
        request = Join(self._name, self._describe(entry))
        self._joined.add(entry)
        self._report_capacity()
        self._link.send(request)

    def leave(self, *entries: QueueEntry) -> None:
        tickets = []
        for entry in entries:
            if (ticket := self._ticket_of.pop(entry, None)) is not None:
                tickets.append(ticket)
                del self._tickets.entries[ticket]
                if entry in self._joined:
                    self._joined.remove(entry)
                    entry.has_slot.clear()
        if tickets:
            self._report_capacity()
            self._link.send(Leave(tickets))
        if not self._ticket_of:
            # While this process is idle, the coordinator may drop the queue or take another's report.
            self._reported = None

    def _describe(self, entry: QueueEntry) -> Choice:
        """Return the entry's description for the coordinator, giving it a ticket if it has none."""
        if (ticket := self._ticket_of.get(entry)) is None:
            ticket = self._ticket_of[entry] = next(self._tickets.numbers)
            self._tickets.entries[ticket] = entry
        tenant = entry.tenant
        return Choice(ticket, tenant.name, tenant.terms.share, entry.priority, entry.arrival, entry.is_aged)

    def _report_capacity(self) -> None:
        """Send the workers' capacity if it has changed, and keep checking it while any choice is queued."""
        # Without a choice, this process would not hear that the KV caches have room again.
        kv_is_full = bool(self._joined) and self._capacity.kv_is_full
        if (capacity := WorkerCapacity(self._name, self._capacity.num_slots, kv_is_full)) != self._reported:
            self._reported = capacity
            self._link.send(capacity)
        if self._joined and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SCHEDULE_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        # Report even an unchanged capacity, in case a process that is now idle has sent an outdated one.
        self._timer = self._reported = None
        if self._joined:
            self._report_capacity()
