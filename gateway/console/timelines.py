"""Builds a timeline of each recent request from the gateway's spans.

Only counts, times, ids, names and error codes are copied from a span.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable

from daybreak_core.chat.messages import Json
from daybreak_core.telemetry.tracing import ERROR_TYPE
from gateway.observability import spans
from gateway.observability.recorded_span import RecordedSpan
from gateway.observability.spans import RequestSpans

# How many requests are listed of each kind: running, ended, and ended with a failure or a failover.
MAX_RECENT = 20
# The root span's attributes that a timeline copies, by their names in the timeline.
FACTS = {
    "request_id": spans.REQUEST_ID,
    "tenant": spans.TENANT,
    "model": spans.MODEL,
    "revision": spans.REVISION,
    "route": spans.ROUTE,
    "prompt_tokens": spans.INPUT_TOKENS,
    "cached_tokens": spans.CACHED_TOKENS,
    "reply_tokens": spans.OUTPUT_TOKENS,
    "first_token": spans.FIRST_CHUNK,
    "error": ERROR_TYPE,
}


class RequestTimelines:
    """Builds the console's timelines of running and recently ended requests from their tracing spans.

    A timeline lists a request's steps, such as queueing, prefill and decode, with their times. `on_begin` is
    called when a request starts, and `on_finish` is called with the timeline, less its ids and steps, when a
    request ends. Everything runs on the event loop.
    """

    def __init__(self, on_begin: Callable[[], None], on_finish: Callable[[Json], None]) -> None:
        self._on_begin, self._on_finish = on_begin, on_finish
        self._numbers = itertools.count()
        # Each request is kept with its number, which gives the order of their starts.
        self._open: dict[RequestSpans, int] = {}
        self._ended = deque[tuple[RequestSpans, int]](maxlen=MAX_RECENT)
        self._troubled = deque[tuple[RequestSpans, int]](maxlen=MAX_RECENT)

    @property
    def running(self) -> int:
        """Return the number of requests that have not ended."""
        return len(self._open)

    def on_begin(self, request: RequestSpans) -> None:
        self._open[request] = next(self._numbers)
        self._on_begin()

    def on_end(self, request: RequestSpans) -> None:
        numbered, summary = (request, self._open.pop(request)), _summary(request.root)
        self._ended.append(numbered)
        if is_troubled(summary):
            self._troubled.append(numbered)
        self._on_finish(summary)

    def describe(self) -> list[Json]:
        """Return the timelines of running and recent requests, newest first.

        Includes up to MAX_RECENT of each kind: running, ended, and ended with a failure or a failover.
        """
        running = itertools.islice(reversed(self._open.items()), MAX_RECENT)
        by_number = {number: request for request, number in (*running, *self._ended, *self._troubled)}
        return [_timeline(by_number[number], number) for number in sorted(by_number, reverse=True)]


def is_troubled(timeline: Json) -> bool:
    """Return whether the request failed or had a failover, for which it stays listed longer."""
    return bool(timeline["failovers"] or timeline["outcome"] == "failed")


def _summary(root: RecordedSpan) -> Json:
    """Return the part of a request's timeline that its root span gives: the outcome, times and counts."""
    attributes, events = root.attributes, [event.name for event in root.events]
    outcome = "done" if root.end_time else "running"
    if ERROR_TYPE in attributes:
        outcome = "failed"
    elif spans.CANCELLED in attributes:
        outcome = "cancelled"
    return {
        "outcome": outcome,
        "began_at": root.start_time / 1e9,
        "seconds": _seconds(root.start_time, root.end_time or time.time_ns()),
        "choices": len(attributes.get(spans.FINISH_REASONS, ())),
        "failovers": events.count("failover"),
        "is_resumed": "resumption" in events,
        **{name: attributes.get(key) for name, key in FACTS.items()},
    }


def _timeline(request: RequestSpans, number: int) -> Json:
    root, now = request.root, time.time_ns()
    return {
        "id": number,
        "trace_id": f"{root.get_span_context().trace_id:032x}",
        **_summary(root),
        "steps": [_step(span, root.start_time, now) for span in request.steps],
        "steps_left_out": request.steps_left_out,
    }


def _step(span: RecordedSpan, origin: int, now: int) -> Json:
    """Convert a tracing span to one step of a request's timeline: its kind, worker, start and duration.

    `origin` is when the request began, and `now` is the end time for a span that is still open. Both are in
    nanoseconds. Times in the result are in seconds, with the start relative to `origin`. "wait" is a decode
    call's time to its first token, and 0 for other steps.
    """
    attributes, start, end = span.attributes, span.start_time, span.end_time or now
    kind = attributes.get(spans.ROLE, span.name)
    # A decode call starts together with the prefill call, so the time to its first token counts as waiting.
    at_work = start
    if kind == "decode":
        at_work = next((event.timestamp for event in span.events if event.name == "first_token"), end)
    return {
        "kind": kind,
        "worker": attributes.get(spans.WORKER),
        "start": _seconds(origin, start),
        "seconds": _seconds(start, end),
        "wait": _seconds(start, at_work),
        "error": attributes.get(ERROR_TYPE),
    }


def _seconds(start: int, end: int) -> float:
    """Return the seconds between two nanosecond times, or 0 if the wall clock was set back between them."""
    return round(max(end - start, 0) / 1e9, 4)
