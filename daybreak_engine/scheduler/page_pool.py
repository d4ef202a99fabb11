"""Keeps the free lists, reference counts and cache keys of KV pages and state slots.

Pages and slots are only numbers here. Their memory belongs to the runner.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

# Called with each key that a pool gains (True) or loses (False).
Listener = Callable[[bytes, bool], None]


class PagePool:
    """Allocates reference-counted KV pages, and maps block keys (prefix hashes) to the pages that store them.

    A page that no request uses keeps its blocks cached until its space is needed. Each page lists the keys of
    its full blocks in order. A key hashes all the preceding tokens too, so if a page has a block, the page's
    earlier blocks belong to the same prefix.
    """

    def __init__(self, size: int, listener: Listener) -> None:
        self.size = size
        self._listener = listener
        self._holds: dict[int, int] = {}
        self._empty: list[int] = []
        self._untouched = 0  # Pages from this number on have never been used, and cost no memory yet.
        # Cached pages that no request holds, in LRU order.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._keys: dict[int, list[bytes]] = {}
        self._pages: dict[bytes, tuple[int, ...]] = {}
        self._stamps: dict[int, int] = {}
        self.pins = 0  # The calls of `pin` that `unpin` has not undone.

    @property
    def held(self) -> int:
        """The number of pages that are in use by at least one request."""
        return len(self._holds)

    @property
    def available(self) -> int:
        """The number of pages that can be allocated, including cached ones that would be evicted."""
        return len(self._empty) + self.size - self._untouched + len(self._idle)

    def is_held(self, page: int) -> bool:
        return page in self._holds

    def find(self, key: bytes) -> int | None:
        """Return a page that holds the block with this key, or None."""
        pages = self._pages.get(key)
        return pages[0] if pages else None

    def keys(self) -> list[bytes]:
        return list(self._pages)

    def allocate(self) -> int:
        """Allocate an empty page with a reference count of 1, and return its number.

        A freed page that caches nothing is preferred, then a page that has never been used. Failing both, the
        least recently used cached page that no request holds is evicted. `available` must not be 0.
        """
        if self._empty:
            page = self._empty.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._holds[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Add a reference to a page, which protects it from eviction."""
        self._idle.pop(page, None)
        self._holds[page] = self._holds.get(page, 0) + 1

    def release(self, page: int) -> None:
        """Drop a reference to a page. At zero references, the page becomes evictable or free."""
        self._holds[page] -= 1
        if self._holds[page]:
            return
        del self._holds[page]
        keys = self._keys.get(page)
        if keys and len(self._pages[keys[-1]]) == 1:
            self._idle[page] = None
            return
        # The page caches nothing, or only duplicates of another page's blocks. Free it, and count that other
        # page as recently used instead.
        self._forget(page)
        self._empty.append(page)
        if keys and (twin := self._pages[keys[-1]][0]) in self._idle:
            self._idle.move_to_end(twin)

    def record(self, page: int, key: bytes) -> None:
        """Add the page's next full block to the prefix cache, under the block hash `key`."""
        self._keys.setdefault(page, []).append(key)
        others = self._pages.get(key, ())
        self._pages[key] = (*others, page)
        if not others:
            self._listener(key, True)

    def pin(self, pages: Sequence[int]) -> None:
        """Keep allocated pages from being reused until `unpin`, even if their request frees them."""
        self.pins += 1
        for page in pages:
            self._holds[page] += 1

    def unpin(self, pages: Sequence[int]) -> None:
        self.pins -= 1
        for page in reversed(pages):
            self.release(page)

    def locate(self, key: bytes) -> tuple[int, int, int] | None:
        """Return a cached block's page, its index in that page and the page's stamp, or None on a miss.

        Any thread may call this. The stamp changes before the page is reused, so a copy of the block is good
        if the answer is the same before and after it.
        """
        while (page := self.find(key)) is not None:
            stamp, keys = self._stamps.get(page, 1), self._keys.get(page, ())
            if key in keys:
                return page, keys.index(key), stamp
        return None

    def _forget(self, page: int) -> None:
        """Remove a page's blocks from the cache."""
        for key in self._keys.get(page, ()):
            if others := tuple(other for other in self._pages[key] if other != page):
                self._pages[key] = others
            else:
                del self._pages[key]
                self._listener(key, False)
        if self._keys.pop(page, None):
            self._stamps[page] = self._stamps.get(page, 1) + 1


class StateCheckpoint(NamedTuple):
    """Records which slot holds a cached checkpoint of recurrent state. No two checkpoints share a stamp."""

    slot: int
    stamp: int


class SlotPool:
    """Allocates the slots that hold requests' recurrent state.

    A slot that no request is using may cache a state checkpoint: a copy of the recurrent state at the end of
    some prefix. Checkpoints are evicted when a slot is needed.
    """

    def __init__(self, size: int, listener: Listener) -> None:
        self.size = size
        self._listener = listener
        self._empty = list(reversed(range(size)))
        self._state_checkpoints: OrderedDict[bytes, StateCheckpoint] = OrderedDict()  # In eviction order.
        self._stamps = count(1)
        self._pinned: dict[int, bool] = {}  # Whether each pinned slot has been released meanwhile.

    @property
    def available(self) -> int:
        """The number of slots that can be allocated, including those of evictable state checkpoints."""
        return len(self._empty) + len(self._state_checkpoints)

    def has(self, key: bytes) -> bool:
        return key in self._state_checkpoints

    def keys(self) -> list[bytes]:
        return list(self._state_checkpoints)

    def use(self, key: bytes) -> int:
        """Return the slot of the state checkpoint with this key, and mark it most recently used."""
        self._state_checkpoints.move_to_end(key)
        return self._state_checkpoints[key].slot

    def allocate(self) -> int:
        if not self._empty:
            self.drop(next(iter(self._state_checkpoints)))
        return self._empty.pop()

    def release(self, slot: int) -> None:
        if slot in self._pinned:
            self._pinned[slot] = True
        else:
            self._empty.append(slot)

    def pin(self, slot: int) -> None:
        """Keep an allocated slot from being reused until `unpin`, even if its request releases it."""
        self._pinned[slot] = False

    def unpin(self, slot: int) -> None:
        if self._pinned.pop(slot):
            self._empty.append(slot)

    def record(self, slot: int, key: bytes, goes_first: bool = False) -> None:
        """Keep the recurrent state in an allocated `slot` as a cached checkpoint, under the block hash `key`.

        The slot must hold the state at the end of that block. The pool takes the slot back, so the caller
        must neither use nor release it afterwards. With `goes_first`, this checkpoint is the next to be
        evicted.
        """
        self._state_checkpoints[key] = StateCheckpoint(slot, next(self._stamps))
        self._state_checkpoints.move_to_end(key, last=not goes_first)
        self._listener(key, True)

    def drop(self, key: bytes) -> None:
        """Evict the state checkpoint with this key, if it is cached."""
        if state_checkpoint := self._state_checkpoints.pop(key, None):
            self._empty.append(state_checkpoint.slot)
            self._listener(key, False)

    def locate(self, key: bytes) -> StateCheckpoint | None:
        """Return the checkpoint for the block hash `key`, or None on a miss. Any thread may call this.

        A copy of its slot is good if the answer is the same before and after it.
        """
        return self._state_checkpoints.get(key)
