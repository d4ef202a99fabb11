"""Caches KV blocks in host memory and on disk, for a worker's KV offloading or inside a store node.

Blocks are written through to both tiers, and each tier evicts by its own budget. So eviction never has to
wait for a copy, and when the process crashes, the disk loses only the blocks that were being written.
"""

import asyncio
import concurrent.futures
import contextlib
import errno
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from daybreak.v1.admin_pb2 import StatusResponse
from daybreak_core.host.resources import memory_limit
from daybreak_core.settings import Settings
from kvstore.client import Frames
from kvstore.disk import DiskTier
from kvstore.eviction import Entry, EvictionPolicy, charged_bytes
from kvstore.fetch import KVSource, gather_frames
from kvstore.frame import FrameError, FrameHeader

logger = logging.getLogger(__name__)

# The largest default budgets. A small host or a full disk gives less.
DEFAULT_DISK_BYTES, DEFAULT_STORE_MEMORY_BYTES = 64 << 30, 1 << 30
FREE_SPACE_POLL_SECONDS = 10.0
# For this long after a failed write, further failures are not logged, and a full disk's budget stays lowered.
DISK_TROUBLE_SECONDS = 60.0
# A disk that takes longer than this over one file is not used until it has finished that file.
DISK_TIMEOUT_SECONDS = 5.0
_READERS = 8


def store_memory_bytes(settings: Settings) -> int:
    """Return how many bytes of host memory a KV store service may fill with cached blocks.

    That is --kv-store-memory-bytes, or by default the lesser of 1 GiB and half of the process's memory limit.
    """
    return settings.kv_store_memory_bytes or min(DEFAULT_STORE_MEMORY_BYTES, memory_limit() // 2)


class Tiers:
    """Caches KV blocks in host memory and optionally on disk. Each of the two tiers evicts separately.

    Create it with `open`. Use it on the event loop, except that any thread may call `has` and `read`.
    """

    def __init__(
        self, memory_bytes: int, disk: DiskTier | None, disk_policy: EvictionPolicy, files: dict[bytes, int]
    ) -> None:
        self.disk = disk
        # Called with each frame name that the two tiers together gain (True) or lose (False).
        self.listener: Callable[[bytes, bool], None] = lambda name, present: None
        # The policies also count the frames that are still being fetched.
        self._memory_policy, self._disk_policy = EvictionPolicy(memory_bytes), disk_policy
        self._payloads: dict[bytes, bytes] = {}
        self._files = files  # The frames on disk: each one's depth, by name.
        self._arriving: dict[bytes, asyncio.Future[None]] = {}
        self._hits = Counter[str]()
        self._loop = asyncio.get_running_loop()
        # A single writer, so that evicted files are deleted before their space is used again.
        self._writer = ThreadPoolExecutor(1, "disk")
        self._readers = ThreadPoolExecutor(_READERS, "disk")
        self._overdue: Future[Any] | None = None
        self._disk_has_trouble = False

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, memory_bytes: int, folder: Path | None, disk_bytes: int | None
    ) -> AsyncIterator["Tiers"]:
        """Open a KV cache of `memory_bytes` in host memory and, if `folder` is given, `disk_bytes` on disk.

        A `memory_bytes` of 0 means no memory tier. If `disk_bytes` is None or 0, the disk's budget is half of
        the space that the cache could take, but no less than it already holds and at most 64 GiB, and grows
        with the free space. `folder` is locked while the context is open. Blocks that are already in it are
        kept, except that those beyond the budget are deleted.
        """
        disk = await asyncio.to_thread(DiskTier, folder) if folder else None
        try:
            found = await asyncio.to_thread(_index, disk, disk_bytes) if disk else (EvictionPolicy(0), {})
            tiers = cls(memory_bytes, disk, *found)
            growing = asyncio.create_task(tiers._follow_free_space(disk)) if disk and not disk_bytes else None
            try:
                yield tiers
            finally:
                if growing:
                    growing.cancel()
                written = asyncio.wrap_future(tiers._writer.submit(lambda: None))
                # Finish writing before the folder is unlocked.
                await asyncio.wait([written], timeout=DISK_TIMEOUT_SECONDS)
        finally:
            if disk:
                disk.close()

    @property
    def exist(self) -> bool:
        """Whether a memory tier or a disk tier is configured."""
        return bool(self._memory_policy.budget or self.disk)

    def has(self, name: bytes) -> bool:
        return name in self._payloads or name in self._files

    def has_in_lowest_tier(self, name: bytes) -> bool:
        """Return whether the KV block `name` is on disk, or in memory if there is no disk tier."""
        return name in (self._files if self.disk else self._payloads)

    def is_in_memory(self, header: FrameHeader) -> bool:
        return header.name in self._payloads

    def names(self) -> set[bytes]:
        return self._payloads.keys() | self._files.keys()

    def entry(self, name: bytes) -> Entry:
        return (self._disk_policy if name in self._files else self._memory_policy).entry(name)

    def counters(self) -> StatusResponse:
        status = StatusResponse()
        if self._memory_policy.budget:
            status.kv_memory_bytes, status.kv_hits_memory = self._memory_policy.used, self._hits["memory"]
        if self.disk:
            status.kv_disk_bytes, status.kv_hits_disk = self._disk_policy.used, self._hits["disk"]
        if self.exist:
            status.kv_entries = len(self._files) + sum(name not in self._files for name in self._payloads)
        return status

    def read(self, header: FrameHeader, is_hit: bool) -> bytes | None:
        """Return a KV block's bytes from memory or disk, or None on a miss, damage or a disk timeout.

        This may block. A damaged file is deleted, and after a timeout the disk is skipped until that read
        ends. `is_hit` says whether to count the read as a cache hit. A read does not count as a use for
        eviction: only `keep` does that.
        """
        name = header.name
        if (payload := self._payloads.get(name)) is not None:
            self._hits["memory"] += is_hit
            return payload
        if self.disk is None or (depth := self._files.get(name)) is None or self._disk_hangs:
            return None
        reading = self._readers.submit(self.disk.read, name, depth)
        if not concurrent.futures.wait([reading], DISK_TIMEOUT_SECONDS).done:
            self._on_disk_timeout(self.disk, reading)
            return None
        try:
            payload = reading.result()
        except (OSError, FrameError) as error:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._discard_file, name, error)
            return None
        self._hits["disk"] += is_hit
        return payload

    async def stream(self, headers: Sequence[FrameHeader], is_hit: bool = True) -> Frames:
        """Yield (header, payload) for each cached KV block in `headers`, stopping at the first miss.

        A block whose size differs from its header's counts as a miss. Disk reads run on a thread. `is_hit`
        says whether to count the reads as cache hits.
        """
        for header in headers:
            if self.is_in_memory(header):
                payload = self.read(header, is_hit)
            else:
                payload = await asyncio.to_thread(self.read, header, is_hit)
            if payload is None or header.size not in (None, len(payload)):
                return
            yield header, payload

    async def keep(self, entries: Sequence[Entry], source: KVSource, *, is_copy: bool = False) -> bool:
        """Cache the KV blocks `entries`, reading the missing ones from `source`.

        Only blocks that a tier's eviction policy admits are read, and other blocks are evicted first to make
        room for them. Return whether all the admitted blocks arrived, even if writing them to disk failed.
        Every block counts as used, unless `is_copy` says that the blocks are only being moved between store
        nodes.
        """
        # Wait for other calls that are fetching some of these frames, because they may yet fail.
        while others := {self._arriving[e.name] for e in entries if e.name in self._arriving}:
            await asyncio.wait(others)
        now = time.time_ns()
        to_memory, evicted = self._memory_policy.admit(entries, is_copy=is_copy)
        self._drop_payloads(evicted)
        to_disk, evicted = self._disk_policy.admit(() if self._disk_hangs else entries, is_copy=is_copy)
        self._drop_files(evicted)
        if self.disk and not is_copy and not self._disk_hangs:
            used = [(e.name, self._files[e.name]) for e in entries if e.name in self._files]
            self._writer.submit(self.disk.touch, used, now)
        names = {entry.name for entry in to_memory + to_disk}
        missing = {entry.name: entry for entry in entries if entry.name in names}
        arrival = self._loop.create_future()
        self._arriving |= dict.fromkeys(names, arrival)
        own = KVSource("the other tier", partial(self.stream, is_hit=False), distance=-1)
        headers = [entry.header for entry in missing.values()]
        sources = [[own, source] if self.has(name) else [source] for name in missing]
        try:
            async with contextlib.aclosing(gather_frames(headers, sources)) as frames:
                async for header, payload in frames:
                    await self._put(missing.pop(header.name), bytes(payload), now)
        finally:
            for name in names:
                del self._arriving[name]
                if name not in self._payloads:
                    self._memory_policy.forget(name)
                if name not in self._files:
                    self._disk_policy.forget(name)
            arrival.set_result(None)
        return not missing

    def drop(self, names: Sequence[bytes]) -> None:
        """Delete the named KV blocks from memory and from disk."""
        self._drop_payloads(names)
        self._drop_files(names)

    async def _put(self, entry: Entry, payload: bytes, now: int) -> None:
        """Store a fetched KV block in memory and on disk, wherever the eviction policy still lists it.

        Either policy may have evicted the block during the fetch. `now` is the time of use in nanoseconds.
        """
        name = entry.name
        if name in self._memory_policy:
            self._payloads[name] = payload
            self.listener(name, True)
        if self.disk and name in self._disk_policy and name not in self._files and not self._disk_hangs:
            writing = self._writer.submit(self.disk.write, entry, payload, now)
            try:
                async with asyncio.timeout(DISK_TIMEOUT_SECONDS):
                    await asyncio.wrap_future(writing)
                if name in self._disk_policy:
                    self._files[name] = entry.depth
                    self.listener(name, True)
            except TimeoutError:
                self._on_disk_timeout(self.disk, self._writer.submit(lambda: None))
            except OSError as error:
                self._on_failed_write(self.disk, error)
            finally:
                if name not in self._files:
                    self._writer.submit(self.disk.remove, [(name, entry.depth)])

    def _drop_payloads(self, names: Iterable[bytes]) -> None:
        for name in names:
            self._memory_policy.forget(name)
            if self._payloads.pop(name, None) is not None and name not in self._files:
                self.listener(name, False)

    def _drop_files(self, names: Iterable[bytes]) -> None:
        files = []
        for name in names:
            self._disk_policy.forget(name)
            if (depth := self._files.pop(name, None)) is not None:
                files.append((name, depth))
                if name not in self._payloads:
                    self.listener(name, False)
        if self.disk and files:
            self._writer.submit(self.disk.remove, files)

    def _discard_file(self, name: bytes, error: Exception) -> None:
        if name in self._files:  # If not, it was evicted during the read.
            logger.warning("Dropping the file of %s, which is damaged or gone: %s.", name.hex(), error)
            self._drop_files([name])

    @property
    def _disk_hangs(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _on_disk_timeout(self, disk: DiskTier, work: Future[Any]) -> None:
        """Stop using the disk until the overdue `work` has finished."""
        if not self._disk_hangs:
            logger.warning("%s does not answer. It is left alone until it does.", disk.folder)
            self._overdue = work

    async def _follow_free_space(self, disk: DiskTier) -> None:
        """Poll the disk's free space, and raise the disk cache's budget as it grows, until cancelled."""
        while True:
            await asyncio.sleep(FREE_SPACE_POLL_SECONDS)
            with contextlib.suppress(OSError):
                free = await asyncio.wrap_future(self._readers.submit(disk.free_bytes))
                # Arriving frames count as used, but are not written yet.
                if not self._disk_has_trouble and not self._arriving:
                    self._disk_policy.budget = max(
                        self._disk_policy.budget, _default_budget(self._disk_policy.used, free)
                    )

    def _on_failed_write(self, disk: DiskTier, error: OSError) -> None:
        """Log a failed write. If the disk is full, shrink its budget for a while."""
        if self._disk_has_trouble:
            return
        logger.warning(
            "Cannot write in %s (%s). Blocks that it lacks are computed.", disk.folder, error.strerror
        )
        self._disk_has_trouble, budget = True, self._disk_policy.budget
        # Evict a tenth, so that new frames can still replace old ones.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self._disk_policy.budget = (
                sum(charged_bytes(self._disk_policy.entry(name).size) for name in self._files) * 9 // 10
            )
            self._drop_files(self._disk_policy.trim())

        def try_again() -> None:
            self._disk_has_trouble, self._disk_policy.budget = False, budget

        self._loop.call_later(DISK_TROUBLE_SECONDS, try_again)


def _default_budget(held: int, free: int) -> int:
    """Return the disk cache's default size, given the bytes that it holds and the disk's free bytes.

    The size is half of their sum, at least `held`, and at most `DEFAULT_DISK_BYTES`.
    """
    return min(DEFAULT_DISK_BYTES, max(held, (held + free) // 2))


def _index(disk: DiskTier, budget: int | None) -> tuple[EvictionPolicy, dict[bytes, int]]:
    """Rebuild the disk cache's eviction policy at start-up from the KV block files on disk.

    Return the policy, and a map from each block's name to its index in its prompt. The files' last uses are
    replayed in order. The files of one prefix have the same time of use, so the end of the prefix is still
    evicted first. Files beyond the budget are deleted.
    """
    found = sorted(disk.scan(), key=itemgetter(0))
    held = sum(charged_bytes(entry.size) for _, entry in found)
    policy = EvictionPolicy(budget or _default_budget(held, disk.free_bytes()))
    for _, use in groupby(found, key=itemgetter(0)):
        policy.admit(entry for _, entry in use)
    disk.remove((entry.name, entry.depth) for _, entry in found if entry.name not in policy)
    files = {entry.name: entry.depth for _, entry in found if entry.name in policy}
    if evicted := len(found) - len(files):
        limit = "--kv-disk-bytes" if budget else f"the default limit of {DEFAULT_DISK_BYTES >> 30} GiB"
        logger.warning("Removed %d frames from %s to meet %s.", evicted, disk.folder, limit)
    message = "%s holds %d frames in %.1f of %.1f GB."
    logger.info(message, disk.folder, len(files), policy.used / 1e9, policy.budget / 1e9)
    return policy, files
