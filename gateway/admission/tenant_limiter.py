"""Bounds on what one tenant's open requests hold in the gateway, from their first byte to their last.

Admission counts only choices. This also counts requests that are arriving, being tokenized, or left unread.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from daybreak_core.cancellation import run_cancellable
from daybreak_core.host.resources import executor_threads
from gateway.admission.tenants import Tenant
from gateway.errors import OverloadedError

# Of one tenant's bodies, how many bytes may be here. Only a large one is refused for that.
HELD_BYTES, LARGE_BYTES = 2**30, 2**16
# The threads that one tenant may use at once. Large bodies and images get a third of them.
THREADS = executor_threads() // 2
# The grammars that one tenant may have compiling at once.
MAX_COMPILATIONS = 2
# The host names that it may have being resolved at once. A look-up only waits, so it has a thread apart.
MAX_LOOKUPS = 8

# Threads start on demand. The pool is far larger than one tenant's share, so tenants do not queue for it.
_EXECUTOR = ThreadPoolExecutor(64 * (THREADS + MAX_LOOKUPS), "request")

T = TypeVar("T")


@dataclass
class _Holdings:
    """What one tenant's requests hold. It lives while a request is open or a thread still works for one."""

    visits: int = 0
    size: int = 0
    large_work: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(max(THREADS // 3, 1)))
    small_work: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(THREADS - THREADS // 3))
    compilations: asyncio.Semaphore = field(default_factory=partial(asyncio.Semaphore, MAX_COMPILATIONS))
    lookups: asyncio.Semaphore = field(default_factory=partial(asyncio.Semaphore, MAX_LOOKUPS))
    # The event loop refers to tasks only weakly.
    tasks: set[asyncio.Task[object]] = field(default_factory=set)


class Visit:
    """One open request."""

    def __init__(self, tenant: Tenant, holdings: _Holdings) -> None:
        self.tenant = tenant
        self.size = 0
        # The one that an admin asks for, whatever the split.
        self.revision = ""
        # Held while a grammar compiles, so that one tenant cannot occupy every compiler process.
        self.compilations = holdings.compilations
        self._holdings = holdings

    @property
    def is_large(self) -> bool:
        return self.size > LARGE_BYTES

    def grow(self, size: int) -> None:
        self.size += size
        self._holdings.size += size
        if self.is_large and self._holdings.size > HELD_BYTES:
            raise _refusal("large bodies")

    async def run(self, work: Callable[[], T], *, is_large: bool = False) -> T:
        """Run `work` in one of the tenant's threads. `is_large` marks heavy work that a small body asks for.

        Cancelling this call returns at once, and stops the work at its next `raise_if_cancelled`. Until the
        work has stopped, its thread still counts against the tenant.
        """
        holdings = self._holdings
        return await self._run(
            work, holdings.large_work if is_large or self.is_large else holdings.small_work
        )

    async def look_up(self, resolve: Callable[[], T]) -> T:
        """Like `run`, for a blocking DNS look-up, so that slow ones do not hold up tokenizing."""
        return await self._run(resolve, self._holdings.lookups)

    async def _run(self, work: Callable[[], T], threads: asyncio.Semaphore) -> T:
        holdings = self._holdings

        async def run_in_turn() -> T:
            async with threads:
                return await run_cancellable(work, _EXECUTOR)

        task = asyncio.create_task(run_in_turn())
        holdings.tasks.add(task)
        task.add_done_callback(holdings.tasks.remove)
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()
            del task  # Its exception refers to this frame. The cycle would keep the request's memory.


class Lobby:
    def __init__(self, limit: Callable[[], int]) -> None:
        """`limit` is how many requests each tenant may have open."""
        self._limit = limit
        self._holdings: WeakValueDictionary[str, _Holdings] = WeakValueDictionary()

    @contextlib.contextmanager
    def visit(self, tenant: Tenant) -> Iterator[Visit]:
        holdings = self._holdings.get(tenant.name) or self._holdings.setdefault(tenant.name, _Holdings())
        if holdings.visits >= self._limit():
            raise _refusal("requests")
        visit = Visit(tenant, holdings)
        holdings.visits += 1
        try:
            yield visit
        finally:
            holdings.visits -= 1
            holdings.size -= visit.size


def _refusal(what: str) -> OverloadedError:
    return OverloadedError(f"This tenant has too many {what} open here. Try again in 1 s.", "overloaded", 1)
