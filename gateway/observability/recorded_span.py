"""Implements the gateway's spans, which cost little unless their trace is exported.

The console and the request log need every request's spans, even without a collector. A span of the
OpenTelemetry SDK takes about 100 µs, to validate, copy and lock its data. So the gateway records plain
objects, and makes an SDK span beside one only for export.
"""

import random
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.trace import Span, SpanContext, Status, StatusCode
from opentelemetry.util.types import Attributes

from daybreak_core.telemetry.tracing import ERROR_TYPE, mark_failed

MAX_EVENTS = 128  # As in the SDK, a span keeps its latest events.
_IDS = random.Random()  # Not the shared generator, which any library may seed.


class Event(NamedTuple):
    """Holds something that happened during a span. `timestamp` is in Unix nanoseconds."""

    name: str
    attributes: Attributes
    timestamp: int


class RecordedSpan(Span):
    """Records a span in memory, and passes it to the OpenTelemetry SDK at its end if it is exported.

    Times are in Unix nanoseconds. A span has failed if it has the attribute `error.type`.
    """

    def __init__(
        self, name: str, parent: Span, attributes: dict[str, Any], start_time: int, exported: Span | None
    ) -> None:
        """Start a span. `exported` is the SDK's span for the same work, or None if there is no export."""
        self.name, self.attributes, self.exported = name, attributes, exported
        self.start_time = start_time
        self.end_time: int | None = None
        self.events: list[Event] = []
        self._parent = parent
        self._context = exported.get_span_context() if exported else None

    def get_span_context(self) -> SpanContext:
        """Return the span's ids. Those of a span that is not exported are drawn on first use."""
        if self._context is None:
            parent = self._parent.get_span_context()
            trace_id = parent.trace_id or _IDS.getrandbits(128) or 1
            self._context = SpanContext(trace_id, _IDS.getrandbits(64) or 1, False, None, parent.trace_state)
        return self._context

    def is_recording(self) -> bool:
        return self.end_time is None

    def update_name(self, name: str) -> None:
        self.name = name

    def set_attribute(self, key: str, value: Any) -> None:
        self.attributes[key] = value

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self.attributes.update(attributes)

    def add_event(self, name: str, attributes: Attributes = None, timestamp: int | None = None) -> None:
        self.events.append(Event(name, attributes, timestamp or time.time_ns()))
        del self.events[:-MAX_EVENTS]

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        """Do nothing, since the status follows from the attribute `error.type`."""

    def record_exception(self, *_: Any, **__: Any) -> None:
        """Do nothing, since an exception's message could quote a prompt."""

    def end(self, end_time: int | None = None) -> None:
        self.end_time = end_time or time.time_ns()
        if exported := self.exported:
            exported.update_name(self.name)
            exported.set_attributes(self.attributes)
            for event in self.events:
                exported.add_event(*event)
            if ERROR_TYPE in self.attributes:
                mark_failed(exported, self.attributes[ERROR_TYPE])
            exported.end(self.end_time)
