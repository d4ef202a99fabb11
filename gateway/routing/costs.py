"""Estimates which prefill and decode workers would start a reply soonest. Every cost is in seconds.

A route is "split" if a prefill worker computes the prompt and transfers the KV cache (disaggregated prefill),
and "local" if the decode worker computes the prompt itself.
"""

import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from daybreak_core.mesh.bandwidth_probe import LinkEstimate
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.zones import reaches
from daybreak_core.settings import Route
from gateway.routing.worker_load import WorkerLoad
from kvstore.keys import BLOCK_TOKENS
from kvstore.lookup import PrefixHits

# The prefill speed, in tokens per second, that is assumed until some worker reports one.
DEFAULT_RATE = 1000.0
# Besides the time for its bytes, a KV transfer takes two round trips and this long.
KV_TRANSFER_SECONDS = 0.005
# Prefill on a decode worker delays decoding, so its cost is multiplied: by more if replies are running there.
IDLE_FACTOR, BUSY_FACTOR = 1.1, 2.0
# Sharing a decode worker with one more request costs about as much as computing this many prompt tokens.
NEIGHBOUR_TOKENS = 64
# Estimates are rough, so those within this factor and these seconds of the best count as equal.
TIE_FACTOR, TIE_SECONDS = 1.1, 0.002
# A worker that has had no request gets one if that costs at most this much extra. Its speed is then known,
# and it has cached some shared prefixes.
NEW_WORKER_SECONDS = 1.0


@dataclass(slots=True)
class RouteQuery:
    """Holds what routing must know of a sequence to pick its workers, such as its length and cache hits."""

    tokens: int  # The prompt's tokens, and those of the reply so far.
    held: PrefixHits = field(default_factory=PrefixHits)  # How much of the prompt is cached where.
    session: bytes = b""
    # Whether at most one token is wanted, so that no KV transfer is needed.
    is_prompt_only: bool = False
    # The zones that hold its images' embeddings. The worker that computes the prompt must reach them.
    image_zones: frozenset[str] = frozenset()
    # The route to keep to, such as that of a choice with the same prompt, in order to share its prefill.
    route: Route | None = None
    # The ids of workers to avoid: their model raised on this choice, or they are reserved for a suspect.
    excluded: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RoutePlan:
    """Holds a routing decision: the prefill worker, the decode worker, or both, to send a sequence to."""

    prefill: Member | None
    decode: Member | None
    # How long the prompt will occupy `prompt_worker`.
    seconds: float = 0
    # The zones from which fetching cached blocks would take longer than computing them.
    slow_zones: frozenset[str] = frozenset()
    transfer_bytes: float = 0  # The size of the KV transfer from `prefill` to `decode`.

    @property
    def prompt_worker(self) -> Member:
        """The worker that computes the prompt."""
        member = self.prefill or self.decode
        assert member is not None
        return member

    @property
    def workers(self) -> list[Member]:
        return [worker for worker in (self.prefill, self.decode) if worker]

    @property
    def route(self) -> Literal["split", "local"]:
        return "split" if self.prefill else "local"


class CostModel:
    """Picks one sequence's workers, mainly by estimated time to first token, and also by their load."""

    def __init__(
        self,
        query: RouteQuery,
        members: Sequence[Member],
        loads: Mapping[str, WorkerLoad],
        link: Callable[[Member, Member], LinkEstimate],
    ) -> None:
        """Take a snapshot of the workers' speeds and cached prefixes.

        `members` are all the workers and KV store servers that the gateway can use. `loads` is keyed by
        worker id. `link(receiver, sender)` returns the estimated latency and bandwidth between two services.
        """
        self._query, self._loads, self._link = query, loads, link
        self._now = now = time.monotonic()
        self._held = {name: blocks * BLOCK_TOKENS for name, blocks in query.held.workers.items()}
        self._rates = {name: load.rate for name, load in loads.items() if load.rate_expires_at > now}
        # A worker of unknown speed counts as the fastest, so that it gets tried.
        self._best_rate = max(self._rates.values(), default=DEFAULT_RATE)
        self._sources: dict[str, tuple[int, Member]] = {}  # By zone: the longest prefix, and who has it.
        stored = query.held.stored * BLOCK_TOKENS
        for member in members:
            tokens = stored if member.role == "kvstore" else self._held.get(member.id, 0)
            if tokens > self._sources.get(member.zone, (0,))[0]:
                self._sources[member.zone] = tokens, member
        self._far = {member.zone: member for member in members}

    def plan(self, prefills: Sequence[Member], decodes: Sequence[Member], *, may_be_local: bool) -> RoutePlan:
        """Route this sequence to a prefill worker alone, a decode worker alone, or one of each.

        The main cost is the estimated time to first token. Busy decode workers cost extra, full workers are
        avoided, and `_choose` settles near-ties. `prefills` and `decodes` are the candidate workers.
        `decodes` may be empty only if the sequence needs at most one more token and a prefill worker is
        usable.

        With `may_be_local`, a decode worker computes the prompt itself when that is no slower, even after a
        penalty for delaying its decoding. Without it, a decode worker computes the prompt only as a fallback,
        such as when `prefills` is empty.
        """
        query = self._query
        prefills = [member for member in prefills if self._reaches_images(member)]
        prefill, prefill_cost = None, math.inf
        if prefills:
            # Decode workers lie in one zone, so any of them tells which prefill worker is nearest.
            costs = {member.id: self._prefill_seconds(member) for member in prefills}
            ready = [
                self._disaggregated_seconds(member, costs[member.id], decodes[0])
                if decodes
                else costs[member.id]
                for member in prefills
            ]
            prefill = self._choose(prefills, ready)
            prefill_cost = costs[prefill.id]
        if prefill and query.is_prompt_only and not (may_be_local and decodes):
            return self._make_plan(prefill, None)

        split = [
            self._disaggregated_seconds(prefill, prefill_cost, m) if prefill else math.inf for m in decodes
        ]
        local = [
            self._prefill_seconds(m, BUSY_FACTOR if self._loads[m.id].replies else IDLE_FACTOR)
            if (may_be_local or cost == math.inf) and self._reaches_images(m)
            else math.inf
            for m, cost in zip(decodes, split, strict=True)
        ]
        neighbour = NEIGHBOUR_TOKENS / self._best_rate
        totals = [
            min(costs) + neighbour * self._loads[m.id].calls
            for m, *costs in zip(decodes, split, local, strict=True)
        ]
        decode = self._choose(decodes, totals)
        index = decodes.index(decode)
        if local[index] <= split[index]:
            return self._make_plan(None, decode)
        return self._make_plan(prefill, None if query.is_prompt_only else decode)

    def _make_plan(self, prefill: Member | None, decode: Member | None) -> RoutePlan:
        worker = RoutePlan(prefill, decode).prompt_worker
        slow = frozenset(
            zone
            for zone, source in self._far.items()
            if zone != worker.zone
            and reaches(worker.zone, zone)
            and not self._is_worth_fetching(worker, source)
        )
        size = _size(decode, self._query.tokens - self._held.get(decode.id, 0)) if prefill and decode else 0
        return RoutePlan(
            prefill, decode, self._prefill_seconds(worker) - self._backlog_seconds(worker), slow, size
        )

    def _reaches_images(self, worker: Member) -> bool:
        return all(reaches(worker.zone, zone) for zone in self._query.image_zones)

    def _backlog_seconds(self, worker: Member) -> float:
        """Return the time until the worker has computed the prompts that it already has."""
        return max(self._loads[worker.id].free_at - self._now, 0)

    def _is_worth_fetching(self, worker: Member, source: Member) -> bool:
        rate = self._rates.get(worker.id, self._best_rate)
        return self._link(worker, source).bytes_per_second > rate * worker.block_bytes / BLOCK_TOKENS

    def _prefill_seconds(self, worker: Member, factor: float = 1) -> float:
        """Estimate the seconds until the worker would have the whole prompt's KV cache.

        The estimate is the wait for the prompts already queued on the worker, plus the time to compute the
        tokens that it has not cached, or to fetch their blocks from another service where that is faster.
        `factor` multiplies the second part only.
        """
        tokens, own = self._query.tokens, self._held.get(worker.id, 0)
        rate = self._rates.get(worker.id, self._best_rate)
        seconds = (tokens - own) / rate
        for zone, (held, source) in self._sources.items():
            if held > own and reaches(worker.zone, zone):
                fetching = self._link(worker, source).seconds_for(_size(worker, held - own))
                seconds = min(seconds, fetching + (tokens - held) / rate)
        return self._backlog_seconds(worker) + factor * seconds

    def _disaggregated_seconds(self, prefill: Member, computing: float, decode: Member) -> float:
        """Estimate the seconds until `decode` would have the prompt's KV cache, if `prefill` computes it.

        `computing` is the seconds until `prefill` would finish the prompt. Blocks are transferred while later
        ones are computed. Any recurrent state follows the last block.

        The result is just `computing` if the sequence needs no KV transfer, and otherwise is infinite if
        `decode` cannot reach `prefill`.
        """
        if self._query.is_prompt_only:
            return computing
        if not reaches(decode.zone, prefill.zone):
            return math.inf
        link = self._link(decode, prefill)
        lacking = self._query.tokens - self._held.get(decode.id, 0)
        start = max(self._backlog_seconds(prefill), link.free_at - self._now)
        travel = start + lacking * decode.block_bytes / BLOCK_TOKENS / link.bytes_per_second
        last = link.seconds_for(decode.state_checkpoint_bytes) + link.round_trip + KV_TRANSFER_SECONDS
        return max(computing, travel) + last

    def _choose(self, workers: Sequence[Member], costs: Sequence[float]) -> Member:
        """Pick one of `workers`, given each one's cost in seconds at the same index of `costs`.

        Workers of infinite cost, and then full workers, are passed over unless no others are left. If the
        request has no session id, a worker that this gateway has never used wins if it is within
        NEW_WORKER_SECONDS of the lowest cost.

        Otherwise the lowest cost wins, and near-equal costs are decided in this order: the longest cached
        prefix if it covers half the prompt, the worker that the session id hashes to, the fewest open calls,
        and the least recently used worker.
        """
        loads, session = self._loads, self._query.session
        options = [(m, cost) for m, cost in zip(workers, costs, strict=True) if cost < math.inf]
        options = options or list(zip(workers, costs, strict=True))
        options = [(m, cost) for m, cost in options if _has_room(m, loads[m.id])] or options
        best = min(cost for _, cost in options)
        for member, cost in options:
            # A worker that this process has never used may have calls from another API server.
            is_new = not (loads[member.id].last_turn or loads[member.id].calls)
            if is_new and not session and cost <= best + NEW_WORKER_SECONDS:
                return member

        def preference(member: Member) -> tuple[int, bytes, int, int]:
            held, load = self._held.get(member.id, 0), loads[member.id]
            home = hashlib.sha256(session + member.id.encode()).digest() if session else b""
            # A hit on less than half is likely a system prompt, which must not pull all chats to one worker.
            return -held if 2 * held >= self._query.tokens else 0, home, load.calls, load.last_turn

        return min((m for m, cost in options if cost <= best * TIE_FACTOR + TIE_SECONDS), key=preference)


def _size(worker: Member, tokens: int) -> float:
    """Return the bytes of a KV transfer of this many tokens, including any recurrent state."""
    return tokens * worker.block_bytes / BLOCK_TOKENS + worker.state_checkpoint_bytes


def _has_room(worker: Member, load: WorkerLoad) -> bool:
    return not load.kv_is_full and load.calls < (worker.max_num_seqs or math.inf)
