"""Records one request's OpenTelemetry spans in the gateway. The root span follows the GenAI conventions.

chat MODEL
├─ prepare                  fetching images, rendering the chat, tokenizing
├─ queue                    one for each wait for a running slot
└─ attempt                  of one choice; another follows a failover, a migration or a preemption
   └─ call vision|prefill|decode        the parent of all the spans that the worker records
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN,
    Link,
    NoOpTracer,
    Span,
    SpanKind,
    Tracer,
    get_current_span,
    set_span_in_context,
)
from opentelemetry.util.types import Attributes

from daybreak.v1.inference_pb2 import Usage
from daybreak_core.chat.messages import Chat
from daybreak_core.mesh.membership import Member
from daybreak_core.telemetry.logs import REQUEST_LOG
from daybreak_core.telemetry.otel_variables import propagates_trace_context
from daybreak_core.telemetry.tracing import activate_span, extract_trace_context, mark_failed, trace_headers
from gateway.errors import EXPECTED_ERRORS, status_of
from gateway.requests.request import GenerationRequest
from gateway.routing.attempts import AttemptError
from gateway.streaming.journal import Journal
from gateway.streaming.output_processor import Choice

logger = logging.getLogger(REQUEST_LOG)

REQUEST_ID, MODEL = "gen_ai.response.id", "gen_ai.request.model"
INPUT_TOKENS, OUTPUT_TOKENS = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
CACHED_TOKENS = "gen_ai.usage.cache_read.input_tokens"
FIRST_CHUNK, FINISH_REASONS = "gen_ai.response.time_to_first_chunk", "gen_ai.response.finish_reasons"
TENANT, REVISION, ROUTE = "daybreak.tenant", "daybreak.revision", "daybreak.route"
IMAGES, CANCELLED = "daybreak.images", "daybreak.cancelled"
CHOICE, ATTEMPT, OFFSET = "daybreak.choice", "daybreak.attempt", "daybreak.offset"
WORKER, ROLE, REASON = "daybreak.worker", "daybreak.role", "daybreak.reason"

_SAMPLING = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")


class RequestTrace:
    """Creates and ends one request's OpenTelemetry spans, continuing any trace in the client's headers.

    Spans are recorded only inside the `recording` context manager. The headers are ignored if
    OTEL_PROPAGATORS is set and does not list `tracecontext`.
    """

    def __init__(self, headers: Mapping[str, Any] | None = None, *, is_streamed: bool = False) -> None:
        self.root: Span = INVALID_SPAN
        self._caller = extract_trace_context(headers if headers and propagates_trace_context() else {})
        self._is_streamed = is_streamed
        self._arrival = time.time_ns()
        self._tracer: Tracer = NoOpTracer()
        self._operation = ""
        self._open: dict[Span, None] = {}  # In the order of their starts.
        self._preparing: Span = INVALID_SPAN

    @contextlib.contextmanager
    def recording(
        self, tracer: Tracer, request: GenerationRequest, tenant: str, journal: Journal | None
    ) -> Iterator[None]:
        """Trace the request for the duration of a `with` block.

        Entering starts the root span and the "prepare" span. Leaving logs the outcome and ends every open
        span, including those of cancelled tasks that have not run since. `journal` is the saved record of a
        resumable stream, or None. A new stream stores its trace context there, so that a resumed stream can
        continue the same trace.

        The root span is not current inside the block, so the block may be entered and left in different
        tasks.
        """
        self._operation = (
            "chat" if any(isinstance(p, Chat) for p in request.prompts[:1]) else "text_completion"
        )
        attributes = {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": "daybreak",
            TENANT: tenant,
        }
        parent, links = self._parent(journal)
        self._tracer = tracer
        self.root = tracer.start_span(
            self._operation, parent, SpanKind.SERVER, attributes, links, self._arrival
        )
        self._open[self.root] = None
        self._preparing = self.start("prepare")
        error: BaseException | None = None
        try:
            with activate_span(self.root):
                if journal and journal.is_resumed:
                    self.root.add_event("resumption")
                elif journal:
                    journal.head.traceparent = trace_headers().get("traceparent", "")
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if isinstance(error, asyncio.CancelledError | GeneratorExit):
                self.root.set_attribute(CANCELLED, True)
            for span in reversed(list(self._open)):
                self.end(span, error if span in (self.root, self._preparing) else None)
            self._tracer = NoOpTracer()
            self._log_end(error)

    def record_model(self, name: str, revision: str) -> None:
        """Add the model's name and revision to the request's root span, and put the name in the span's name.

        `name` must be the name of a served model, never unchecked text from the client.
        """
        self.root.update_name(f"{self._operation} {name}")
        self.root.set_attributes({MODEL: name, "gen_ai.response.model": name, REVISION: revision})

    def record_prepared(
        self, request_id: str, request: GenerationRequest, choices: Sequence[Choice], usage: Usage
    ) -> None:
        """Mark the end of tokenization: end the "prepare" span, and describe the request on the root span.

        The attributes include the request id, the sampling parameters and the number of prompt tokens.
        """
        self.end(self._preparing)
        sampling = choices[0].sampling
        attributes = {f"gen_ai.request.{name}": getattr(sampling, name) for name in _SAMPLING}
        attributes |= {REQUEST_ID: request_id, INPUT_TOKENS: usage.prompt_tokens}
        is_json = request.output_format and request.output_format.kind.startswith("json")
        if_any = {
            "gen_ai.request.top_k": max(sampling.top_k, 0),
            "gen_ai.request.stream": self._is_streamed,
            "gen_ai.request.choice.count": request.n if request.n > 1 else None,
            "gen_ai.output.type": "json" if is_json else None,
            IMAGES: len(choices[0].prompt.images),
        }
        self.root.set_attributes(attributes | {key: value for key, value in if_any.items() if value})

    def record_first_chunk(self, seconds: float) -> None:
        """Record on the root span the seconds from the request's arrival to its first output."""
        self.root.set_attribute(FIRST_CHUNK, seconds)

    def record_reply(self, route: str, choices: Sequence[Choice], usage: Usage) -> None:
        """Add an ended request's token counts, finish reasons and `route` to its root span.

        `route` is "split" if a separate prefill worker ran the prompt, "local" if the decode worker did, and
        "none" if no worker was used.
        """
        self.root.set_attributes(
            {
                ROUTE: route,
                OUTPUT_TOKENS: usage.completion_tokens,
                CACHED_TOKENS: usage.cached_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            }
        )
        if any(choice.finish_reason for choice in choices):  # The conventions want one for each choice.
            self.root.set_attribute(FINISH_REASONS, [choice.finish_reason or "error" for choice in choices])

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
        attributes: Attributes = None,
        parent: Span | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """Start and return a child span of `parent`, or of the request's root span by default.

        End the span by passing it to `end` or `during`.
        """
        span = self._tracer.start_span(name, set_span_in_context(parent or self.root), kind, attributes)
        self._open[span] = None
        return span

    def start_call(self, worker: Member) -> Span:
        """Start and return the span for an RPC to a worker, as a child of the current span.

        Make the returned span current while sending the RPC, so that the worker's spans become its children.
        """
        attributes = {WORKER: worker.id, ROLE: worker.role}
        return self.start(f"call {worker.role}", attributes, get_current_span(), SpanKind.CLIENT)

    def end(self, span: Span, error: BaseException | None = None) -> None:
        """End a span if it is still open. An `error` other than a cancellation marks the span as failed."""
        if span in self._open:
            del self._open[span]
            if isinstance(error, Exception):
                mark_failed(span, _error_type(error))
            span.end()

    @contextlib.contextmanager
    def during(self, span: Span) -> Iterator[Span]:
        """Make `span` the current span inside a `with` block, and end the span on exit.

        The span is marked as failed if the block raises an exception other than a cancellation.
        """
        try:
            with activate_span(span):
                yield span
        except BaseException as error:
            self.end(span, error)
            raise
        self.end(span)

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
            extra = {"attributes": getattr(self.root, "attributes", None)}
            with activate_span(self.root):
                logger.log(level, "A request %s after %.3f s.", outcome, seconds, extra=extra)

    def _parent(self, journal: Journal | None) -> tuple[Context, list[Link]]:
        """Return the parent trace context and the span links for the request's root span.

        The parent normally comes from the client's headers. A resumed stream instead continues the trace of
        the original request, which `journal` has saved, and links to the span of the client that resumed it.
        """
        if not (journal and journal.head.traceparent):
            return self._caller, []
        caller = get_current_span(self._caller).get_span_context()
        links = [Link(caller)] if caller.is_valid else []
        return extract_trace_context({"traceparent": journal.head.traceparent}), links


def choice_attributes(choice: Choice) -> dict[str, int]:
    """Return the span attributes for one of a request's `n` outputs: its index and its token count so far."""
    return {CHOICE: choice.index, OFFSET: len(choice.token_ids)}


def _error_type(error: Exception) -> str:
    if isinstance(error, AttemptError):
        return error.kind
    if isinstance(error, EXPECTED_ERRORS):
        return error.code or status_of(error).grpc.name.lower()
    return type(error).__name__
