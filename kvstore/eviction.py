"""Decides which KV blocks a cache tier (host memory or disk) keeps within its byte budget.

It tracks only sizes and scores, and holds no data.

The policy is frequency with decay. Each use adds its weight to an entry's value, and all values halve as new
bytes come in. The entry with the lowest value is evicted first. A tie evicts the block later in its prompt.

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
    """Describes one cached item, such as a KV block, to the eviction policy. It holds no data.

    `name` is the item's kind and hash, `size` its bytes, `depth` the number of blocks before it in its
    prompt, and `weight` the log2 of how much one use counts toward keeping it.
    """

    name: bytes
    size: int
    depth: int  # How many blocks come before it in its prefix.
    weight: float  # The base-2 logarithm of what a use adds to its value, so 0 is one ordinary use.

    @property
    def header(self) -> FrameHeader:
        return FrameHeader.named(self.name, self.size)


def weight_of_use(tokens: int, priority: int, useful_share: float = 1) -> float:
    """Return how much one use of a prefix of `tokens` tokens counts toward keeping its KV blocks cached.

    The result is for `Entry.weight`: the log2 of the cost to recompute the prefix, per stored byte. A longer
    prefix and a more urgent request (a lower `priority`) weigh more. Each step of priority doubles or halves
    the cost, but only between -2 and 2. `useful_share` is the fraction of the stored bytes that are KV
    blocks, as opposed to a checkpoint of recurrent state.
    """
    urgency = max(-_MAX_PRIORITY_DOUBLINGS, min(_MAX_PRIORITY_DOUBLINGS, -priority))
    return math.log2((1 + tokens / _DOUBLE_COST_TOKENS) * useful_share) + urgency


def charged_bytes(size: int) -> int:
    """Return how many bytes of a cache's budget an item of `size` bytes takes.

    That is the first multiple of 4 KiB above `size`, so an item of exactly 4 KiB takes 8 KiB.
    """
    return (size // _GRAIN + 1) * _GRAIN


@dataclass(slots=True)
class _Stats:
    size: int
    depth: int
    score: float  # The log2 of the entry's value, plus the clock. In this form decay leaves it unchanged.


class EvictionPolicy:
    """Chooses which KV blocks one cache tier (memory or disk) admits and evicts, within `budget` bytes.

    A budget of 0 admits nothing. The policy only keeps the accounts: the caller stores and deletes the data.
    """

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
        """Return the `Entry` of the cached block `name`, with `weight` set to the log2 of its current value.

        The value is the block's weighted use count after decay. The lowest value is evicted first.
        """
        stats = self._stats[name]
        return Entry(name, stats.size, stats.depth, stats.score - self._clock)

    def admit(self, entries: Iterable[Entry], *, is_copy: bool = False) -> tuple[list[Entry], list[bytes]]:
        """Count one use of each KV block in `entries`, add the new ones, and evict to stay within budget.

        Return the new entries that the caller should store, and the names of the stored blocks that it should
        delete. A new block that is itself evicted at once is in neither list.

        `is_copy` means that the blocks are only being moved between store nodes. Blocks that are already
        tracked then get no extra use, and no use count decays.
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
        """Evict the lowest-valued entries until the budget is met, and return their names."""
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
