"""Builds a timeline of each recent request from the gateway's spans.

Only counts, times, ids, names and error codes are copied from a span.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import SpanKind

from daybreak_core.chat.messages import Json
from daybreak_core.telemetry.tracing import ERROR_TYPE
from gateway.observability import spans

# How many requests are listed of each kind: running, ended, and ended with a failure or a failover.
MAX_RECENT = 20
MAX_STEPS = 40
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


@dataclass
class _OpenRequest:
    """Holds the tracing spans of a running request: the root, and the children that the console shows."""

    number: int
    root: Span
    steps: list[Span] = field(default_factory=list)
    steps_left_out: int = 0


class RequestTimelines(SpanProcessor):
    """Builds the console's timelines of running and recently ended requests from their tracing spans.

    A timeline lists a request's steps, such as queueing, prefill and decode, with their times. `on_begin` is
    called when a request starts, and `on_finish` is called with the timeline when a request ends. Everything
    runs on the event loop.
    """

    def __init__(self, on_begin: Callable[[], None], on_finish: Callable[[Json], None]) -> None:
        self._on_begin, self._on_finish = on_begin, on_finish
        self._numbers = itertools.count()
        # The open requests by root span id, and the request of each open span by that span's id. Trace ids
        # would not do, since two requests may share one.
        self._open: dict[int, _OpenRequest] = {}
        self._owners: dict[int, _OpenRequest] = {}
        self._ended = deque[Json](maxlen=MAX_RECENT)
        self._troubled = deque[Json](maxlen=MAX_RECENT)

    @property
    def running(self) -> int:
        """Return the number of requests that have not ended."""
        return len(self._open)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if span.kind is SpanKind.SERVER:
            self._open[_id(span)] = self._owners[_id(span)] = _OpenRequest(next(self._numbers), span)
            self._on_begin()
        elif span.parent and (request := self._owners.get(span.parent.span_id)):
            self._owners[_id(span)] = request
            if span.name == "attempt":  # An attempt is shown through its worker calls.
                return
            if len(request.steps) < MAX_STEPS:
                request.steps.append(span)
            else:
                request.steps_left_out += 1

    def on_end(self, span: ReadableSpan) -> None:
        self._owners.pop(_id(span), None)
        if request := self._open.pop(_id(span), None):
            timeline = _timeline(request)
            self._ended.append(timeline)
            if timeline["failovers"] or timeline["outcome"] == "failed":
                self._troubled.append(timeline)
            self._on_finish(timeline)

    def describe(self) -> list[Json]:
        """Return the timelines of running and recent requests, newest first.

        Includes up to MAX_RECENT of each kind: running, ended, and ended with a failure or a failover.
        """
        running = map(_timeline, itertools.islice(reversed(self._open.values()), MAX_RECENT))
        by_number = {timeline["id"]: timeline for timeline in (*running, *self._ended, *self._troubled)}
        return [by_number[number] for number in sorted(by_number, reverse=True)]


def _id(span: ReadableSpan) -> int:
    return int(span.context.span_id)


def _timeline(request: _OpenRequest) -> Json:
    root, now = request.root, time.time_ns()
    attributes: Any = root.attributes
    begun = root.start_time or now
    outcome = "done" if root.end_time else "running"
    if ERROR_TYPE in attributes:
        outcome = "failed"
    elif spans.CANCELLED in attributes:
        outcome = "cancelled"
    return {
        "id": request.number,
        "trace_id": f"{root.context.trace_id:032x}",
        "outcome": outcome,
        "began_at": begun / 1e9,
        "seconds": _seconds(begun, root.end_time or now),
        "choices": len(attributes.get(spans.FINISH_REASONS, ())),
        "failovers": sum(event.name == "failover" for event in root.events),
        "is_resumed": any(event.name == "resumption" for event in root.events),
        "steps": [_step(span, begun, now) for span in request.steps],
        "steps_left_out": request.steps_left_out,
        **{name: attributes.get(key) for name, key in FACTS.items()},
    }


def _step(span: Span, origin: int, now: int) -> Json:
    """Convert a tracing span to one step of a request's timeline: its kind, worker, start and duration.

    `origin` is when the request began, and `now` is the end time for a span that is still open. Both are in
    nanoseconds. Times in the result are in seconds, with the start relative to `origin`. "wait" is a decode
    call's time to its first token, and 0 for other steps.
    """
    attributes: Any = span.attributes
    start, end = span.start_time or now, span.end_time or now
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
