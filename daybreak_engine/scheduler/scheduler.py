"""Decides which requests hold KV cache pages, and how many tokens each computes in the next step.

There is no separate prefill or decode phase. Each step divides a token budget among the running requests
whose `num_computed_tokens` is less than their `num_tokens`. That one rule gives continuous batching, chunked
prefill, prefix caching, and recomputation after preemption.

`Scheduler.schedule` does, in order:

1. Give a page to each running request that has outgrown its pages. If none is free, preempt the least urgent
   running request, or the newest of several. That request later resumes from whatever is still cached.
2. Admit waiting requests by priority, and within a priority favour the tenants that have the fewest running
   requests for their weight. A request is admitted with pages for all its tokens, and may preempt less urgent
   ones. It waits if a request at least as urgent is already computing or loading blocks that it needs, so the
   prompt of `n` parallel samples is computed once.
3. Divide the token budget: one token for each decoding request, and the rest for prefill chunks.

The scheduler uses neither tensors nor the network.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable
from itertools import count, groupby
from operator import attrgetter

from daybreak_engine.scheduler.kv_cache_manager import KVCacheManager, PrefixMatch
from daybreak_engine.scheduler.request import Request, RequestStatus
from kvstore.keys import BLOCK_TOKENS

# How many waiting requests that do not fit may be skipped in search of one that does.
_MAX_SKIPPED = 16
# Every this many steps, the oldest request that ran in none of them is raised to the most urgent priority
# that any request has.
AGING_STEPS = 256
_SORT_KEY = attrgetter("sort_key")


class Scheduler:
    """Keeps a queue of requests for each status, and chooses the requests and token counts of each step.

    `token_budget` is the most tokens in one step. `on_admit(request)` is called each time that a waiting
    request gets its pages, including after a preemption.
    """

    def __init__(
        self,
        kv_cache_manager: KVCacheManager,
        max_num_seqs: int,
        token_budget: int,
        on_admit: Callable[[Request], None],
    ) -> None:
        self._kv_cache = kv_cache_manager
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget
        self._on_admit = on_admit
        self._arrival_indices = count()
        self._steps = 0
        # Each queue is sorted by `Request.sort_key`.
        self.waiting: list[Request] = []
        self.loading: list[Request] = []
        self.running: list[Request] = []
        self.held_for_transfer: list[Request] = []
        self._queues = {
            RequestStatus.WAITING: self.waiting,
            RequestStatus.LOADING_KV: self.loading,
            RequestStatus.RUNNING: self.running,
            RequestStatus.HELD_FOR_TRANSFER: self.held_for_transfer,
        }
        # Prefix matching is linear in the prompt's length, so admission is retried only after something has
        # changed, and not at every step.
        self._changed = False
        self.preemptions = 0
        self.cached_tokens = 0

    @property
    def has_work(self) -> bool:
        """Whether a running request can be scheduled, or a recent change may let a waiting one start."""
        return (self._changed and bool(self.waiting)) or any(not r.missing_images() for r in self.running)

    def add(self, request: Request) -> None:
        request.arrival_index, request.last_scheduled_step = next(self._arrival_indices), self._steps
        self.set_status(request, RequestStatus.WAITING)

    def set_status(self, request: Request, status: RequestStatus) -> None:
        """Change a request's status, and move the request to the matching queue.

        Its pages are freed if the new status is NEW, WAITING or FINISHED. If the request is part of a step in
        flight, its result from that step will be discarded. If this leaves every queue empty, the KV cache is
        checked for leaked pages and slots, and a leak raises RuntimeError.
        """
        if request.status in self._queues:
            self._queues[request.status].remove(request)
        request.status, request.in_flight = status, None
        if status in self._queues:
            insort(self._queues[status], request, key=_SORT_KEY)
        if status in (RequestStatus.NEW, RequestStatus.WAITING, RequestStatus.FINISHED):
            self._kv_cache.free(request)
        if not any(self._queues.values()):
            self._kv_cache.check_no_leaks()
        self._changed = True

    def on_progress(self, request: Request) -> None:
        """Have the next `schedule` retry admission if `request` has just cached a prefix that others need.

        The ends of such prefixes are the request's `branch_points`, and those that it has reached are
        removed. The engine calls this whenever a request has computed or loaded more tokens.
        """
        num_cached_tokens = request.num_full_blocks * BLOCK_TOKENS
        if passed := {point for point in request.branch_points if point <= num_cached_tokens}:
            request.branch_points -= passed
            self._changed = True

    def schedule(self, depth: int = 1) -> dict[Request, int]:
        """Admit and preempt requests, and return how many tokens each request computes in the next step.

        `depth` is the number of steps that a pipeline keeps in flight. Each step takes at most 1 / `depth` of
        the running requests, rounded up, so that every pipeline stage has work.

        The result leaves out running requests that are already in a step in flight, that lack image
        embeddings, or for which the step has no room.
        """
        self._steps += 1
        if self._steps % AGING_STEPS == 0:
            self._age_starved_request()
        self._allocate_for_running()
        if self._changed:
            self._changed = False
            self._admit_waiting()
        runnable = [r for r in self.running if not r.missing_images()]
        max_batch_size = -(-len(runnable) // depth)
        return self._assign_token_budget([r for r in runnable if not r.in_flight][:max_batch_size])

    def _age_starved_request(self) -> None:
        """Raise the priority of one starved request, so that low-priority requests eventually run.

        Of the requests that have not run for AGING_STEPS steps, and are less urgent than some waiting or
        running request, the oldest gets the most urgent priority present. It keeps that priority until it
        ends.
        """
        present = self.waiting + self.running
        best = min((r.priority for r in present), default=0)
        starved = [
            r for r in present if r.priority > best and self._steps - r.last_scheduled_step >= AGING_STEPS
        ]
        if starved:
            oldest = min(starved, key=attrgetter("arrival_index"))
            oldest.priority = best
            self._queues[oldest.status].sort(key=_SORT_KEY)
            self._changed = True

    def _allocate_for_running(self) -> None:
        """Give running requests pages for their newest tokens, and preempt requests if none is free."""
        for request in [r for r in self.running if self._kv_cache.needs_page(r)]:
            while request.status is RequestStatus.RUNNING and self._kv_cache.needs_page(request):
                if self._kv_cache.pages.available:
                    self._kv_cache.append_page(request)
                else:
                    self._preempt_last()

    def _preempt_last(self) -> None:
        self.preemptions += 1
        self.set_status(self.running[-1], RequestStatus.WAITING)

    def _admit_waiting(self) -> None:
        """Admit waiting requests that fit in the KV cache, in order of priority and tenant fairness.

        Less urgent running requests are preempted if that makes room for a waiting one. A request that does
        not fit is skipped. Admission stops after _MAX_SKIPPED such requests, or sooner if requests that
        overtook the skipped one hold the pages that it lacks.
        """
        skipped = 0
        for request in self._in_fair_order():
            if not self._can_run_another() and not self._preemptible_by(request):
                return
            match = self._kv_cache.match(request)
            if self._waits_for_shared_prefix(request, match):
                continue
            while not self._fits(request, match) and self._preemption_would_help(request, match):
                self._preempt_last()
                match = self._kv_cache.match(request)
            if self._fits(request, match):
                self._start(request, match)
                continue
            # This request does not fit. Stop admitting later requests once those that have overtaken it
            # hold enough pages to make it fit. Otherwise small requests could starve a large one.
            later = [r for r in self.running + self.loading if r.sort_key > request.sort_key]
            later_pages = sum(len(r.pages) for r in later)
            skipped += 1
            if skipped > _MAX_SKIPPED or self._missing_pages(request, match) <= later_pages:
                return

    def _in_fair_order(self) -> list[Request]:
        """Return the waiting requests in admission order.

        Within a priority, the next request is from the tenant with the lowest ratio of running requests to
        tenant weight. Requests that are loading KV, and the tenant's waiting requests that come earlier,
        count as running.
        """
        if len({r.tenant for r in self.waiting}) < 2:
            return list(self.waiting)
        num_running = Counter(r.tenant for r in self.running + self.loading)
        order = {}
        for request in self.waiting:
            order[request] = request.priority, num_running[request.tenant] / request.tenant_weight
            num_running[request.tenant] += 1
        return sorted(self.waiting, key=order.__getitem__)

    def _start(self, request: Request, match: PrefixMatch) -> None:
        self._kv_cache.allocate(request, match)
        self.set_status(request, RequestStatus.LOADING_KV if request.loads_kv else RequestStatus.RUNNING)
        if not request.loads_kv and request.cached_tokens is None:
            request.cached_tokens = min(request.num_computed_tokens, request.prompt_length)
            self.cached_tokens += request.cached_tokens
        request.loads_kv = False
        self._on_admit(request)

    def _waits_for_shared_prefix(self, request: Request, match: PrefixMatch) -> bool:
        """Return whether `request` should wait for another request to compute or load their common prefix.

        `match` is the part that is already cached. A request does not wait for one with a less urgent
        priority. If the request should wait, the end of the common prefix is added to the other request's
        `branch_points`, so that admission is retried once the prefix is cached.
        """
        limit = len(request.key_chain.keys) if request.loads_kv else request.max_hit_blocks
        if match.blocks == limit:
            return False
        for leader in self.running + self.loading:
            shared = min(limit, request.key_chain.shared_blocks(leader.key_chain))
            if leader.priority <= request.priority and shared > max(match.blocks, leader.num_full_blocks):
                leader.branch_points.add(shared * BLOCK_TOKENS)
                return True
        return False

    def _can_run_another(self) -> bool:
        """Return whether one more request may run, leaving aside the KV pages that it needs.

        Fewer than `max_num_seqs` requests must be running or loading KV, and a recurrent model must have a
        state slot available.
        """
        slots = self._kv_cache.slots
        has_slot = slots.available > 0 or not slots.size
        return has_slot and len(self.running) + len(self.loading) < self._max_num_seqs

    def _missing_pages(self, request: Request, match: PrefixMatch) -> int:
        """Return how many more free pages are needed to admit the request with its cached prefix `match`.

        The count includes some spare pages for running requests to grow into. Zero or less means that there
        are enough pages.
        """
        # Leave a spare page for each running request ahead of this one, so that their growth does not preempt
        # it at once.
        spare = sum(not r.hold_for_transfer and r.sort_key < request.sort_key for r in self.running)
        return self._kv_cache.num_pages_needed(request, match) + spare - self._kv_cache.pages.available

    def _fits(self, request: Request, match: PrefixMatch) -> bool:
        return self._can_run_another() and self._missing_pages(request, match) <= 0

    def _preemptible_by(self, request: Request) -> list[Request]:
        """Return the running requests that `request` may preempt: those with a less urgent priority."""
        return [r for r in self.running if r.priority > request.priority]

    def _preemption_would_help(self, request: Request, match: PrefixMatch) -> bool:
        victims = self._preemptible_by(request)
        return bool(victims) and self._missing_pages(request, match) <= sum(len(r.pages) for r in victims)

    def _assign_token_budget(self, ready: list[Request]) -> dict[Request, int]:
        """Divide one step's token budget among the requests, and return each one's token count.

        Decoding requests come first. Then, for each priority from the most urgent, up to half of what is left
        goes to the oldest prompt, and the rest to the prompts with the fewest tokens to go, so that neither
        long nor short prompts starve. A request that gets no tokens is left out of the result.
        """
        num_scheduled_tokens: dict[Request, int] = {}
        budget = self._token_budget

        def assign(request: Request, max_tokens: int) -> None:
            nonlocal budget
            assigned = num_scheduled_tokens.get(request, 0)
            remaining = self._kv_cache.max_chunk_end(request) - request.num_computed_tokens - assigned
            if extra := min(max_tokens, budget, remaining):
                num_scheduled_tokens[request] = assigned + extra
                request.last_scheduled_step = self._steps
                budget -= extra

        def distance(request: Request) -> int:
            # A short request may be waiting for a long one to reach a branch point, so count only that far.
            return min(request.branch_points, default=request.num_tokens) - request.num_computed_tokens

        prompts = []
        for request in ready:
            if request.num_tokens - request.num_computed_tokens == 1:
                assign(request, 1)
            else:
                prompts.append(request)
        for _, group in groupby(prompts, key=attrgetter("priority")):
            equals = list(group)
            assign(equals[0], (budget + 1) // 2)
            for request in sorted(equals, key=distance):
                assign(request, budget)
        return num_scheduled_tokens
