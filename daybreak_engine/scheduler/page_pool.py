"""Who holds which page and slot, and what the idle ones still contain. No tensors, only numbers."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

# Told of each key that a pool gains (True) or loses (False).
Listener = Callable[[bytes, bool], None]


class PagePool:
    """Counted pages. One that nobody holds keeps its blocks until the space is needed.

    A page lists the keys of its finished blocks in order. Keys are chained, so a page that has a
    block also has the right blocks before it.
    """

    def __init__(self, size: int, listener: Listener) -> None:
        self.size = size
        self._listener = listener
        self._holds: dict[int, int] = {}
        self._empty: list[int] = []
        self._untouched = 0  # Pages from here on were never used, and cost no memory yet.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and unheld, the oldest first.
        self._keys: dict[int, list[bytes]] = {}
        self._pages: dict[bytes, tuple[int, ...]] = {}

    @property
    def held(self) -> int:
        return len(self._holds)

    @property
    def available(self) -> int:
        return len(self._empty) + self.size - self._untouched + len(self._idle)

    def is_held(self, page: int) -> bool:
        return page in self._holds

    def find(self, key: bytes) -> int | None:
        pages = self._pages.get(key)
        return pages[0] if pages else None

    def keys(self) -> list[bytes]:
        return list(self._pages)

    def allocate(self) -> int:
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
        self._idle.pop(page, None)
        self._holds[page] = self._holds.get(page, 0) + 1

    def release(self, page: int) -> None:
        self._holds[page] -= 1
        if self._holds[page]:
            return
        del self._holds[page]
        keys = self._keys.get(page)
        if keys and len(self._pages[keys[-1]]) == 1:
            self._idle[page] = None
            return
        # It has nothing, or nothing that another page lacks. That page counts as used in its place.
        self._forget(page)
        self._empty.append(page)
        if keys and (twin := self._pages[keys[-1]][0]) in self._idle:
            self._idle.move_to_end(twin)

    def record(self, page: int, key: bytes) -> None:
        """The page's next block is finished."""
        self._keys.setdefault(page, []).append(key)
        others = self._pages.get(key, ())
        self._pages[key] = (*others, page)
        if not others:
            self._listener(key, True)

    def read(self, key: bytes, copy: Callable[[int, int], bytes]) -> bytes | None:
        """`copy(page, block)` of the key's block, from any thread.

        It takes no hold, which would mean waiting for the engine's step. A page loses its list of
        keys before it is reused, so a copy is good if the same list is still there afterwards.
        """
        while (page := self.find(key)) is not None:
            keys = self._keys.get(page)
            if keys and key in keys:
                data = copy(page, keys.index(key))
                if self._keys.get(page) is keys:
                    return data
        return None

    def _forget(self, page: int) -> None:
        for key in self._keys.get(page, ()):
            if others := tuple(other for other in self._pages[key] if other != page):
                self._pages[key] = others
            else:
                del self._pages[key]
                self._listener(key, False)
        self._keys.pop(page, None)


@dataclass(frozen=True, eq=False)
class _Snapshot:
    slot: int


class SlotPool:
    """Slots for live sequences. Those that are left over keep snapshots, and give way when needed."""

    def __init__(self, size: int, listener: Listener) -> None:
        self.size = size
        self._listener = listener
        self._empty = list(reversed(range(size)))
        self._snapshots: OrderedDict[bytes, _Snapshot] = OrderedDict()  # The oldest first.

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._snapshots)

    def has(self, key: bytes) -> bool:
        return key in self._snapshots

    def keys(self) -> list[bytes]:
        return list(self._snapshots)

    def use(self, key: bytes) -> int:
        """The snapshot's slot. It becomes the last to give way."""
        self._snapshots.move_to_end(key)
        return self._snapshots[key].slot

    def allocate(self) -> int:
        if not self._empty:
            self.drop(next(iter(self._snapshots)))
        return self._empty.pop()

    def release(self, slot: int) -> None:
        self._empty.append(slot)

    def record(self, slot: int, key: bytes, goes_first: bool = False) -> None:
        """An allocated slot becomes the snapshot of the state after the key's block."""
        self._snapshots[key] = _Snapshot(slot)
        self._snapshots.move_to_end(key, last=not goes_first)
        self._listener(key, True)

    def drop(self, key: bytes) -> None:
        if snapshot := self._snapshots.pop(key, None):
            self._empty.append(snapshot.slot)
            self._listener(key, False)

    def read(self, key: bytes, copy: Callable[[int], bytes]) -> bytes | None:
        """`copy(slot)` of the key's snapshot, from any thread. See `PagePool.read`."""
        snapshot = self._snapshots.get(key)
        if snapshot is None:
            return None
        data = copy(snapshot.slot)
        return data if self._snapshots.get(key) is snapshot else None
