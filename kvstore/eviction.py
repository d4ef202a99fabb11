"""Decides which frames a tier keeps within its byte budget.

It tracks only sizes and scores, and holds no data.

The policy is frequency with decay. Each use adds its weight to an entry's value, and all values halve as new
bytes come in. The entry with the lowest value is evicted first, and among equals the deepest in its prefix.

A use always covers a prefix from its first block, so no block has a lower value than those after it. A prefix
therefore loses its end before its start, even where each store node holds only some of its blocks.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from kvstore.frame import FrameHeader

# Values halve this many times while new entries fill the tier once.
HALVINGS_PER_BUDGET = 4
# Sizes are rounded up to a file system's block. That also bounds the number of entries, and so the index.
_GRAIN = 4096
# At about this length, attention doubles what a token costs to compute.
_DOUBLE_COST_TOKENS = 8192
_MAX_PRIORITY_DOUBLINGS = 2


@dataclass(frozen=True, slots=True)
class Entry:
    """Describes a frame for a tier's eviction policy: its name, payload size, depth and weight."""

    name: bytes
    size: int
    depth: int  # How many blocks come before it in its prefix.
    weight: float  # The base-2 logarithm of what a use adds to its value, so 0 is one ordinary use.

    @property
    def header(self) -> FrameHeader:
        return FrameHeader.named(self.name, self.size)


def weight_of_use(tokens: int, priority: int, useful_share: float = 1) -> float:
    """Return the `Entry.weight` for one use of a prefix: the log2 of its cost to recompute, per stored byte.

    A longer prefix and a more urgent request weigh more. `useful_share` is the fraction of the stored bytes
    that are KV blocks, as opposed to a checkpoint of recurrent state.
    """
    urgency = max(-_MAX_PRIORITY_DOUBLINGS, min(_MAX_PRIORITY_DOUBLINGS, -priority))
    return math.log2((1 + tokens / _DOUBLE_COST_TOKENS) * useful_share) + urgency


def charged_bytes(size: int) -> int:
    """Return the bytes that a payload of this size counts against a tier's budget."""
    return (size // _GRAIN + 1) * _GRAIN


@dataclass(slots=True)
class _Stats:
    size: int
    depth: int
    score: float  # The log2 of the entry's value, plus the clock. In this form decay leaves it unchanged.


class EvictionPolicy:
    """Tracks the entries of one tier, and chooses which to admit and evict to stay within `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._clock = 0.0  # How many times values have halved so far.
        self._stats: dict[bytes, _Stats] = {}
        # A min-heap by score. A stale score is corrected when it reaches the top.
        self._heap: list[tuple[float, int, bytes]] = []

    def __contains__(self, name: bytes) -> bool:
        return name in self._stats

    def entry(self, name: bytes) -> Entry:
        """Return a tracked entry, with the log2 of its current value as its weight."""
        stats = self._stats[name]
        return Entry(name, stats.size, stats.depth, stats.score - self._clock)

    def admit(self, entries: Iterable[Entry], *, is_copy: bool = False) -> tuple[list[Entry], list[bytes]]:
        """Record a use of `entries`.

        Return the new entries that were admitted, and the names of old ones evicted.

        With `is_copy`, the entries are being rebalanced: those already here gain no value, and no value
        decays.
        """
        if not self.budget:
            return [], []
        new: dict[bytes, Entry] = {}
        for entry in entries:
            score = self._clock + entry.weight
            if (stats := self._stats.get(entry.name)) is None:
                new[entry.name] = entry
                self._stats[entry.name] = _Stats(entry.size, entry.depth, score)
                heapq.heappush(self._heap, (score, -entry.depth, entry.name))
                self.used += charged_bytes(entry.size)
            elif not is_copy:
                low, high = sorted((stats.score, score))
                stats.score = high + math.log2(1 + 2 ** (low - high))
        if not is_copy:
            arrived = sum(charged_bytes(entry.size) for entry in new.values())
            self._clock += HALVINGS_PER_BUDGET * min(1, arrived / self.budget)
        evicted = [name for name in self.trim() if not new.pop(name, None)]
        return list(new.values()), evicted

    def trim(self) -> list[bytes]:
        """Evict entries until the budget is met, and return their names."""
        evicted = []
        while self.used > self.budget:
            score, _, name = heapq.heappop(self._heap)
            if (stats := self._stats.get(name)) is None:
                continue
            if stats.score != score:
                heapq.heappush(self._heap, (stats.score, -stats.depth, name))
            else:
                self.forget(name)
                evicted.append(name)
        return evicted

    def forget(self, name: bytes) -> None:
        """Stop tracking an entry, if it is tracked, and free its bytes."""
        if stats := self._stats.pop(name, None):
            self.used -= charged_bytes(stats.size)
        if len(self._heap) > 2 * len(self._stats) + 1024:
            self._heap = [(kept.score, -kept.depth, name) for name, kept in self._stats.items()]
            heapq.heapify(self._heap)
