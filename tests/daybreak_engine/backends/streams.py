"""Simulates an accelerator's streams and events, for the stand-ins of both `torch.cuda` and `torch.npu`.

A stream is a queue of work. Usually work runs as soon as nothing blocks it. Under `device_memory.deferring`,
the compute stream's work runs as late as it may, when the host waits for it, while other streams still run as
early as they may. That order is legal on a real device, and turns a missing wait into a wrong answer.
"""

import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes


@dataclass(frozen=True)
class HostWait:
    cause: str
    stream: str
    is_ahead: bool  # Whether the stream still had work when the wait ended, so that the device stayed busy.


class Event:
    def __init__(self, streams, blocking=False):
        self._streams, self.is_blocking = streams, blocking
        self.stream, self.has_happened, self._was_polled, self._was_awaited = None, False, False, False

    def query(self):
        """Return whether the event has happened. The device gets there between two polls."""
        if self._was_polled:
            self._streams.run_until(self)
        self._was_polled = True
        return self.has_happened

    def synchronize(self):
        if not self._was_awaited:  # Only the first wait can take any time.
            self._was_awaited = True
            self._streams.wait("event" if self.is_blocking else "spinning event", self)


class Stream:
    def __init__(self, streams, name):
        self._streams, self.name = streams, name
        self.queue = deque()  # Functions to call, and events to wait for.

    def enqueue(self, work):
        self._streams.enqueue(self, work)

    def record_event(self, event=None):
        event = event or Event(self._streams)
        event.stream, event.has_happened = self, False
        self.enqueue(lambda: setattr(event, "has_happened", True))
        return event

    def wait_event(self, event):
        self.enqueue(event)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self, cause="synchronize"):
        self._streams.wait(cause, self.record_event())


class Streams:
    """Holds one device's streams, and lists the host's waits for them in `waits`."""

    def __init__(self):
        self.waits, self.downloaded_bytes, self.uploaded_bytes = [], 0, 0
        self.is_deferring = False
        self._lock, self._thread, self._all = threading.RLock(), threading.local(), []
        self.compute = self.new("main")

    def new(self, name):
        self._all.append(Stream(self, name))
        return self._all[-1]

    @property
    def current(self):
        return getattr(self._thread, "stream", self.compute)

    def set_current(self, stream):
        self._thread.stream = stream

    @contextmanager
    def using(self, stream):
        with self._flag("stream", stream, self.compute):
            yield

    def capturing(self):
        """Return a context in which this thread's work is dropped and a wait fails, as in a graph capture."""
        return self._flag("is_capturing", True, False)

    @property
    def is_executing(self):
        """Return whether the caller is a piece of work that a stream is running."""
        return getattr(self._thread, "is_executing", False)

    def enqueue(self, stream, work):
        if not getattr(self._thread, "is_capturing", False):
            with self._lock:
                stream.queue.append(work)
                self._run_early_work()

    def wait(self, cause, event):
        assert not getattr(self._thread, "is_capturing", False), f"A graph cannot hold a wait ({cause})."
        with self._lock:
            self.run_until(event)
            self.waits.append(HostWait(cause, event.stream.name, bool(event.stream.queue)))

    def run_until(self, event):
        with self._lock:
            while not event.has_happened:
                assert event.stream and event.stream.queue, "The device would wait for ever."
                if isinstance(blocker := event.stream.queue[0], Event) and not blocker.has_happened:
                    self.run_until(blocker)
                else:
                    self._run_next(event.stream)
                    self._run_early_work()

    def _run_early_work(self):
        def is_ready(stream):
            if not stream.queue or (self.is_deferring and stream is self.compute):
                return False
            return not isinstance(stream.queue[0], Event) or stream.queue[0].has_happened

        while stream := next(filter(is_ready, self._all), None):
            self._run_next(stream)

    def _run_next(self, stream):
        if not isinstance(work := stream.queue.popleft(), Event):
            with (
                self._flag("is_executing", True, False),
                torch._C.DisableTorchFunction(),
                _disable_current_modes(),
            ):
                work()

    @contextmanager
    def _flag(self, name, value, default):
        before = getattr(self._thread, name, default)
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            setattr(self._thread, name, before)
