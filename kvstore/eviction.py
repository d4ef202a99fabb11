"""What one tier keeps within its budget, and what goes first. Only numbers, no data.

Each use adds its worth to an entry's value, and values halve as new bytes come in. A use always covers
a chain from its start, so no block is ever worth less than those after it. Among equals the deepest goes
first. A chain therefore loses its tail before its head, even where each node holds only some of it.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from kvstore.frame import Label

# So many halvings pass while new entries fill the tier once.
HALVINGS_PER_BUDGET = 4
# A file system's block. It also bounds the number of entries, and so the index.
_GRAIN = 4096
# At about this length, attention doubles what a token costs to compute.
_DOUBLE_COST_TOKENS = 8192
_MOST_PRIORITY_DOUBLINGS = 2


@dataclass(frozen=True, slots=True)
class Entry:
    name: bytes
    size: int
    depth: int  # How many blocks come before it in its chain.
    worth: float  # As a power of two, so 0 is one ordinary use.

    @property
    def label(self) -> Label:
        return Label.named(self.name, self.size)


def worth_of_use(tokens: int, priority: int, useful_share: float = 1) -> float:
    """What recomputing a chain would cost for each byte, of which `useful_share` grow with its tokens."""
    urgency = max(-_MOST_PRIORITY_DOUBLINGS, min(_MOST_PRIORITY_DOUBLINGS, -priority))
    return math.log2((1 + tokens / _DOUBLE_COST_TOKENS) * useful_share) + urgency


def room_for(size: int) -> int:
    return (size // _GRAIN + 1) * _GRAIN


@dataclass(slots=True)
class _Account:
    size: int
    depth: int
    score: float  # The value's logarithm plus the clock, so that it changes only when it is used.


class Ledger:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._clock = 0.0  # Halvings so far.
        self._accounts: dict[bytes, _Account] = {}
        # A score here may be out of date, and is then corrected when it comes to the top.
        self._heap: list[tuple[float, int, bytes]] = []

    def __contains__(self, name: bytes) -> bool:
        return name in self._accounts

    def entry(self, name: bytes) -> Entry:
        account = self._accounts[name]
        return Entry(name, account.size, account.depth, account.score - self._clock)

    def offer(self, entries: Iterable[Entry], *, is_copy: bool = False) -> tuple[list[Entry], list[bytes]]:
        """The new entries that get room, and the old ones that lose it. A copy counts as no use."""
        if not self.budget:
            return [], []
        new: dict[bytes, Entry] = {}
        for entry in entries:
            score = self._clock + entry.worth
            if (account := self._accounts.get(entry.name)) is None:
                new[entry.name] = entry
                self._accounts[entry.name] = _Account(entry.size, entry.depth, score)
                heapq.heappush(self._heap, (score, -entry.depth, entry.name))
                self.used += room_for(entry.size)
            elif not is_copy:
                low, high = sorted((account.score, score))
                account.score = high + math.log2(1 + 2 ** (low - high))
        if not is_copy:
            arrived = sum(room_for(entry.size) for entry in new.values())
            self._clock += HALVINGS_PER_BUDGET * min(1, arrived / self.budget)
        evicted = [name for name in self.trim() if not new.pop(name, None)]
        return list(new.values()), evicted

    def trim(self) -> list[bytes]:
        """Evict until the budget is met."""
        evicted = []
        while self.used > self.budget:
            score, _, name = heapq.heappop(self._heap)
            if (account := self._accounts.get(name)) is None:
                continue
            if account.score != score:
                heapq.heappush(self._heap, (account.score, -account.depth, name))
            else:
                self.forget(name)
                evicted.append(name)
        return evicted

    def forget(self, name: bytes) -> None:
        if account := self._accounts.pop(name, None):
            self.used -= room_for(account.size)
        if len(self._heap) > 2 * len(self._accounts) + 1024:
            self._heap = [(kept.score, -kept.depth, name) for name, kept in self._accounts.items()]
            heapq.heapify(self._heap)
