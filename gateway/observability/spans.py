"""Records one request's OpenTelemetry spans in the gateway. The root span follows the GenAI conventions.

chat MODEL
├─ prepare                  fetching images, rendering the chat, tokenizing
├─ queue                    one for each wait for a running slot
└─ attempt                  of one choice; another follows a failover, a migration or a preemption
   └─ call vision|prefill|decode        the parent of all the spans that the worker records
"""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from opentelemetry.trace import (
    INVALID_SPAN,
    Link,
    Span,
    SpanKind,
    Tracer,
    get_current_span,
    set_span_in_context,
)

from daybreak_core.chat.messages import Chat
from daybreak_core.mesh.membership import Member
from daybreak_core.telemetry.logs import REQUEST_LOG
from daybreak_core.telemetry.otel_variables import propagates_trace_context
from daybreak_core.telemetry.tracing import (
    ERROR_TYPE,
    Tracing,
    activate_span,
    extract_trace_context,
    trace_headers,
)
from gateway.errors import EXPECTED_ERRORS, status_of
from gateway.observability.recorded_span import RecordedSpan
from gateway.requests.request import GenerationRequest
from gateway.routing.attempts import AttemptError
from gateway.streaming.journal import Journal
from gateway.streaming.output_processor import Choice, TokenUsage

logger = logging.getLogger(REQUEST_LOG)

REQUEST_ID, MODEL = "gen_ai.response.id", "gen_ai.request.model"
INPUT_TOKENS, OUTPUT_TOKENS = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
CACHED_TOKENS = "gen_ai.usage.cache_read.input_tokens"
FIRST_CHUNK, FINISH_REASONS = "gen_ai.response.time_to_first_chunk", "gen_ai.response.finish_reasons"
TENANT, REVISION, ROUTE = "daybreak.tenant", "daybreak.revision", "daybreak.route"
IMAGES, CANCELLED = "daybreak.images", "daybreak.cancelled"
CHOICE, ATTEMPT, OFFSET = "daybreak.choice", "daybreak.attempt", "daybreak.offset"
WORKER, ROLE, REASON = "daybreak.worker", "daybreak.role", "daybreak.reason"

MAX_STEPS = 40


@dataclass(eq=False, slots=True)
class RequestSpans:
    """Holds a request's root span, and its first MAX_STEPS steps: all other spans except the attempts."""

    root: RecordedSpan
    steps: list[RecordedSpan] = field(default_factory=list)
    steps_left_out: int = 0


class TraceListener(Protocol):
    """Is told of each request's start and end, on the event loop."""

    def on_begin(self, request: RequestSpans) -> None: ...

    def on_end(self, request: RequestSpans) -> None: ...


class RequestTrace:
    """Creates and ends one request's OpenTelemetry spans, continuing any trace in the client's headers.

    Spans are recorded only between `begin` and `finish`. The headers are ignored if OTEL_PROPAGATORS is set
    and does not list `tracecontext`.
    """

    # `begin` sets these.
    root: RecordedSpan
    _spans: RequestSpans
    _preparing: RecordedSpan
    _operation: str
    _listeners: Sequence[TraceListener]

    def __init__(self, headers: Mapping[str, Any] | None = None, *, is_streamed: bool = False) -> None:
        self._caller: Span = INVALID_SPAN
        if headers and "traceparent" in headers and propagates_trace_context():
            self._caller = get_current_span(extract_trace_context(headers))
        self._is_streamed = is_streamed
        self._arrival = time.time_ns()
        self._tracer: Tracer | None = None  # Set while the spans are exported.
        self._open: dict[RecordedSpan, None] = {}  # In the order of their starts.

    def begin(
        self,
        tracing: Tracing,
        listeners: Sequence[TraceListener],
        request: GenerationRequest,
        tenant: str,
        journal: Journal | None,
    ) -> None:
        """Start the root span and the "prepare" span, without making either current. Call `finish` later.

        `journal` is the saved record of a resumable stream, or None. A new stream stores its trace context
        there, so that a resumed stream can continue the same trace.
        """
        is_chat = request.prompts and isinstance(request.prompts[0], Chat)
        self._operation = name = "chat" if is_chat else "text_completion"
        attributes = {"gen_ai.operation.name": name, "gen_ai.provider.name": "daybreak", TENANT: tenant}
        parent, links = self._parent(journal)
        exported = None
        if tracing.has_processor:
            span = tracing.tracer.start_span(
                name, set_span_in_context(parent), SpanKind.SERVER, attributes, links, self._arrival
            )
            if span.is_recording():  # The sampler has chosen this trace.
                self._tracer, exported = tracing.tracer, span
        self.root = RecordedSpan(name, parent, attributes, self._arrival, exported)
        self._open[self.root] = None
        self._spans, self._listeners = RequestSpans(self.root), listeners
        self._preparing = self.start("prepare")
        for listener in listeners:
            listener.on_begin(self._spans)
        if journal and journal.is_resumed:
            self.root.add_event("resumption")
        elif journal:
            with activate_span(self.root):
                journal.head.traceparent = trace_headers().get("traceparent", "")

    def finish(self, error: BaseException | None) -> None:
        """Log the request's outcome, and end every open span, even of cancelled tasks that have not run yet.

        `error` is what the request failed with, or None if it succeeded.
        """
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            self.root.attributes[CANCELLED] = True
        for span in reversed(list(self._open)):
            self.end(span, error if span in (self.root, self._preparing) else None)
        self._tracer = None
        for listener in self._listeners:
            listener.on_end(self._spans)
        self._log_end(error)

    def record_model(self, name: str, revision: str) -> None:
        """Add the model's name and revision to the request's root span, and put the name in the span's name.

        `name` must be the name of a served model, never unchecked text from the client.
        """
        self.root.name = f"{self._operation} {name}"
        self.root.attributes |= {MODEL: name, "gen_ai.response.model": name, REVISION: revision}

    def record_prepared(
        self, request_id: str, request: GenerationRequest, choices: Sequence[Choice], usage: TokenUsage
    ) -> None:
        """Mark the end of tokenization: end the "prepare" span, and describe the request on the root span.

        The attributes include the request id, the sampling parameters and the number of prompt tokens.
        """
        self.end(self._preparing)
        sampling, attributes = choices[0].sampling, self.root.attributes
        attributes |= {
            REQUEST_ID: request_id,
            INPUT_TOKENS: usage.prompt_tokens,
            "gen_ai.request.max_tokens": sampling.max_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.presence_penalty": sampling.presence_penalty,
            "gen_ai.request.frequency_penalty": sampling.frequency_penalty,
            "gen_ai.request.seed": sampling.seed,
        }
        if sampling.top_k > 0:
            attributes["gen_ai.request.top_k"] = sampling.top_k
        if self._is_streamed:
            attributes["gen_ai.request.stream"] = True
        if request.n > 1:
            attributes["gen_ai.request.choice.count"] = request.n
        if request.output_format and request.output_format.kind.startswith("json"):
            attributes["gen_ai.output.type"] = "json"
        if images := choices[0].prompt.images:
            attributes[IMAGES] = len(images)

    def record_first_chunk(self, seconds: float) -> None:
        """Record on the root span the seconds from the request's arrival to its first output."""
        self.root.attributes[FIRST_CHUNK] = seconds

    def record_reply(self, route: str, choices: Sequence[Choice], usage: TokenUsage) -> None:
        """Add an ended request's token counts, finish reasons and `route` to its root span.

        `route` is "split" if a separate prefill worker ran the prompt, "local" if the decode worker did, and
        "none" if no worker was used.
        """
        self.root.attributes |= {
            ROUTE: route,
            OUTPUT_TOKENS: usage.completion_tokens,
            CACHED_TOKENS: usage.cached_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }
        reasons = [choice.finish_reason for choice in choices]
        if any(reasons):  # The conventions want one for each choice.
            self.root.attributes[FINISH_REASONS] = [reason or "error" for reason in reasons]

    def record_interruption(
        self, event: str, choice: Choice, attributes: Mapping[str, str] | None = None
    ) -> None:
        """Add an event to the root span when one of the request's outputs is interrupted on its worker.

        `event` names the cause: a failover, a migration or a preemption.
        """
        self.root.add_event(event, {**choice_attributes(choice), **(attributes or {})})

    def start(
        self,
        name: str,
        attributes: Mapping[str, Any] | None = None,
        parent: Span | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> RecordedSpan:
        """Start and return a child span of `parent`, or of the request's root span by default.

        End the span by passing it to `end` or `during`.
        """
        parent, now, spans = parent or self.root, time.time_ns(), self._spans
        exported = None
        if self._tracer:
            exported = self._tracer.start_span(name, set_span_in_context(parent), kind, start_time=now)
        span = RecordedSpan(name, parent, dict(attributes or ()), now, exported)
        if self.root.end_time is None:
            self._open[span] = None
            if name == "attempt":  # Its worker calls stand for it.
                pass
            elif len(spans.steps) < MAX_STEPS:
                spans.steps.append(span)
            else:
                spans.steps_left_out += 1
        return span

    def start_call(self, worker: Member) -> RecordedSpan:
        """Start and return the span for an RPC to a worker, as a child of the current span.

        Make the returned span current while sending the RPC, so that the worker's spans become its children.
        """
        attributes = {WORKER: worker.id, ROLE: worker.role}
        return self.start(f"call {worker.role}", attributes, get_current_span(), SpanKind.CLIENT)

    def end(self, span: RecordedSpan, error: BaseException | None = None) -> None:
        """End a span if it is still open. An `error` other than a cancellation marks the span as failed."""
        if span in self._open:
            del self._open[span]
            if isinstance(error, Exception):
                span.attributes[ERROR_TYPE] = _error_type(error)
            span.end()

    def during(self, span: RecordedSpan) -> "_DuringSpan":
        """Make `span` the current span inside a `with` block, and end the span on exit.

        The span is marked as failed if the block raises an exception other than a cancellation.
        """
        return _DuringSpan(self, span)

    def _log_end(self, error: BaseException | None) -> None:
        """Log the request's outcome and duration, at ERROR for an unexpected exception and otherwise at INFO.

        Tracebacks are left to the REST or gRPC server to log.
        """
        level, outcome = logging.INFO, "was cancelled" if error else "was answered"
        if isinstance(error, Exception):
            outcome = f"failed with {_error_type(error)}"
            level = logging.INFO if isinstance(error, EXPECTED_ERRORS) else logging.ERROR
        if logger.isEnabledFor(level):
            seconds = (time.time_ns() - self._arrival) / 1e9
            extra = {"attributes": self.root.attributes}
            with activate_span(self.root):
                logger.log(level, "A request %s after %.3f s.", outcome, seconds, extra=extra)

    def _parent(self, journal: Journal | None) -> tuple[Span, list[Link]]:
        """Return the parent span and the span links for the request's root span.

        The parent normally comes from the client's headers. A resumed stream instead continues the trace of
        the original request, which `journal` has saved, and links to the span of the client that resumed it.
        """
        if not (journal and journal.head.traceparent):
            return self._caller, []
        caller = self._caller.get_span_context()
        links = [Link(caller)] if caller.is_valid else []
        return get_current_span(extract_trace_context({"traceparent": journal.head.traceparent})), links


class _DuringSpan:
    """Implements the context manager of `RequestTrace.during`."""

    def __init__(self, trace: RequestTrace, span: RecordedSpan) -> None:
        self._trace, self._span, self._activation = trace, span, activate_span(span)

    def __enter__(self) -> RecordedSpan:
        self._activation.__enter__()
        return self._span

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._activation.__exit__()
        self._trace.end(self._span, error)


def choice_attributes(choice: Choice) -> dict[str, int]:
    """Return the span attributes for one of a request's `n` outputs: its index and its token count so far."""
    return {CHOICE: choice.index, OFFSET: len(choice.token_ids)}


def _error_type(error: Exception) -> str:
    if isinstance(error, AttemptError):
        return error.kind
    if isinstance(error, EXPECTED_ERRORS):
        return error.code or status_of(error).grpc.name.lower()
    return type(error).__name__
