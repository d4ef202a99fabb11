"""OpenTelemetry for one service: its tracer, its exporter, and how a trace crosses a call.

No span holds a prompt, a reply, a key or an error's message, which may quote any of them.
"""

import contextlib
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

from daybreak_core.errors import SetupError
from daybreak_core.telemetry.otel_variables import check_variables, compression, export_protocol, tls_texts

ERROR_TYPE = "error.type"
# What W3C asks to be passed on. A client's longer one could overfill the headers of calls to workers.
MOST_STATE_CHARACTERS = 512

_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "deflate": grpc.Compression.Deflate,
    "gzip": grpc.Compression.Gzip,
}
_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Not the global provider, since a process may be several members."""

    def __init__(self, role: str, member: str, zone: str) -> None:
        facts = {"service.name": f"daybreak-{role}", "service.instance.id": member, "daybreak.role": role}
        facts |= {"daybreak.zone": zone} if zone else {}
        check_variables()
        try:
            exporter = _exporter()
            self._provider = TracerProvider(
                _sampler(role, is_exported=exporter is not None),
                Resource.create(facts).merge(OTELResourceDetector().detect()),
                shutdown_on_exit=False,
            )
            if exporter:  # Its queue is bounded, and a thread of its own empties it.
                self.add_processor(BatchSpanProcessor(exporter))
        except (ValueError, OSError) as error:
            cause = str(error).rstrip(".")
            raise SetupError(f"An OTEL_* variable is not valid: {cause}. Correct or unset it.") from error
        self.tracer = self._provider.get_tracer("daybreak")
        self._flush = threading.Thread(target=self._provider.shutdown, name="flush", daemon=True)

    def add_processor(self, processor: SpanProcessor) -> None:
        """In a gateway it hears of every span, whether that is exported or not."""
        self._provider.add_span_processor(processor)

    @contextlib.contextmanager
    def span(
        self, name: str, attributes: Attributes = None, kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
        """For a worker. It does not become the current span.

        So every span's parent is the gateway's, and a worker that is killed leaves no orphans.
        """
        span = self.tracer.start_span(name, kind=kind, attributes=attributes)
        try:
            yield span
        except Exception as error:
            mark_failed(span, type(error).__name__)
            raise
        finally:
            span.end()

    def close(self) -> None:
        """Starts to send what is left, and does not wait."""
        self._flush.start()

    def await_closed(self, deadline: float) -> None:
        if self._flush.is_alive():
            self._flush.join(deadline - time.monotonic())


def mark_failed(span: Span, kind: str) -> None:
    if span.is_recording():
        span.set_attribute(ERROR_TYPE, kind)
        span.set_status(StatusCode.ERROR)


def read_headers(headers: Mapping[str, Any]) -> Context:
    """The caller's place in its trace. A header that is malformed counts as absent."""
    parent, state = headers.get("traceparent", ""), headers.get("tracestate", "")
    carrier = {"traceparent": parent, "tracestate": state if len(state) <= MOST_STATE_CHARACTERS else ""}
    return _W3C.extract(carrier, Context())


def write_headers() -> dict[str, str]:
    """Those that make a call part of the current span. None outside a request."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


@contextlib.contextmanager
def inside(span: Span) -> Iterator[None]:
    """Calls, tasks and log records that begin in the block belong to the span."""
    token = context.attach(trace.set_span_in_context(span))
    try:
        yield
    finally:
        context.detach(token)


def _exporter() -> SpanExporter | None:
    """The exporters read the other variables themselves."""
    if not (protocol := export_protocol()):
        return None
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # By itself it knows only gzip, and ignores a client's certificate in some combinations.
        return over_grpc.OTLPSpanExporter(
            credentials=grpc.ssl_channel_credentials(*tls_texts()), compression=_COMPRESSIONS[compression()]
        )
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _sampler(role: str, *, is_exported: bool) -> sampling.Sampler:
    """The gateway decides for the whole trace, by OTEL_TRACES_SAMPLER, which only a provider can read."""
    if role != "gateway":
        return sampling.DEFAULT_OFF if is_exported else sampling.ALWAYS_OFF
    return _RecordAll(TracerProvider(shutdown_on_exit=False).sampler if is_exported else sampling.ALWAYS_OFF)


class _RecordAll(sampling.Sampler):
    """What is not exported is still recorded, for the console."""

    def __init__(self, exported: sampling.Sampler) -> None:
        self._exported = exported

    def should_sample(self, *arguments: Any, **options: Any) -> sampling.SamplingResult:
        result = self._exported.should_sample(*arguments, **options)
        if result.decision.is_recording():
            return result
        return sampling.SamplingResult(sampling.Decision.RECORD_ONLY, trace_state=result.trace_state)

    def get_description(self) -> str:
        return f"RecordAll{{{self._exported.get_description()}}}"
