"""Sets up OpenTelemetry for one service, and propagates a trace across calls between services.

No span may hold a prompt, a reply, an API key, or an error's message, which could quote any of them.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import grpc
from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

from daybreak_core.telemetry.otel_variables import (
    check_variables,
    export_protocol,
    otlp_setting,
    read_tls_files,
    redact,
)

logger = logging.getLogger(__name__)

ERROR_TYPE = "error.type"
# The length that W3C asks to be propagated. A longer `tracestate` could overflow a worker call's metadata.
MAX_TRACESTATE_LENGTH = 512

_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "deflate": grpc.Compression.Deflate,
    "gzip": grpc.Compression.Gzip,
}
_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Owns one service's OpenTelemetry tracer provider and span exporter.

    It does not use the global provider, since one process may run several services.
    """

    def __init__(self, role: str, member: str, zone: str) -> None:
        attributes = {
            "service.name": f"daybreak-{role}",
            "service.instance.id": member,
            "daybreak.role": role,
        }
        attributes |= {"daybreak.zone": zone} if zone else {}
        check_variables()
        processor = _export_processor()
        self._provider = TracerProvider(
            _sampler(role, is_exported=processor is not None),
            Resource.create(attributes).merge(OTELResourceDetector().detect()),
            shutdown_on_exit=False,
        )
        self.has_processor = False  # Whether anything receives the spans.
        if processor:
            self.add_processor(processor)
        self.tracer = self._provider.get_tracer("daybreak")
        self._flush = threading.Thread(target=self._provider.shutdown, name="flush", daemon=True)

    def add_processor(self, processor: SpanProcessor) -> None:
        """Add a span processor, which receives the spans of the sampled traces."""
        self.has_processor = True
        self._provider.add_span_processor(processor)

    @contextlib.contextmanager
    def span(
        self, name: str, attributes: Attributes = None, kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
        """Trace the `with` block as a span of this worker, and mark the span as failed if the block raises.

        The span does not become the current one. So every worker span's parent is a span of the gateway, and
        a killed worker leaves no orphan spans. Cancellation does not count as a failure.
        """
        if not self.has_processor:
            yield trace.INVALID_SPAN
            return
        span = self.tracer.start_span(name, kind=kind, attributes=attributes)
        try:
            yield span
        except Exception as error:
            mark_failed(span, type(error).__name__)
            raise
        finally:
            span.end()

    def close(self) -> None:
        """Start exporting the remaining spans on another thread, without waiting for it."""
        self._flush.start()

    def await_closed(self, deadline: float) -> None:
        """Block until the export that `close` started has ended, or until the monotonic time `deadline`."""
        if self._flush.is_alive():
            self._flush.join(deadline - time.monotonic())


def mark_failed(span: Span, kind: str) -> None:
    """Set the span's status to error, with `kind` as its `error.type`."""
    if span.is_recording():
        span.set_attribute(ERROR_TYPE, kind)
        span.set_status(StatusCode.ERROR)


def extract_trace_context(headers: Mapping[str, Any]) -> Context:
    """Return the caller's trace context from W3C trace headers. A malformed header counts as absent."""
    parent, state = headers.get("traceparent", ""), headers.get("tracestate", "")
    carrier = {"traceparent": parent, "tracestate": state if len(state) <= MAX_TRACESTATE_LENGTH else ""}
    return _W3C.extract(carrier, Context())


def trace_headers() -> dict[str, str]:
    """Return the W3C trace headers that make an outgoing call a child of the current span, or {} if none."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


class activate_span:
    """Makes a span current, so that calls, tasks and log records that begin in a `with` block belong to it.

    This is a class because `contextlib.contextmanager` would double the cost.
    """

    def __init__(self, span: Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, *_: object) -> None:
        context.detach(self._token)


def _export_processor() -> SpanProcessor | None:
    """Return the processor that exports spans, or None if export is off or the SDK rejects a variable.

    The processor has a bounded queue and its own thread, so a slow collector never holds up a request.
    """
    if not (protocol := export_protocol()):
        return None
    try:
        return BatchSpanProcessor(_exporter(protocol))
    except Exception as error:  # The SDK raises several types. Serving matters more than tracing.
        logger.error("No spans are exported, since an OTEL_* variable is not valid: %s", redact(str(error)))
        return None


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # These two are passed in because this exporter knows no compression but gzip, and ignores the
        # client's certificate unless the CA's is set at the same level.
        return over_grpc.OTLPSpanExporter(
            credentials=grpc.ssl_channel_credentials(*read_tls_files()),
            compression=_COMPRESSIONS.get(otlp_setting("COMPRESSION").lower()),
        )
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _sampler(role: str, *, is_exported: bool) -> sampling.Sampler | None:
    """Return the trace sampler for a service of `role`, or None for the one that OTEL_TRACES_SAMPLER names.

    The gateway decides whether each trace is exported, and workers follow that decision. `is_exported` says
    whether this service has an exporter.
    """
    if role == "gateway":
        return None
    return sampling.DEFAULT_OFF if is_exported else sampling.ALWAYS_OFF
