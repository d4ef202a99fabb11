"""Lets a gateway that has fallen behind a worker catch up, by handling the waiting messages together.

gRPC gives a stream's messages one at a time, and does not say how many are waiting. Handled that way, each
token is a write to a client's socket, and a gateway that is slower than its workers falls behind without
bound. Messages that are handled together share their writes.
"""

import asyncio
import math
import time
from collections.abc import Callable

from daybreak.v1.worker_stream_pb2 import WorkerMessage

# A message that is this late has others waiting behind it, so the stream is read ahead.
BEHIND_SECONDS = 0.05
# Reading ahead ends at a message that is less late than this, and at the latest after this long.
CATCH_UP_SECONDS = 0.005
# How much the clocks of two hosts may drift apart in a second.
CLOCK_DRIFT = 1e-4


class ReadAhead:
    """Passes a stream's messages to `handle` in order: each at once, unless the reader is far behind."""

    def __init__(self, handle: Callable[[WorkerMessage], None]) -> None:
        self._handle = handle
        self._held: list[WorkerMessage] = []
        self._timer: asyncio.TimerHandle | None = None
        # The least that a message's arrival has exceeded its `sent_at`: the offset between the two clocks,
        # plus the network's delay.
        self._least_delay = math.inf
        self._last_arrival = time.monotonic()

    def add(self, message: WorkerMessage) -> None:
        """Take the message that has just been read."""
        now = time.monotonic()
        delay = now - message.sent_at
        self._least_delay = min(delay, self._least_delay + CLOCK_DRIFT * (now - self._last_arrival))
        self._last_arrival = now
        self._held.append(message)
        if delay - self._least_delay < (CATCH_UP_SECONDS if self._timer else BEHIND_SECONDS):
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(CATCH_UP_SECONDS, self.flush)

    def flush(self) -> None:
        """Handle all the messages that have been read."""
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        for message in held:
            self._handle(message)
