"""Implements the queue in which sequences wait until a revision's decode workers have room to run them.

Each entry is a choice, one of a request's `n` outputs. The workers have one running slot for each sequence
that they can run at once. Each tenant has a queue of its own, and the slots are divided among tenants in
proportion to their shares, which are weights from the key file. Within a tenant, choices run in order of
priority and then of arrival, except that one that has waited for AGING_SECONDS may go first. A lower priority
number is more urgent.

A waiting choice holds nothing on any worker. Preemption costs little too: the choice keeps its tokens, its KV
blocks stay cached, and it goes on later as it would after a worker failure.
"""

import asyncio
import time
from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from gateway.admission.tenants import Tenant
from gateway.interrupt import Interrupt

# While any choice waits, the queue is scheduled at this interval, besides whenever a slot is freed.
SCHEDULE_SECONDS = 0.1
# A tenant that is below its share waits this long for a free slot before it preempts another tenant.
FAIRNESS_SECONDS = 0.5
# A choice that has waited this long runs next, whatever its priority. A tenant gets one such per interval.
AGING_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 30.0

_RANK = attrgetter("priority", "arrival")


class PreemptedError(Exception):
    """Signals that the queue has given a running choice's slot to another choice."""


class Capacity(Protocol):
    """Tells the queue how much the decode workers can run. `Router` implements it."""

    @property
    def num_slots(self) -> int:
        """The number of sequences that the decode workers run at once."""

    @property
    def kv_is_full(self) -> bool:
        """Whether every decode worker that this gateway would route to has a nearly full KV cache.

        This is False if there is no such worker.
        """


@dataclass(eq=False)
class QueueEntry:
    """Represents one choice (one of a request's `n` outputs) in the queue.

    A choice that is preempted or paused rejoins with the same entry, and so keeps its place in the order.
    """

    tenant: Tenant
    priority: int
    arrival: int = field(default_factory=time.monotonic_ns)  # Comparable among a gateway's processes.
    waiting_since: float = 0
    # Whether the choice got its slot by aging. A more urgent choice cannot preempt it then.
    is_aged: bool = False
    # The queue's two signals to the choice's coroutine.
    has_slot: asyncio.Event = field(default_factory=asyncio.Event)
    preemption: Interrupt = field(default_factory=lambda: Interrupt(PreemptedError))

    def start(self) -> None:
        """Tell the choice that it has been given a running slot."""
        self.has_slot.set()

    def preempt(self) -> None:
        """Tell the choice that it has lost its running slot. Its coroutine then joins the queue again."""
        self.has_slot.clear()
        self.preemption.fire()


@dataclass(eq=False)
class _TenantQueue:
    """Holds one tenant's entries. `waiting` and `running` are sorted by priority and arrival."""

    share: float = 1
    reserved: set[QueueEntry] = field(default_factory=set)  # Their prompts are still being tokenized.
    waiting: list[QueueEntry] = field(default_factory=list)
    running: list[QueueEntry] = field(default_factory=list)
    last_started_at: float = 0
    last_aged_at: float = 0

    def load(self, extra: int = 0) -> float:
        """Return the tenant's number of running sequences, plus `extra`, divided by its fair-share weight."""
        return (len(self.running) + extra) / self.share


_NO_ENTRIES = _TenantQueue()


class FairQueue:
    """Decides which waiting sequences run on a revision's workers: fairly among tenants, then by priority."""

    def __init__(
        self, capacity: Capacity, max_queued: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._capacity = capacity
        self._max_queued = max_queued
        self._clock = clock
        self._queues: dict[str, _TenantQueue] = {}  # By name, for the tenants that have any entry.
        self._num_running = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def num_waiting(self) -> int:
        """The number of choices, of all tenants, that are waiting for a slot."""
        return sum(len(queue.waiting) for queue in self._queues.values())

    def is_full(self, tenant: Tenant, priority: int) -> bool:
        """Return whether the tenant's queue has no room for a request of this priority.

        The limit is `max_queued` choices, waiting or reserved, plus the running slots that are free. Up to
        `max_queued` less urgent waiting choices are not counted, so urgent requests can make the queue twice
        as long as its limit.
        """
        queue = self._queues.get(tenant.name) or _NO_ENTRIES
        if len(queue.waiting) + len(queue.reserved) < self._max_queued:
            return False
        free = max(self._capacity.num_slots - self._num_running, 0) if self._has_free_slot() else 0
        ahead = bisect_right(queue.waiting, priority, key=attrgetter("priority"))
        behind = max(len(queue.waiting) - ahead - self._max_queued, 0)
        return ahead + behind + len(queue.reserved) >= self._max_queued + free

    def retry_after(self, tenant: Tenant) -> float:
        """Return the seconds that a rejected client of this tenant should wait before it tries again.

        This is half the time that the tenant's first waiting choice has waited so far, kept between 1 and
        MAX_RETRY_AFTER_SECONDS.
        """
        queue = self._queues.get(tenant.name)
        waited = self._clock() - queue.waiting[0].waiting_since if queue and queue.waiting else 0
        return min(max(waited / 2, 1), MAX_RETRY_AFTER_SECONDS)

    async def try_reserve(self, entries: Sequence[QueueEntry]) -> float | None:
        """Reserve places for one request's entries and return None, or return `retry_after` if it `is_full`.

        If there is any room, all entries get places, even beyond the limit, since a request with a large `n`
        might otherwise never be admitted. Only `RemoteQueue`'s version of this method ever waits.
        """
        return self.try_reserve_now(entries)

    def try_reserve_now(self, entries: Sequence[QueueEntry]) -> float | None:
        """Do the work of `try_reserve`, for a caller that cannot wait."""
        if self.is_full(entries[0].tenant, entries[0].priority):
            return self.retry_after(entries[0].tenant)
        self.reserve(*entries)
        return None

    def reserve(self, *entries: QueueEntry) -> None:
        """Count entries toward their tenant's queue limit while their prompts are being tokenized.

        An entry's reservation ends when it is passed to `join` or `leave`.
        """
        for entry in entries:
            self._queue_of(entry.tenant).reserved.add(entry)

    def join(self, entry: QueueEntry) -> None:
        """Add an entry to its tenant's waiting list, ending any reservation, and run `schedule`.

        `entry.has_slot` is set when the entry may run. That can be at once, and can preempt another entry.
        """
        queue = self._queue_of(entry.tenant)
        queue.reserved.discard(entry)
        entry.waiting_since = self._clock()
        insort(queue.waiting, entry, key=_RANK)
        self.schedule()

    def leave(self, *entries: QueueEntry) -> None:
        """Remove entries, whether reserved, waiting or running, and give their slots to others."""
        was_running = self._num_running
        for entry in entries:
            if not (queue := self._queues.get(entry.tenant.name)):
                continue
            queue.reserved.discard(entry)
            if entry.has_slot.is_set():
                if entry in queue.running:  # After a fallback, its slot is in another revision's queue.
                    self._take_slot(queue, entry)
            elif entry in queue.waiting:
                queue.waiting.remove(entry)
            if not (queue.reserved or queue.waiting or queue.running):
                del self._queues[entry.tenant.name]
        if self._num_running < was_running:
            self.schedule()

    def schedule(self) -> None:
        """Start waiting entries while the workers have room, then preempt for fairness or priority.

        The next slot goes to the tenant that runs the fewest sequences relative to its fair-share weight, and
        on a tie to the one that got a slot longest ago. Within that tenant it goes to the most urgent entry,
        unless another has waited for AGING_SECONDS.

        While entries are left waiting, a timer repeats this call every SCHEDULE_SECONDS.
        """
        while queues := [queue for queue in self._queues.values() if queue.waiting]:
            queues.sort(key=lambda queue: (queue.load(), queue.last_started_at))
            if self._has_free_slot():
                self._give_slot(queues[0], self._age_oldest(queues[0]) or queues[0].waiting[0])
            elif not any(map(self._preempt_for, queues)):
                loop = asyncio.get_running_loop()
                self._timer = self._timer or loop.call_later(SCHEDULE_SECONDS, self._on_timer)
                return

    def _on_timer(self) -> None:
        self._timer = None
        self.schedule()

    def _has_free_slot(self) -> bool:
        running = self._num_running
        return running < self._capacity.num_slots and not (running and self._capacity.kv_is_full)

    def _age_oldest(self, queue: _TenantQueue) -> QueueEntry | None:
        """Return the tenant's longest-waiting entry if it should run next despite its priority, or else None.

        The entry must have waited for AGING_SECONDS, and a tenant gets one such entry per AGING_SECONDS. The
        entry is marked `is_aged`, so that the tenant's more urgent entries cannot preempt it.
        """
        now = self._clock()
        if now - queue.last_aged_at < AGING_SECONDS:
            return None
        oldest = min(queue.waiting, key=attrgetter("waiting_since"))
        if now - oldest.waiting_since < AGING_SECONDS:
            return None
        oldest.is_aged, queue.last_aged_at = True, now
        return oldest

    def _preempt_for(self, queue: _TenantQueue) -> bool:
        """Try to preempt a running entry for this tenant's first waiting one, and return whether it worked.

        On success, the waiting entry gets the victim's slot. Once it has waited for FAIRNESS_SECONDS, the
        victim is the least urgent entry of the tenant furthest above its fair share, provided that this
        tenant would not overtake that one. Otherwise the victim is a less urgent entry of the same tenant
        that did not get its slot by aging. Priorities are never compared across tenants, so a tenant cannot
        get more slots by claiming urgency.
        """
        first = queue.waiting[0]
        richest = max(self._queues.values(), key=lambda other: other.load(-1))
        if richest.load(-1) >= queue.load(1) and self._clock() - first.waiting_since >= FAIRNESS_SECONDS:
            loser, victim = richest, richest.running[-1]
        elif own := next((entry for entry in reversed(queue.running) if not entry.is_aged), None):
            if own.priority <= first.priority:
                return False
            loser, victim = queue, own
        else:
            return False
        self._take_slot(loser, victim)
        victim.preempt()
        self._give_slot(queue, first)
        return True

    def _give_slot(self, queue: _TenantQueue, entry: QueueEntry) -> None:
        queue.waiting.remove(entry)
        insort(queue.running, entry, key=_RANK)
        queue.last_started_at = self._clock()
        self._num_running += 1
        entry.start()

    def _take_slot(self, queue: _TenantQueue, entry: QueueEntry) -> None:
        queue.running.remove(entry)
        self._num_running -= 1
        entry.has_slot.clear()

    def _queue_of(self, tenant: Tenant) -> _TenantQueue:
        queue = self._queues.get(tenant.name)
        if queue is None:
            # A new tenant counts as just served, or it could leave and come back to be always first.
            queue = self._queues[tenant.name] = _TenantQueue(last_started_at=self._clock())
        queue.share = tenant.terms.share
        return queue
