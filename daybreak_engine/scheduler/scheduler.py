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

Steps may still be in flight meanwhile, so a request continues from its `next_position`. With asynchronous
scheduling, that includes a request whose next input token is still being sampled: it runs ahead. A request
does not run ahead if that token is sure to be its last on this engine, or if another request would have to be
preempted for it.

The scheduler uses neither tensors nor the network.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from itertools import count, groupby
from operator import attrgetter
from typing import NamedTuple

from daybreak_engine.scheduler.kv_cache_manager import KVCacheManager, PrefixMatch
from daybreak_engine.scheduler.request import Request, RequestStatus
from kvstore.keys import BLOCK_TOKENS

# How many waiting requests that do not fit may be skipped in search of one that does.
_MAX_SKIPPED = 16
# Every this many steps, the oldest request that ran in none of them is raised to the most urgent priority
# that any request has.
AGING_STEPS = 256
# In a pipeline, a prompt is cut into a chunk for each stage, but not into shorter chunks than this.
MIN_PIPELINE_CHUNK_TOKENS = 64
_SORT_KEY = attrgetter("sort_key")


class Schedule(NamedTuple):
    """Lists the requests of one step."""

    number: int  # The scheduler's step count.
    decoding: list[Request]  # Each computes its last token.
    prefilling: dict[Request, int]  # Each computes this many tokens.
    too_long: list[Request]  # These have outgrown the whole KV cache, and the engine must finish them.


class Scheduler:
    """Keeps a queue of requests for each status, and chooses the requests and token counts of each step.

    `token_budget` is the most tokens in one step. `on_admit(request)` is called each time that a waiting
    request gets its pages, including after a preemption. `depth` is the number of pipeline stages, and
    `runs_ahead` turns asynchronous scheduling on.
    """

    def __init__(
        self,
        kv_cache_manager: KVCacheManager,
        max_num_seqs: int,
        token_budget: int,
        on_admit: Callable[[Request], None],
        depth: int,
        runs_ahead: bool,
    ) -> None:
        self._kv_cache = kv_cache_manager
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget
        self._on_admit = on_admit
        self._depth, self._runs_ahead = depth, runs_ahead
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._freed_rows: list[int] = []  # The rows that the runner still takes to be in use.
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
        request.sort_key = request.priority, next(self._arrival_indices)
        request.last_scheduled_step = self._steps
        self.set_status(request, RequestStatus.WAITING)

    def set_status(self, request: Request, status: RequestStatus) -> None:
        """Change a request's status, and move the request to the matching queue.

        A request has a row of the persistent batch while it is RUNNING. When it stops running, its results
        from any steps in flight are discarded. Its pages are freed if the new status is NEW, WAITING or
        FINISHED. If this leaves every queue empty, the KV cache is checked for leaked pages and slots, and a
        leak raises RuntimeError.
        """
        old_queue, new_queue = self._queues.get(request.status), self._queues.get(status)
        if old_queue is not None:
            del old_queue[bisect_left(old_queue, request.sort_key, key=_SORT_KEY)]
        if old_queue is self.running:
            self._free_rows.append(request.row)
            if request.num_sent_pages:
                self._freed_rows.append(request.row)
            request.num_in_flight_tokens = request.num_sent_pages = 0
            request.last_discarded_step = self._steps
        request.status = status
        if new_queue is not None:
            insort(new_queue, request, key=_SORT_KEY)
        if new_queue is self.running:
            request.row = self._free_rows.pop()
        if status in (RequestStatus.NEW, RequestStatus.WAITING, RequestStatus.FINISHED):
            self._kv_cache.free(request)
        if not any(self._queues.values()):
            self._kv_cache.check_no_leaks()
        self._changed = True

    def take_freed_rows(self) -> list[int]:
        """Return the rows of the persistent batch that requests have left since the last call."""
        rows, self._freed_rows = self._freed_rows, []
        return rows

    def retry_admission(self) -> None:
        """Have the next `schedule` try again to admit the waiting requests, because there may be room now."""
        self._changed = True

    def on_progress(self, request: Request) -> None:
        """Have the next `schedule` retry admission if `request` has just cached a prefix that others need.

        The ends of such prefixes are the request's `branch_points`, and those that it has reached are
        removed. The engine calls this whenever a request has computed or loaded more blocks.
        """
        num_cached_tokens = request.num_full_blocks * BLOCK_TOKENS
        if passed := {point for point in request.branch_points if point <= num_cached_tokens}:
            request.branch_points -= passed
            self._changed = True

    def schedule(self) -> Schedule:
        """Admit and preempt requests, and return the requests and token counts of the next step.

        The result leaves out running requests that must wait for a step in flight, that lack image
        embeddings, or for which the step has no room. In a pipeline, a step takes at most 1 / `depth` of the
        running requests as decoding ones, rounded up, so that every stage has work.
        """
        if self._steps % AGING_STEPS == AGING_STEPS - 1:
            self._age_starved_request()
        without_page = self._allocate_for_running()
        if self._changed:
            self._changed = False
            self._admit_waiting()
        # Counted only now, so that a request that was preempted above and admitted again keeps this step.
        self._steps += 1
        decoding, prompts = [], []
        for request in self.running:
            behind = request.num_tokens - request.num_computed_tokens - request.num_in_flight_tokens
            if request in without_page or (request.images and request.missing_images()):
                continue
            if behind > 1:
                prompts.append(request)
            elif behind == 1 or (behind == 0 and self._can_run_ahead(request)):
                decoding.append(request)
        del decoding[min(self._token_budget, -(-len(self.running) // self._depth)) :]
        for request in decoding:
            request.last_scheduled_step = self._steps
        prefilling = self._assign_chunks(prompts, self._token_budget - len(decoding)) if prompts else {}
        too_long = [request for request in without_page if request.num_tokens > self._kv_cache.capacity]
        return Schedule(self._steps, decoding, prefilling, too_long)

    def _can_run_ahead(self, request: Request) -> bool:
        """Return whether a request may get a step for the token that its step in flight is sampling."""
        return (
            self._runs_ahead and request.num_tokens + 1 < request.max_length and not request.hold_for_transfer
        )

    def _age_starved_request(self) -> None:
        """Raise the priority of one starved request, so that low-priority requests eventually run.

        Of the requests that have not run for AGING_STEPS steps, and are less urgent than some waiting or
        running request, the oldest gets the most urgent priority present. It keeps that priority until it
        ends.
        """
        present = self.waiting + self.running
        best = min((r.priority for r in present), default=0)
        starved = [
            r for r in present if r.priority > best and self._steps + 1 - r.last_scheduled_step >= AGING_STEPS
        ]
        if starved:
            oldest = min(starved, key=lambda request: request.sort_key[1])
            oldest.priority, oldest.sort_key = best, (best, oldest.sort_key[1])
            self._queues[oldest.status].sort(key=_SORT_KEY)
            self._changed = True

    def _allocate_for_running(self) -> set[Request]:
        """Give running requests pages for their next tokens, and preempt requests if none is free.

        Return the running requests that are left without a page, and so cannot be in this step.
        """
        cache, without_page = self._kv_cache, set()
        for request in cache.lacking_pages(self.running):
            behind = request.num_tokens - request.next_position
            if behind > 0 and request.num_tokens <= cache.capacity:
                while request.status is RequestStatus.RUNNING and not cache.pages.available:
                    self._preempt_last()
            if request.status is not RequestStatus.RUNNING:
                continue
            if cache.pages.available and (behind > 0 or (behind == 0 and self._can_run_ahead(request))):
                cache.append_page(request)
            else:
                without_page.add(request)
        return without_page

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
            if not self._can_run_another() and not self._can_preempt(request):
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
        first_missing = request.key_chain.keys[match.blocks]
        for leader in self.running + self.loading:
            keys = leader.key_chain.keys
            if len(keys) <= match.blocks or keys[match.blocks] != first_missing:
                continue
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
        if not self._can_run_another():
            return False
        # The spare pages need counting only when the cache is nearly full.
        surplus = self._kv_cache.pages.available - self._kv_cache.num_pages_needed(request, match)
        return surplus >= len(self.running) or self._missing_pages(request, match) <= 0

    def _can_preempt(self, request: Request) -> bool:
        """Return whether a request with a less urgent priority than that of `request` is running."""
        return bool(self.running) and self.running[-1].priority > request.priority

    def _preemption_would_help(self, request: Request, match: PrefixMatch) -> bool:
        victims = (r for r in self.running if r.priority > request.priority)
        return self._can_preempt(request) and (
            self._missing_pages(request, match) <= sum(len(r.pages) for r in victims)
        )

    def _assign_chunks(self, prompts: list[Request], budget: int) -> dict[Request, int]:
        """Divide `budget` tokens among the requests that are prefilling, and return each one's token count.

        For each priority from the most urgent, up to half of what is left goes to the oldest prompt, and the
        rest to the prompts with the fewest tokens to go, so that neither long nor short prompts starve. A
        request that gets no tokens is left out of the result.
        """
        chunks: dict[Request, int] = {}

        def assign(request: Request, max_tokens: int) -> None:
            nonlocal budget
            longest = self._kv_cache.max_chunk_end(request) - request.next_position
            if self._depth > 1:  # The chunks follow each other down the pipeline, so that its stages overlap.
                share = -(-min(request.num_tokens, self._token_budget) // self._depth)
                longest = min(longest, max(share, MIN_PIPELINE_CHUNK_TOKENS))
            assigned = chunks.get(request, 0)
            if extra := min(max_tokens, budget, longest - assigned):
                chunks[request] = assigned + extra
                request.last_scheduled_step = self._steps
                budget -= extra

        def distance(request: Request) -> int:
            # A short request may be waiting for a long one to reach a branch point, so count only that far.
            return min(request.branch_points, default=request.num_tokens) - request.next_position

        for _, group in groupby(prompts, key=attrgetter("priority")):
            equals = list(group)
            assign(equals[0], (budget + 1) // 2)
            for request in sorted(equals, key=distance):
                if budget:
                    assign(request, budget)
        return chunks
