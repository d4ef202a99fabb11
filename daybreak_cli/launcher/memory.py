"""How a service's process keeps and gives back memory."""

import ctypes
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

# glibc's settings, as (variable, mallopt number, value). By default it maps and unmaps every large
# buffer, and the page faults more than halve the rate at which gRPC moves KV blocks.
MALLOC_SETTINGS = (("MALLOC_MMAP_THRESHOLD_", -3, 32 << 20), ("MALLOC_TRIM_THRESHOLD_", -1, 256 << 20))
TRIM_SECONDS, LOOK_SECONDS = 20, 2
# A full collection is due once the heap has changed by this factor, and by this many of Python's blocks.
CHANGE, FEWEST_BLOCKS = 1.5, 5000
# A burst makes the heap jump by this factor between looks, and takes more than this share of a core.
JUMP, BUSY_SHARE = 1.1, 0.1


class Collector:
    """Times full collections, during which every stream waits, the longer the more requests are open.

    Python would start one whenever enough objects have grown old, though most are freed without it. So
    a busy service would stall every few seconds, to find little. This goes by what is still allocated.
    """

    def __init__(self, cpu_seconds: Callable[[], float] = time.process_time) -> None:
        self._cpu_seconds, self._used = cpu_seconds, cpu_seconds()
        self._settled = sys.getallocatedblocks()
        # Blocks: after the last collection, at the last look, and at the top of a burst since then.
        self._kept = self._last = self._burst = 0

    def collect_if_due(self) -> None:
        """Cycles pile up slowly, so a jump is a burst of requests, whose collection waits for a lull.

        A heap that has shrunk is cheap to walk, and its cycles may hold the images of a burst.
        """
        blocks, is_busy = self._blocks(), self._was_busy()
        if is_busy and _exceeds(blocks, self._last, JUMP):
            self._burst = max(self._burst, blocks)
        usual = max(self._kept, self._burst)
        if _exceeds(blocks, usual) or _exceeds(usual, blocks) or (self._burst and not is_busy):
            gc.collect()
            blocks = self._blocks()
            self._kept, self._burst = blocks, 0
        self._last = blocks

    def _was_busy(self) -> bool:
        before, self._used = self._used, self._cpu_seconds()
        return self._used - before > BUSY_SHARE * LOOK_SECONDS

    def _blocks(self) -> int:
        blocks = sys.getallocatedblocks()
        self._settled = min(self._settled, blocks)
        return blocks - self._settled


def _exceeds(blocks: int, other: int, factor: float = CHANGE) -> bool:
    return blocks > factor * other + FEWEST_BLOCKS


def settle_heap() -> None:
    """Leave the modules and weights out of collections, and take over the full ones."""
    gc.collect()
    gc.freeze()
    _start_collector()


@functools.cache  # Each of a worker's replicas settles the heap.
def _start_collector() -> None:
    if sys.getallocatedblocks():  # Only Python's own allocator counts them.
        gc.set_threshold(*gc.get_threshold()[:2], 2**30)
        _repeat(Collector().collect_if_due, LOOK_SECONDS, "collect")


def tune_malloc() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, parameter, value in MALLOC_SETTINGS:
            if variable not in os.environ:
                mallopt(parameter, value)


def trim_regularly() -> None:
    """glibc keeps freed pages in each thread's heap, so a process would grow to the sum of all its peaks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        _repeat(lambda: trim(0), TRIM_SECONDS, "trim")


def _repeat(work: Callable[[], object], seconds: float, name: str) -> None:
    def run() -> NoReturn:
        while True:
            time.sleep(seconds)
            work()

    threading.Thread(target=run, name=name, daemon=True).start()
