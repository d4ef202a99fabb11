"""Host memory (warm) and a disk (cold), behind a worker's pages or inside a store node.

Frames are written through to both, and each tier evicts by its own budget. So eviction never has to
wait for a copy, and a crash loses only what was on its way.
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
from kvstore.disk import Disk
from kvstore.eviction import Entry, Ledger, room_for
from kvstore.fetch import Frames, Source, gather
from kvstore.frame import FrameError, Label

logger = logging.getLogger(__name__)

# The most that the tiers take with no flag. A small or full host gives them less.
DEFAULT_DISK_BYTES, DEFAULT_STORE_MEMORY_BYTES = 64 << 30, 1 << 30
FREE_SPACE_POLL_SECONDS = 10.0
# For this long after a failed write, no other is logged, and a full disk's budget stays lowered.
DISK_TROUBLE_SECONDS = 60.0
# A disk that takes longer over one file is left alone until it has finished that one.
DISK_PATIENCE_SECONDS = 5.0
_READERS = 8


def store_memory_bytes(settings: Settings) -> int:
    """Return the size of a store node's memory tier."""
    return settings.kv_store_memory_bytes or min(DEFAULT_STORE_MEMORY_BYTES, memory_limit() // 2)


class Tiers:
    """It belongs to the event loop, but `has` and `read` may be called from any thread."""

    def __init__(self, memory_bytes: int, disk: Disk | None, cold: Ledger, files: dict[bytes, int]) -> None:
        self.disk = disk
        # Told of each name that the tiers together gain or lose.
        self.listener: Callable[[bytes, bool], None] = lambda name, present: None
        # A ledger also counts what is on its way.
        self._warm, self._cold = Ledger(memory_bytes), cold
        self._payloads: dict[bytes, bytes] = {}
        self._files = files  # Their depths, by name.
        self._arriving: dict[bytes, asyncio.Future[None]] = {}
        self._hits = Counter[str]()
        self._loop = asyncio.get_running_loop()
        # One thread, so that files are removed before their room is used again.
        self._writer = ThreadPoolExecutor(1, "disk")
        self._readers = ThreadPoolExecutor(_READERS, "disk")
        self._overdue: Future[Any] | None = None
        self._disk_has_trouble = False

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, memory_bytes: int, folder: Path | None, disk_bytes: int | None
    ) -> AsyncIterator["Tiers"]:
        disk = await asyncio.to_thread(Disk, folder) if folder else None
        try:
            found = await asyncio.to_thread(_index, disk, disk_bytes) if disk else (Ledger(0), {})
            tiers = cls(memory_bytes, disk, *found)
            growing = asyncio.create_task(tiers._follow_free_space(disk)) if disk and not disk_bytes else None
            try:
                yield tiers
            finally:
                if growing:
                    growing.cancel()
                written = asyncio.wrap_future(tiers._writer.submit(lambda: None))
                await asyncio.wait([written], timeout=DISK_PATIENCE_SECONDS)  # Before the lock goes.
        finally:
            if disk:
                disk.close()

    @property
    def exist(self) -> bool:
        return bool(self._warm.budget or self.disk)

    def has(self, name: bytes) -> bool:
        return name in self._payloads or name in self._files

    def has_at_bottom(self, name: bytes) -> bool:
        return name in (self._files if self.disk else self._payloads)

    def is_in_memory(self, label: Label) -> bool:
        return label.name in self._payloads

    def names(self) -> set[bytes]:
        return self._payloads.keys() | self._files.keys()

    def entry(self, name: bytes) -> Entry:
        return (self._cold if name in self._files else self._warm).entry(name)

    def counters(self) -> StatusResponse:
        status = StatusResponse()
        if self._warm.budget:
            status.kv_memory_bytes, status.kv_hits_memory = self._warm.used, self._hits["memory"]
        if self.disk:
            status.kv_disk_bytes, status.kv_hits_disk = self._cold.used, self._hits["disk"]
        if self.exist:
            status.kv_entries = len(self._files) + sum(name not in self._files for name in self._payloads)
        return status

    def read(self, label: Label, is_hit: bool) -> bytes | None:
        name = label.name
        if (payload := self._payloads.get(name)) is not None:
            self._hits["memory"] += is_hit
            return payload
        if self.disk is None or (depth := self._files.get(name)) is None or self._disk_hangs:
            return None
        reading = self._readers.submit(self.disk.read, name, depth)
        if not concurrent.futures.wait([reading], DISK_PATIENCE_SECONDS).done:
            self._note_overdue(self.disk, reading)
            return None
        try:
            payload = reading.result()
        except (OSError, FrameError) as error:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._discard_file, name, error)
            return None
        self._hits["disk"] += is_hit
        return payload

    async def stream(self, labels: Sequence[Label], is_hit: bool = True) -> Frames:
        """A `Reader`."""
        for label in labels:
            if self.is_in_memory(label):
                payload = self.read(label, is_hit)
            else:
                payload = await asyncio.to_thread(self.read, label, is_hit)
            if payload is None or label.size not in (None, len(payload)):
                return
            yield label, payload

    async def keep(self, entries: Sequence[Entry], source: Source, *, is_copy: bool = False) -> bool:
        """Count a use of the entries, and read those that are new and worth their room.

        Returns whether all of those arrived.
        """
        # Whoever is bringing some of them may yet fail.
        while others := {self._arriving[e.name] for e in entries if e.name in self._arriving}:
            await asyncio.wait(others)
        now = time.time_ns()
        to_memory, evicted = self._warm.offer(entries, is_copy=is_copy)
        self._drop_payloads(evicted)
        to_disk, evicted = self._cold.offer(() if self._disk_hangs else entries, is_copy=is_copy)
        self._drop_files(evicted)
        if self.disk and not is_copy and not self._disk_hangs:
            used = [(e.name, self._files[e.name]) for e in entries if e.name in self._files]
            self._writer.submit(self.disk.touch, used, now)
        names = {entry.name for entry in to_memory + to_disk}
        missing = {entry.name: entry for entry in entries if entry.name in names}
        arrival = self._loop.create_future()
        self._arriving |= dict.fromkeys(names, arrival)
        own = Source("the other tier", partial(self.stream, is_hit=False), distance=-1)
        labels = [entry.label for entry in missing.values()]
        sources = [[own, source] if self.has(name) else [source] for name in missing]
        try:
            async with contextlib.aclosing(gather(labels, sources)) as frames:
                async for label, payload in frames:
                    await self._put(missing.pop(label.name), bytes(payload), now)
        finally:
            for name in names:
                del self._arriving[name]
                if name not in self._payloads:
                    self._warm.forget(name)
                if name not in self._files:
                    self._cold.forget(name)
            arrival.set_result(None)
        return not missing

    def drop(self, names: Sequence[bytes]) -> None:
        self._drop_payloads(names)
        self._drop_files(names)

    async def _put(self, entry: Entry, payload: bytes, now: int) -> None:
        """Either ledger may have evicted it on its way."""
        name = entry.name
        if name in self._warm:
            self._payloads[name] = payload
            self.listener(name, True)
        if self.disk and name in self._cold and name not in self._files and not self._disk_hangs:
            writing = self._writer.submit(self.disk.write, entry, payload, now)
            try:
                async with asyncio.timeout(DISK_PATIENCE_SECONDS):
                    await asyncio.wrap_future(writing)
                if name in self._cold:
                    self._files[name] = entry.depth
                    self.listener(name, True)
            except TimeoutError:
                self._note_overdue(self.disk, self._writer.submit(lambda: None))
            except OSError as error:
                self._note_failed_write(self.disk, error)
            finally:
                if name not in self._files:
                    self._writer.submit(self.disk.remove, [(name, entry.depth)])

    def _drop_payloads(self, names: Iterable[bytes]) -> None:
        for name in names:
            self._warm.forget(name)
            if self._payloads.pop(name, None) is not None and name not in self._files:
                self.listener(name, False)

    def _drop_files(self, names: Iterable[bytes]) -> None:
        files = []
        for name in names:
            self._cold.forget(name)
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

    def _note_overdue(self, disk: Disk, work: Future[Any]) -> None:
        if not self._disk_hangs:
            logger.warning("%s does not answer. It is left alone until it does.", disk.folder)
            self._overdue = work

    async def _follow_free_space(self, disk: Disk) -> None:
        """Raise the default budget when room is made on the disk."""
        while True:
            await asyncio.sleep(FREE_SPACE_POLL_SECONDS)
            with contextlib.suppress(OSError):
                free = await asyncio.wrap_future(self._readers.submit(disk.free_bytes))
                if not self._disk_has_trouble and not self._arriving:  # Those are counted, but not written.
                    self._cold.budget = max(self._cold.budget, _default_budget(self._cold.used, free))

    def _note_failed_write(self, disk: Disk, error: OSError) -> None:
        if self._disk_has_trouble:
            return
        logger.warning(
            "Cannot write in %s (%s). Blocks that it lacks are computed.", disk.folder, error.strerror
        )
        self._disk_has_trouble, budget = True, self._cold.budget
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # New blocks can still take the place of old ones.
            self._cold.budget = sum(room_for(self._cold.entry(name).size) for name in self._files) * 9 // 10
            self._drop_files(self._cold.trim())

        def try_again() -> None:
            self._disk_has_trouble, self._cold.budget = False, budget

        self._loop.call_later(DISK_TROUBLE_SECONDS, try_again)


def _default_budget(held: int, free: int) -> int:
    """Return half of the room that the tier could have, but never less than its files already take."""
    return min(DEFAULT_DISK_BYTES, max(held, (held + free) // 2))


def _index(disk: Disk, budget: int | None) -> tuple[Ledger, dict[bytes, int]]:
    """Replays the files' last uses. A chain's files share that time, so its tail still goes first."""
    found = sorted(disk.scan(), key=itemgetter(0))
    held = sum(room_for(entry.size) for _, entry in found)
    ledger = Ledger(budget or _default_budget(held, disk.free_bytes()))
    for _, use in groupby(found, key=itemgetter(0)):
        ledger.offer(entry for _, entry in use)
    disk.remove((entry.name, entry.depth) for _, entry in found if entry.name not in ledger)
    files = {entry.name: entry.depth for _, entry in found if entry.name in ledger}
    if evicted := len(found) - len(files):
        limit = "--kv-disk-bytes" if budget else f"the default limit of {DEFAULT_DISK_BYTES >> 30} GiB"
        logger.warning("Removed %d frames from %s to meet %s.", evicted, disk.folder, limit)
    message = "%s holds %d frames in %.1f of %.1f GB."
    logger.info(message, disk.folder, len(files), ledger.used / 1e9, ledger.budget / 1e9)
    return ledger, files
