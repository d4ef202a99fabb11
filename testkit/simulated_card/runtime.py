"""Offers a simulated card's timeline through the part of `torch.cuda`'s interface that `Accelerator` uses.

Only steps take time on the card, and they run in order. So a point in any stream's work is just the number of
steps that must have ended.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from testkit.simulated_card.timeline import Timeline

MEMORY_BYTES = 64 << 30  # Only reported. --kv-cache-memory-bytes decides what is allocated.


class _Point:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.steps = 0

    def query(self) -> bool:
        return not self._timeline.remaining(self.steps)

    def synchronize(self) -> None:
        self._timeline.wait(self.steps)


class Event(_Point):
    """Marks the point at which a stream recorded it."""


class Stream(_Point):
    """Marks the end of the work that has been enqueued on it."""

    def record_event(self, event: Event) -> Event:
        event.steps = self.steps
        return event


class Runtime:
    """Stands in for `torch.cuda` on one rank of a simulated card."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._default_stream = Stream(timeline)
        self._thread = threading.local()

    def launch(self, sequences: int, tokens: int) -> None:
        """Enqueue a step on the current stream."""
        self.current_stream().steps = self._timeline.launch(sequences, tokens)

    def Event(self, blocking: bool = False) -> Event:
        return Event(self._timeline)

    def Stream(self, device: int = 0) -> Stream:
        return Stream(self._timeline)

    def current_stream(self, device: int = 0) -> "Stream":
        return getattr(self._thread, "stream", self._default_stream)

    @contextmanager
    def stream(self, stream: "Stream") -> Iterator[None]:
        outer, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = outer

    def mem_get_info(self, device: int = 0) -> tuple[int, int]:
        return MEMORY_BYTES, MEMORY_BYTES

    def _zero(self, device: int = 0) -> int:
        return 0

    current_device = memory_reserved = max_memory_reserved = _zero
    set_device = empty_cache = reset_peak_memory_stats = _zero
