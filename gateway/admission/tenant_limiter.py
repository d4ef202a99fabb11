"""Limits the memory and threads that one tenant's open requests use in the gateway.

A request is open from the first byte of its body to the last byte of its reply. Unlike the queue, which
counts only sequences, these limits also cover requests that are being uploaded or tokenized, or whose replies
are left unread. A gateway's API servers count requests and bytes together, and divide the threads.
"""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Self, TypeVar
from weakref import WeakValueDictionary

from daybreak_core.cancellation import run_cancellable
from daybreak_core.host.resources import executor_threads
from gateway.admission.tenants import Tenant
from gateway.api_servers.counts import OpenCount, local_count
from gateway.errors import OverloadedError

# A request of over LARGE_BYTES is rejected if its tenant's open requests hold over MAX_HELD_BYTES in all.
MAX_HELD_BYTES, LARGE_BYTES = 2**30, 2**16
# The threads that one tenant may use at once. Large bodies and images get a third of them.
THREADS = executor_threads() // 2
# The grammars that one tenant may have compiling at once.
MAX_COMPILATIONS = 2
# The DNS look-ups that one tenant may run at once. They only wait, so they do not count toward THREADS.
MAX_LOOKUPS = 8

# Threads start on demand. The pool is far larger than one tenant's share, so tenants do not queue for it.
_EXECUTOR = ThreadPoolExecutor(64 * (THREADS + MAX_LOOKUPS), "request")

T = TypeVar("T")


class _TenantResources:
    """Tracks the open requests, bytes and threads that one tenant is using in this gateway.

    The object lives as long as the tenant has an open request, or a thread is still working for the tenant.
    """

    def __init__(self, name: str, open_count: OpenCount, num_processes: int) -> None:
        self.open_requests, self.size = open_count(f"requests {name}"), open_count(f"bytes {name}")
        self.tasks: set[asyncio.Task[object]] = set()  # The event loop refers to tasks only weakly.
        self._num_processes = num_processes

    # Most requests need no semaphore, so each is created at its first use.
    @cached_property
    def large_work(self) -> asyncio.Semaphore:
        return self._part_of(THREADS // 3)

    @cached_property
    def small_work(self) -> asyncio.Semaphore:
        return self._part_of(THREADS - THREADS // 3)

    @cached_property
    def compilations(self) -> asyncio.Semaphore:
        return self._part_of(MAX_COMPILATIONS)

    @cached_property
    def lookups(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(MAX_LOOKUPS)

    def _part_of(self, limit: int) -> asyncio.Semaphore:
        """Return a semaphore for this process's part of a limit on work that uses the host's cores."""
        return asyncio.Semaphore(max(math.ceil(limit / self._num_processes), 1))

    def on_task_done(self, task: asyncio.Task[object]) -> None:
        """Remove a finished task from `tasks`.

        As the task's done callback, this bound method keeps the object alive. So the tenant's thread limits
        are not reset while a cancelled request's thread is still running.
        """
        self.tasks.remove(task)


class TenantPermit:
    """Runs one request's blocking work within its tenant's thread limits, and counts the request's bytes.

    The request counts as open from the permit's construction until `close`, which a `with` block calls.
    """

    def __init__(self, tenant: Tenant, resources: _TenantResources) -> None:
        self.tenant = tenant
        self.size = 0
        self._resources = resources
        resources.open_requests.add(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Take the request and its bytes off the tenant's totals. Call this once."""
        self._resources.open_requests.add(-1)
        self._resources.size.add(-self.size)

    @property
    def num_open_requests(self) -> int:
        """The number of the tenant's open requests, including this one."""
        return self._resources.open_requests.total

    @property
    def compilations(self) -> asyncio.Semaphore:
        """The semaphore to hold while a grammar compiles, so that a tenant cannot occupy every compiler."""
        return self._resources.compilations

    @property
    def is_large(self) -> bool:
        """Whether the request holds so many bytes that parsing or tokenizing it needs a thread."""
        return self.size > LARGE_BYTES

    def grow(self, size: int) -> None:
        """Add `size` bytes to the memory that is counted for this request and for its tenant.

        Raises OverloadedError if the request is large and the tenant's total is over MAX_HELD_BYTES. The
        bytes stay counted even then, until the request ends.
        """
        self.size += size
        self._resources.size.add(size)
        if self.is_large and self._resources.size.total > MAX_HELD_BYTES:
            raise too_many_open("large bodies")

    async def run(self, work: Callable[[], T], *, is_large: bool = False) -> T:
        """Run `work` in a thread, waiting first if the tenant is at its thread limit, and return the result.

        Large requests have a separate, lower limit. Pass `is_large` to apply that limit to heavy work for a
        request whose body is small. Cancelling this call returns at once, and stops the work when it next
        calls `raise_if_cancelled`. Until the work has stopped, its thread still counts against the tenant.
        """
        resources = self._resources
        return await self._run(
            work, resources.large_work if is_large or self.is_large else resources.small_work
        )

    async def run_if_large(self, work: Callable[[], T]) -> T:
        """Run `work` in one of the tenant's threads if the request is large, and otherwise inline."""
        return await self.run(work) if self.is_large else work()

    async def look_up(self, resolve: Callable[[], T]) -> T:
        """Run a blocking DNS look-up in a thread, under a separate limit so that it delays no tokenizing."""
        return await self._run(resolve, self._resources.lookups)

    async def _run(self, work: Callable[[], T], threads: asyncio.Semaphore) -> T:
        resources = self._resources

        async def run_when_free() -> T:
            async with threads:
                return await run_cancellable(work, _EXECUTOR)

        task = asyncio.create_task(run_when_free())
        resources.tasks.add(task)
        task.add_done_callback(resources.on_task_done)
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()
            del task  # Its exception refers to this frame, and that cycle would keep the request in memory.


class TenantLimiter:
    """Counts each tenant's open requests, and limits the memory and threads that they use in the gateway."""

    def __init__(self, open_count: OpenCount = local_count, num_processes: int = 1) -> None:
        self._open_count, self._num_processes = open_count, num_processes
        self._resources: WeakValueDictionary[str, _TenantResources] = WeakValueDictionary()

    def permit(self, tenant: Tenant) -> TenantPermit:
        """Count one more open request of the tenant, and return its permit. This rejects nothing."""
        if (resources := self._resources.get(name := tenant.name)) is None:
            resources = self._resources[name] = _TenantResources(name, self._open_count, self._num_processes)
        return TenantPermit(tenant, resources)


def too_many_open(what: str) -> OverloadedError:
    """Return the error that rejects a request because its tenant has too many of `what` open."""
    return OverloadedError(f"This tenant has too many {what} open here. Try again in 1 s.", "overloaded", 1)
