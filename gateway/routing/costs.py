"""Which workers would have a reply under way soonest. Every cost is in seconds."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from daybreak_core.mesh.bandwidth_probe import Link
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.zones import reaches
from daybreak_core.settings import Route
from gateway.routing.worker_load import Gauge
from kvstore.keys import BLOCK_TOKENS
from kvstore.lookup import Prefixes

# Prompt tokens a second, while no worker has said.
USUAL_RATE = 1000.0
# Besides its bytes, a hand-over takes two round trips and this long.
HAND_OVER_SECONDS = 0.005
# A prompt on a decode worker is in the way of replies: of those that may come, or of those that run.
IDLE_FACTOR, BUSY_FACTOR = 1.1, 2.0
# Sharing a worker with one more reply costs about as much as this many prompt tokens.
NEIGHBOUR_TOKENS = 64
# Estimates are rough, so those within this factor and these seconds of the best count as equal.
TIE_FACTOR, TIE_SECONDS = 1.1, 0.002
# A newcomer gets a turn if that costs no more than this. It then has a rate, and some shared prefixes.
WELCOME_SECONDS = 1.0


@dataclass(frozen=True)
class Task:
    """One attempt at a choice."""

    tokens: int
    held: Prefixes = field(default_factory=Prefixes)
    session: bytes = b""
    # It wants at most one token, so nothing need be handed over.
    is_prompt_only: bool = False
    # Where its images' embeddings are. Whoever computes it must reach them.
    image_zones: frozenset[str] = frozenset()
    # That of a choice with the same prompt, whose work it can share only on the same route.
    route: Route | None = None
    # Workers whose model has failed under it.
    shunned: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    prefill: Member | None
    decode: Member | None
    # How long the prompt will occupy whichever computes it.
    seconds: float = 0
    # Those from which fetching would take longer than computing.
    slow_zones: frozenset[str] = frozenset()
    handed_bytes: float = 0

    @property
    def computer(self) -> Member:
        member = self.prefill or self.decode
        assert member is not None
        return member

    @property
    def route(self) -> Literal["split", "local"]:
        return "split" if self.prefill else "local"


class Costs:
    def __init__(
        self,
        task: Task,
        members: Sequence[Member],
        gauges: Mapping[str, Gauge],
        link: Callable[[Member, Member], Link],
    ) -> None:
        """`members` are all the workers and store nodes in reach. `link` takes a receiver and a sender."""
        self._task, self._gauges, self._link = task, gauges, link
        self._now = now = time.monotonic()
        self._held = {name: blocks * BLOCK_TOKENS for name, blocks in task.held.workers.items()}
        self._rates = {name: gauge.rate for name, gauge in gauges.items() if gauge.rate_expires_at > now}
        # A worker with no rate is taken for as fast as the best, so that it is tried.
        self._best_rate = max(self._rates.values(), default=USUAL_RATE)
        self._sources: dict[str, tuple[int, Member]] = {}  # By zone: the longest prefix, and who has it.
        stored = task.held.stored * BLOCK_TOKENS
        for member in members:
            tokens = stored if member.role == "kvstore" else self._held.get(member.id, 0)
            if tokens > self._sources.get(member.zone, (0,))[0]:
                self._sources[member.zone] = tokens, member
        self._far = {member.zone: member for member in members}

    def plan(self, prefills: Sequence[Member], decodes: Sequence[Member], *, may_be_local: bool) -> Plan:
        """There must be a decode worker, unless the prompt is all and there is a prefill worker."""
        task = self._task
        prefills = [member for member in prefills if self._sees_images(member)]
        prefill, prefill_cost = None, math.inf
        if prefills:
            # Decode workers lie in one zone, so any of them tells which prefill worker is nearest.
            costs = {member.id: self._computing(member) for member in prefills}
            ready = [
                self._handed_over(member, costs[member.id], decodes[0]) if decodes else costs[member.id]
                for member in prefills
            ]
            prefill = self._choose(prefills, ready)
            prefill_cost = costs[prefill.id]
        if prefill and task.is_prompt_only and not (may_be_local and decodes):
            return self._settled(prefill, None)

        split = [self._handed_over(prefill, prefill_cost, m) if prefill else math.inf for m in decodes]
        local = [
            self._computing(m, BUSY_FACTOR if self._gauges[m.id].replies else IDLE_FACTOR)
            if (may_be_local or cost == math.inf) and self._sees_images(m)
            else math.inf
            for m, cost in zip(decodes, split, strict=True)
        ]
        neighbour = NEIGHBOUR_TOKENS / self._best_rate
        totals = [
            min(costs) + neighbour * self._gauges[m.id].calls
            for m, *costs in zip(decodes, split, local, strict=True)
        ]
        decode = self._choose(decodes, totals)
        place = decodes.index(decode)
        if local[place] <= split[place]:
            return self._settled(None, decode)
        return self._settled(prefill, None if task.is_prompt_only else decode)

    def _settled(self, prefill: Member | None, decode: Member | None) -> Plan:
        worker = Plan(prefill, decode).computer
        slow = frozenset(
            zone
            for zone, source in self._far.items()
            if zone != worker.zone
            and reaches(worker.zone, zone)
            and not self._is_worth_fetching(worker, source)
        )
        handed = _size(decode, self._task.tokens - self._held.get(decode.id, 0)) if prefill and decode else 0
        return Plan(prefill, decode, self._computing(worker) - self._queue(worker), slow, handed)

    def _sees_images(self, worker: Member) -> bool:
        return all(reaches(worker.zone, zone) for zone in self._task.image_zones)

    def _queue(self, worker: Member) -> float:
        return max(self._gauges[worker.id].free_at - self._now, 0)

    def _is_worth_fetching(self, worker: Member, source: Member) -> bool:
        rate = self._rates.get(worker.id, self._best_rate)
        return self._link(worker, source).bytes_a_second > rate * worker.block_bytes / BLOCK_TOKENS

    def _computing(self, worker: Member, factor: float = 1) -> float:
        """Until the worker has the whole prompt, from its own cache, from others' and by computing."""
        tokens, own = self._task.tokens, self._held.get(worker.id, 0)
        rate = self._rates.get(worker.id, self._best_rate)
        seconds = (tokens - own) / rate
        for zone, (held, source) in self._sources.items():
            if held > own and reaches(worker.zone, zone):
                fetching = self._link(worker, source).seconds_for(_size(worker, held - own))
                seconds = min(seconds, fetching + (tokens - held) / rate)
        return self._queue(worker) + factor * seconds

    def _handed_over(self, prefill: Member, computing: float, decode: Member) -> float:
        """Blocks travel while later ones are computed. The recurrent state follows the last."""
        if self._task.is_prompt_only:
            return computing
        if not reaches(decode.zone, prefill.zone):
            return math.inf
        link = self._link(decode, prefill)
        lacking = self._task.tokens - self._held.get(decode.id, 0)
        start = max(self._queue(prefill), link.free_at - self._now)
        travel = start + lacking * decode.block_bytes / BLOCK_TOKENS / link.bytes_a_second
        last = link.seconds_for(decode.snapshot_bytes) + link.round_trip + HAND_OVER_SECONDS
        return max(computing, travel) + last

    def _choose(self, workers: Sequence[Member], costs: Sequence[float]) -> Member:
        """Among equals: the one with most of the prompt, else the session's, else by load and by turns."""
        gauges, session = self._gauges, self._task.session
        options = [(m, cost) for m, cost in zip(workers, costs, strict=True) if cost < math.inf]
        options = options or list(zip(workers, costs, strict=True))
        options = [(m, cost) for m, cost in options if _has_room(m, gauges[m.id])] or options
        best = min(cost for _, cost in options)
        for member, cost in options:
            if not gauges[member.id].last_turn and not session and cost <= best + WELCOME_SECONDS:
                return member

        def preference(member: Member) -> tuple[int, bytes, int, int]:
            held, gauge = self._held.get(member.id, 0), gauges[member.id]
            home = hashlib.sha256(session + member.id.encode()).digest() if session else b""
            # Less than half is a shared system prompt, which should not draw every chat to one worker.
            return -held if 2 * held >= self._task.tokens else 0, home, gauge.calls, gauge.last_turn

        return min((m for m, cost in options if cost <= best * TIE_FACTOR + TIE_SECONDS), key=preference)


def _size(worker: Member, tokens: int) -> float:
    return tokens * worker.block_bytes / BLOCK_TOKENS + worker.snapshot_bytes


def _has_room(worker: Member, gauge: Gauge) -> bool:
    return not gauge.kv_is_full and gauge.calls < (worker.max_num_seqs or math.inf)
