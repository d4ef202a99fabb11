"""Carries a trace context with each sequence on a worker's stream, where a call's headers cannot."""

from opentelemetry.context import Context
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

from daybreak.v1.worker_stream_pb2 import ParentSpan


def write_parent_span(span: Span, message: ParentSpan) -> None:
    """Fill in the message that makes a worker's spans for a sequence children of `span`."""
    ids = span.get_span_context()
    message.trace_id, message.span_id = ids.trace_id.to_bytes(16), ids.span_id
    message.trace_flags = ids.trace_flags
    if ids.trace_state:
        message.trace_state = ids.trace_state.to_header()


def read_parent_span(message: ParentSpan) -> Context:
    """Return the trace context that `write_parent_span` wrote."""
    state = TraceState.from_header([message.trace_state]) if message.trace_state else None
    flags = TraceFlags(message.trace_flags)
    ids = SpanContext(int.from_bytes(message.trace_id), message.span_id, True, flags, state)
    return set_span_in_context(NonRecordingSpan(ids))
