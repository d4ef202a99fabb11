"""Slows bulk KV transfer down while the host is short of cores, so that running requests keep their pace.

A transfer can keep several cores busy. If the host has none to spare, each of the threads that relay a step
waits for its turn, and the accelerator idles. A lower priority is not enough, because Linux shares cores
among cgroups or sessions before it looks at threads.
"""

import asyncio
import math
import time
from pathlib import Path

# The calling thread's nanoseconds on a core and in a run queue. Only Linux has it.
SCHEDSTAT = Path("/proc/thread-self/schedstat")
CHECK_BYTES = 1 << 20
# Even an idle core takes a moment to wake, so a wait of up to this share of the thread's run time is normal.
NORMAL_WAIT_PER_RUN = 0.1
# A pause lasts this many times as long as the thread has waited beyond that...
PAUSE_PER_WAIT = 8
# ...but at most this long for each byte, so that a host which is always busy still transfers.
MAX_PAUSE_PER_BYTE = 4 / 1e9
MIN_PAUSE_SECONDS = 0.001  # The event loop's timers resolve no less.
# Waits from longer ago than this were before the transfer, and say nothing about the host now.
STALE_SECONDS = 0.25
# A load counts as slowed if it has paused for more than this share of its time.
SLOWED_SHARE = 0.1


class Backoff:
    """Pauses the loads on one event loop for as long as that loop's thread finds the cores contended.

    With cores to spare, the thread hardly waits for one, and nothing pauses.
    """

    def __init__(self) -> None:
        self._unchecked_bytes = 0
        self._ran = self._waited = self._resume_at = 0.0
        self._checked_at = -math.inf

    async def after(self, size: int) -> float:
        """Note that a load has received `size` more bytes, pause if need be, and return for how long."""
        self._unchecked_bytes, now = self._unchecked_bytes + size, time.monotonic()
        if self._unchecked_bytes >= CHECK_BYTES:
            pause = min(PAUSE_PER_WAIT * self._excess_wait(), MAX_PAUSE_PER_BYTE * self._unchecked_bytes)
            self._unchecked_bytes, self._resume_at = 0, max(self._resume_at, now) + pause
        seconds = self._resume_at - now
        if seconds < MIN_PAUSE_SECONDS:
            return 0.0
        await asyncio.sleep(seconds)
        return seconds

    def _excess_wait(self) -> float:
        """Return how many seconds more than normal this thread has waited for a core since the last call."""
        try:
            waited = int(SCHEDSTAT.read_bytes().split()[1]) / 1e9
        except OSError:
            return 0.0
        ran, now = time.thread_time(), time.monotonic()  # The file's run time lags by up to a timer tick.
        excess = waited - self._waited - NORMAL_WAIT_PER_RUN * (ran - self._ran)
        is_stale = now - self._checked_at > STALE_SECONDS
        self._ran, self._waited, self._checked_at = ran, waited, now
        return 0.0 if is_stale else max(0.0, excess)
