"""Decides who holds state and who computes. It knows neither tensors nor the network.

One rule covers prompts, replies and recomputation: each running sequence's `computed` chases its
`length`, and a step shares out a budget of tokens.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable
from itertools import count, groupby
from operator import attrgetter

from daybreak_engine.scheduler.kv_cache_manager import Match, StateCache
from daybreak_engine.scheduler.request import Sequence, Stage
from kvstore.keys import BLOCK_TOKENS

# How many sequences that do not fit may be passed over in search of one that does.
_MAX_PASSED = 16
# Once in this many steps, the oldest sequence that has had none of them is made as urgent as any.
PATIENCE_STEPS = 256
_RANK = attrgetter("rank")


class Scheduler:
    def __init__(
        self, cache: StateCache, max_num_seqs: int, token_budget: int, on_admit: Callable[[Sequence], None]
    ) -> None:
        self._cache = cache
        self._max_num_seqs = max_num_seqs
        self._token_budget = token_budget
        self._on_admit = on_admit
        self._arrivals = count()
        self._steps = 0
        # Each is in order of rank.
        self.waiting: list[Sequence] = []
        self.loading: list[Sequence] = []
        self.running: list[Sequence] = []
        self.parked: list[Sequence] = []
        self._queues = {
            Stage.WAITING: self.waiting,
            Stage.LOADING: self.loading,
            Stage.RUNNING: self.running,
            Stage.PARKED: self.parked,
        }
        # Matching is linear in the prompt, so admission is tried after a change, not at every step.
        self._changed = False
        self.preemptions = 0
        self.cached_tokens = 0

    @property
    def has_work(self) -> bool:
        return (self._changed and bool(self.waiting)) or any(not s.missing_images() for s in self.running)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, sequence.last_step = next(self._arrivals), self._steps
        self.move(sequence, Stage.WAITING)

    def move(self, sequence: Sequence, stage: Stage) -> None:
        if sequence.stage in self._queues:
            self._queues[sequence.stage].remove(sequence)
        sequence.stage, sequence.in_flight = stage, None
        if stage in self._queues:
            insort(self._queues[stage], sequence, key=_RANK)
        if stage in (Stage.NEW, Stage.WAITING, Stage.DONE):
            self._cache.detach(sequence)
        if not any(self._queues.values()):
            self._cache.audit()
        self._changed = True

    def note_progress(self, sequence: Sequence) -> None:
        """Once it passes a branch, those who wait for the shared blocks can start."""
        if passed := {branch for branch in sequence.branches if branch <= sequence.blocks * BLOCK_TOKENS}:
            sequence.branches -= passed
            self._changed = True

    def schedule(self, depth: int = 1) -> dict[Sequence, int]:
        """The next step: how many tokens each sequence computes. `depth` steps share the sequences."""
        self._steps += 1
        if self._steps % PATIENCE_STEPS == 0:
            self._relieve_starvation()
        self._grow()
        if self._changed:
            self._changed = False
            self._admit()
        able = [s for s in self.running if not s.missing_images()]
        return self._share_budget([s for s in able if not s.in_flight][: -(-len(able) // depth)])

    def _relieve_starvation(self) -> None:
        present = self.waiting + self.running
        best = min((s.priority for s in present), default=0)
        starved = [s for s in present if s.priority > best and self._steps - s.last_step >= PATIENCE_STEPS]
        if starved:
            oldest = min(starved, key=attrgetter("arrival"))
            oldest.priority = best
            self._queues[oldest.stage].sort(key=_RANK)
            self._changed = True

    def _grow(self) -> None:
        for sequence in [s for s in self.running if self._cache.is_short(s)]:
            while sequence.stage is Stage.RUNNING and self._cache.is_short(sequence):
                if self._cache.pages.available:
                    self._cache.grow(sequence)
                else:
                    self._preempt_last()

    def _preempt_last(self) -> None:
        self.preemptions += 1
        self.move(self.running[-1], Stage.WAITING)

    def _admit(self) -> None:
        passed = 0
        for sequence in self._in_fair_order():
            if not self._has_seat() and not self._outranked_by(sequence):
                return
            match = self._cache.match(sequence)
            if self._follows(sequence, match):
                continue
            while not self._fits(sequence, match) and self._gains_by_preempting(sequence, match):
                self._preempt_last()
                match = self._cache.match(sequence)
            if self._fits(sequence, match):
                self._start(sequence, match)
                continue
            # Others may pass it only while it would not fit even without those that came after it.
            later = [s for s in self.running + self.loading if s.rank > sequence.rank]
            passed += 1
            if passed > _MAX_PASSED or self._shortfall(sequence, match) <= sum(len(s.pages) for s in later):
                return

    def _in_fair_order(self) -> list[Sequence]:
        """Among equal priorities, each seat is for the tenant that would then have least for its share."""
        if len({s.tenant for s in self.waiting}) < 2:
            return list(self.waiting)
        seats = Counter(s.tenant for s in self.running + self.loading)
        turns = {}
        for sequence in self.waiting:
            turns[sequence] = sequence.priority, seats[sequence.tenant] / sequence.share
            seats[sequence.tenant] += 1
        return sorted(self.waiting, key=turns.__getitem__)

    def _start(self, sequence: Sequence, match: Match) -> None:
        self._cache.attach(sequence, match)
        self.move(sequence, Stage.LOADING if sequence.load else Stage.RUNNING)
        if not sequence.load and sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            self.cached_tokens += sequence.cached_tokens
        sequence.load = False
        self._on_admit(sequence)

    def _follows(self, sequence: Sequence, match: Match) -> bool:
        """Whether it should wait, because another sequence is about to produce blocks that it needs."""
        limit = len(sequence.chain.keys) if sequence.load else sequence.reusable_blocks
        if match.blocks == limit:
            return False
        for leader in self.running + self.loading:
            shared = min(limit, sequence.chain.shared_blocks(leader.chain))
            if leader.priority <= sequence.priority and shared > max(match.blocks, leader.blocks):
                leader.branches.add(shared * BLOCK_TOKENS)
                return True
        return False

    def _has_seat(self) -> bool:
        slots = self._cache.slots
        has_slot = slots.available > 0 or not slots.size
        return has_slot and len(self.running) + len(self.loading) < self._max_num_seqs

    def _shortfall(self, sequence: Sequence, match: Match) -> int:
        # A spare page for each reply ahead of it keeps a newcomer from being preempted at once.
        spare = sum(not s.park and s.rank < sequence.rank for s in self.running)
        return self._cache.pages_needed(sequence, match) + spare - self._cache.pages.available

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        return self._has_seat() and self._shortfall(sequence, match) <= 0

    def _outranked_by(self, sequence: Sequence) -> list[Sequence]:
        return [s for s in self.running if s.priority > sequence.priority]

    def _gains_by_preempting(self, sequence: Sequence, match: Match) -> bool:
        victims = self._outranked_by(sequence)
        return bool(victims) and self._shortfall(sequence, match) <= sum(len(s.pages) for s in victims)

    def _share_budget(self, ready: list[Sequence]) -> dict[Sequence, int]:
        """Replies first. Then half to the oldest prompt and the rest to the shortest, so none starves."""
        shares: dict[Sequence, int] = {}
        budget = self._token_budget

        def give(sequence: Sequence, most: int) -> None:
            nonlocal budget
            share = shares.get(sequence, 0)
            if extra := min(most, budget, self._cache.chunk_limit(sequence) - sequence.computed - share):
                shares[sequence] = share + extra
                sequence.last_step = self._steps
                budget -= extra

        def distance(sequence: Sequence) -> int:
            # A short request may be waiting at a branch of a long one.
            return min(sequence.branches, default=sequence.length) - sequence.computed

        prompts = []
        for sequence in ready:
            if sequence.length - sequence.computed == 1:
                give(sequence, 1)
            else:
                prompts.append(sequence)
        for _, group in groupby(prompts, key=attrgetter("priority")):
            equals = list(group)
            give(equals[0], (budget + 1) // 2)
            for sequence in sorted(equals, key=distance):
                give(sequence, budget)
        return shares
