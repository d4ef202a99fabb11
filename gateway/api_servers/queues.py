"""Runs the gateway's queues in the coordinator, on the choices of all API servers.

Each revision has one ordinary `FairQueue`. So queue limits, running slots, priorities and fair shares work as
in a gateway of one process, however the connections are spread.

A queue exists only while it has entries, so a revision that is dropped leaves nothing behind. An API server
that has no entry in a queue reports the capacity again, in the same frame as its next entry.
"""

from dataclasses import dataclass, field
from functools import lru_cache

from daybreak_core.key_file import TenantLimits
from gateway.admission.queue import FairQueue, QueueEntry
from gateway.admission.tenants import Tenant
from gateway.api_servers.link import Link
from gateway.api_servers.messages import Choice, Join, Leave, Preempt, Reserve, Start, WorkerCapacity

QueueMessage = WorkerCapacity | Reserve | Join | Leave


@dataclass
class _ReportedCapacity:
    """Tells a queue how much its decode workers can run, from the API servers' reports."""

    num_slots: int = 0  # The latest report. All API servers see the same workers within a heartbeat.
    full_for: set[Link] = field(default_factory=set)  # The API servers that find the KV caches full.

    @property
    def kv_is_full(self) -> bool:
        return bool(self.full_for)


class _RevisionQueue(FairQueue):
    """Adds the reported capacity to a revision's queue, and a count that shows when the queue is unused."""

    def __init__(self, name: str, max_queued: int) -> None:
        self.name, self.capacity = name, _ReportedCapacity()
        self.num_tickets = 0  # This includes the choices that were refused or preempted, until they leave.
        super().__init__(self.capacity, max_queued)


@dataclass(eq=False, kw_only=True)
class _RemoteEntry(QueueEntry):
    """Stands for an API server's choice, and sends it the queue's decisions."""

    link: Link
    ticket: int
    queue: _RevisionQueue

    def start(self) -> None:
        super().start()
        self.link.send(Start(self.ticket, self.is_aged))

    def preempt(self) -> None:
        self.link.send(Preempt(self.ticket))


class Queues:
    """Holds every revision's queue, and which of their entries belong to each API server."""

    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._queues: dict[str, _RevisionQueue] = {}
        self._entries: dict[Link, dict[int, _RemoteEntry]] = {}  # By API server, and then by ticket.

    def handle(self, link: Link, message: QueueMessage) -> float | None:
        """Apply the message of the API server at the other end of `link`, and return any reply."""
        match message:
            case Reserve(name, choices):
                entries = [self._entry(link, name, choice) for choice in choices]
                return entries[0].queue.try_reserve_now(entries)
            case Join(name, choice):
                entry = self._entry(link, name, choice)
                entry.queue.join(entry)
            case Leave(tickets):
                entries = [self._entries[link].pop(ticket) for ticket in tickets]
                self._leave(entries[0].queue, entries)
            case WorkerCapacity(name, num_slots, kv_is_full):
                capacity = self._named(name).capacity
                capacity.num_slots = num_slots
                (capacity.full_for.add if kv_is_full else capacity.full_for.discard)(link)
        return None

    def remove(self, link: Link) -> None:
        """Free the places and running slots of an API server that has ended."""
        entries = self._entries.pop(link, {}).values()
        for queue in list(self._queues.values()):
            queue.capacity.full_for.discard(link)
            self._leave(queue, [entry for entry in entries if entry.queue is queue])

    def _leave(self, queue: _RevisionQueue, entries: list[_RemoteEntry]) -> None:
        queue.leave(*entries)
        queue.num_tickets -= len(entries)
        if not queue.num_tickets:
            del self._queues[queue.name]

    def _named(self, name: str) -> _RevisionQueue:
        if name not in self._queues:
            self._queues[name] = _RevisionQueue(name, self._max_queued)
        return self._queues[name]

    def _entry(self, link: Link, name: str, choice: Choice) -> _RemoteEntry:
        """Return the entry for the choice's ticket, creating it if the ticket is new."""
        entries = self._entries.setdefault(link, {})
        if choice.ticket not in entries:
            queue = self._named(name)
            queue.num_tickets += 1
            entries[choice.ticket] = _RemoteEntry(
                _tenant(choice.tenant, choice.share),
                choice.priority,
                choice.arrival,
                is_aged=choice.is_aged,
                link=link,
                ticket=choice.ticket,
                queue=queue,
            )
        return entries[choice.ticket]


@lru_cache(maxsize=4096)
def _tenant(name: str, share: float) -> Tenant:
    return Tenant(name, TenantLimits.model_validate({"share": share}))
