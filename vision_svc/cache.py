"""Caches image embeddings in memory, so that requests with the same image share one encoding."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass

Key = tuple[str, bytes, bytes]  # The tenant, the image's digest and the cache salt.
Embeddings = list[bytes]  # Little-endian float32 rows, in the pieces in which they were encoded.


@dataclass(eq=False)
class _Entry:
    task: asyncio.Task[Embeddings]
    holders: int = 0
    size: int = 0


class EmbeddingCache:
    """Keeps image embeddings, finished or still being computed, in an LRU cache of `budget_bytes`.

    An entry is never evicted while a caller pins it with `hold`, so pinned entries may exceed the budget.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self._size = 0
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # In LRU order.

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def begin(self, key: Key, encode: Callable[[], Coroutine[None, None, Embeddings]]) -> None:
        """Add a cache entry for the image `key`, and start `encode()` in the background to fill it.

        The caller must pin the entry with `hold` before the caller's next `await`.
        """

        async def run() -> Embeddings:
            embeddings = await encode()
            entry.size = sum(map(len, embeddings))
            self._size += entry.size
            self._trim()
            return embeddings

        self._entries[key] = entry = _Entry(asyncio.create_task(run()))

    @contextlib.contextmanager
    def hold(self, key: Key) -> Iterator[asyncio.Future[Embeddings]]:
        """Pin an image's cache entry against eviction during the context, and yield its embeddings' future.

        When the last pin is released, an entry that is unfinished is cancelled and removed, and so is a
        failed one.
        """
        entry = self._entries[key]
        entry.holders += 1
        try:
            yield asyncio.shield(entry.task)
        finally:
            entry.holders -= 1
            self._entries.move_to_end(key)
            if not entry.holders and not entry.size:
                entry.task.cancel()
                del self._entries[key]
            self._trim()

    def _trim(self) -> None:
        while self._size > self._budget:
            key = next((key for key, entry in self._entries.items() if not entry.holders), None)
            if key is None:
                return
            self._size -= self._entries.pop(key).size
