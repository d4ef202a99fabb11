"""Which choices have a seat on the workers, which wait here, and which requests are refused.

Waiting here holds nothing on any worker. Losing a seat costs little too: the choice keeps its tokens,
its blocks stay cached, and it goes on later as it would after a failure.
"""

import asyncio
import contextlib
import itertools
import time
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from gateway.admission.tenants import Tenant
from gateway.errors import OverloadedError

# While any choice waits, the queue is looked at this often, besides whenever a seat is freed.
REVIEW_SECONDS = 0.1
# A tenant that is short of its share waits this long for a seat to be freed before it takes one.
FAIRNESS_SECONDS = 0.5
# Once in this long, a tenant's longest wait ends, whatever its priority.
PATIENCE_SECONDS = 10.0
LONGEST_HINT_SECONDS = 30.0

_RANK = attrgetter("priority", "arrival")
_arrivals = itertools.count()


class Capacity(Protocol):
    @property
    def seats(self) -> int: ...
    @property
    def kv_is_full(self) -> bool: ...


@dataclass(eq=False)
class Ticket:
    """One choice's claim to a seat. `start` and `stop` are called as it gains and loses one."""

    tenant: Tenant
    priority: int
    start: Callable[[], None]
    stop: Callable[[], None]
    arrival: int = field(default_factory=_arrivals.__next__)
    waiting_since: float = 0
    # It has been passed over for long enough, and no priority takes its seat.
    favoured: bool = False

    def void(self) -> None:
        """Let go of its owner, once it has left for good."""
        self.start = self.stop = lambda: None


@dataclass(eq=False)
class _Line:
    """One tenant's tickets. Each list is in order of priority and arrival."""

    share: float = 1
    waiting: list[Ticket] = field(default_factory=list)
    seated: list[Ticket] = field(default_factory=list)
    entering: int = 0  # Choices whose prompts are being tokenized.
    last_start: float = 0
    last_favour: float = 0

    def load(self, extra: int = 0) -> float:
        return (len(self.seated) + extra) / self.share


class Admission:
    def __init__(
        self, capacity: Capacity, queue_limit: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._capacity = capacity
        self._queue_limit = queue_limit
        self._clock = clock
        self._lines: dict[str, _Line] = {}  # Of the tenants that have anything here.
        self._seated = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return sum(len(line.waiting) for line in self._lines.values())

    def check_room(self, tenant: Tenant, priority: int) -> None:
        """Each tenant has its own queue. One that is full of less urgent choices has as much room again."""
        line = self._lines.get(tenant.name) or _Line()
        free = max(self._capacity.seats - self._seated, 0) if self._has_room() else 0
        ahead = bisect_right(line.waiting, priority, key=attrgetter("priority"))
        behind = max(len(line.waiting) - ahead - self._queue_limit, 0)
        if ahead + behind + line.entering < self._queue_limit + free:
            return
        # The hint is about the time in which half the queue is served.
        waited = self._clock() - line.waiting[0].waiting_since if line.waiting else 0
        hint = min(max(waited / 2, 1), LONGEST_HINT_SECONDS)
        message = f"The server is busy, and this tenant's queue is full. Try again in {hint:.0f} s."
        raise OverloadedError(message, "overloaded", hint)

    @contextlib.contextmanager
    def entering(self, tenant: Tenant, priority: int, choices: int = 1) -> Iterator[None]:
        """Refuse a request at once, or keep its place until its choices join.

        A request that finds any room is taken whole, or one with many choices might never be.
        """
        self.check_room(tenant, priority)
        line = self._line(tenant)
        line.entering += choices
        try:
            yield
        finally:
            line.entering -= choices
            self._tidy(tenant)

    def join(self, ticket: Ticket) -> None:
        self._enqueue(self._line(ticket.tenant), ticket)
        self.review()

    def leave(self, *tickets: Ticket) -> None:
        """Whether they are seated, waiting or gone. Their `stop` is not called."""
        for ticket in tickets:
            if line := self._lines.get(ticket.tenant.name):
                if ticket in line.seated:
                    line.seated.remove(ticket)
                    self._seated -= 1
                elif ticket in line.waiting:
                    line.waiting.remove(ticket)
                self._tidy(ticket.tenant)
        self.review()

    def review(self) -> None:
        """The next seat goes to the tenant that has least for its share, and there to the most urgent."""
        while lines := [line for line in self._lines.values() if line.waiting]:
            lines.sort(key=lambda line: (line.load(), line.last_start))
            if self._has_room():
                self._seat(lines[0], self._favourite(lines[0]) or lines[0].waiting[0])
            elif not any(map(self._preempt_for, lines)):
                self._timer = self._timer or asyncio.get_running_loop().call_later(REVIEW_SECONDS, self._tick)
                return

    def _tick(self) -> None:
        self._timer = None
        self.review()

    def _has_room(self) -> bool:
        return self._seated < self._capacity.seats and not (self._seated and self._capacity.kv_is_full)

    def _favourite(self, line: _Line) -> Ticket | None:
        now = self._clock()
        if now - line.last_favour < PATIENCE_SECONDS:
            return None
        oldest = min(line.waiting, key=attrgetter("waiting_since"))
        if now - oldest.waiting_since < PATIENCE_SECONDS:
            return None
        oldest.favoured, line.last_favour = True, now
        return oldest

    def _preempt_for(self, line: _Line) -> bool:
        """Priorities count within a tenant only, so that none can take more by claiming urgency."""
        first = line.waiting[0]
        richest = max(self._lines.values(), key=lambda other: other.load(-1))
        if richest.load(-1) >= line.load(1) and self._clock() - first.waiting_since >= FAIRNESS_SECONDS:
            loser, victim = richest, richest.seated[-1]
        elif own := next((ticket for ticket in reversed(line.seated) if not ticket.favoured), None):
            if own.priority <= first.priority:
                return False
            loser, victim = line, own
        else:
            return False
        loser.seated.remove(victim)
        self._seated -= 1
        self._enqueue(loser, victim)
        victim.stop()
        self._seat(line, first)
        return True

    def _enqueue(self, line: _Line, ticket: Ticket) -> None:
        ticket.waiting_since = self._clock()
        insort(line.waiting, ticket, key=_RANK)

    def _seat(self, line: _Line, ticket: Ticket) -> None:
        line.waiting.remove(ticket)
        insort(line.seated, ticket, key=_RANK)
        line.last_start = self._clock()
        self._seated += 1
        ticket.start()

    def _line(self, tenant: Tenant) -> _Line:
        line = self._lines.get(tenant.name)
        if line is None:
            # As if it had just had a turn, or a tenant could come and go to be always first.
            line = self._lines[tenant.name] = _Line(last_start=self._clock())
        line.share = tenant.terms.share
        return line

    def _tidy(self, tenant: Tenant) -> None:
        line = self._lines[tenant.name]
        if not (line.waiting or line.seated or line.entering):
            del self._lines[tenant.name]
