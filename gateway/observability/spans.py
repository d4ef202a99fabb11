"""One request's spans in the gateway. The first follows OpenTelemetry's GenAI conventions.

chat MODEL
├─ prepare                  images fetched, chat rendered, text tokenized
├─ queue                    each wait for a seat
└─ attempt                  of one choice; another follows a failover, a migration or a lost seat
   └─ call vision|prefill|decode        the parent of all that the worker records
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
from daybreak_core.telemetry.otel_variables import continues_callers
from daybreak_core.telemetry.tracing import inside, mark_failed, read_headers, write_headers
from gateway.errors import EXPECTED_ERRORS, status_of
from gateway.requests.request import Request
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
    """A front makes it from the caller's headers. It records nothing outside `recording`."""

    def __init__(self, headers: Mapping[str, Any] | None = None, *, is_streamed: bool = False) -> None:
        self.root: Span = INVALID_SPAN
        self._caller = read_headers(headers if headers and continues_callers() else {})
        self._is_streamed = is_streamed
        self._arrival = time.time_ns()
        self._tracer: Tracer = NoOpTracer()
        self._operation = ""
        self._open: dict[Span, None] = {}  # In the order of their starts.
        self._preparing: Span = INVALID_SPAN

    @contextlib.contextmanager
    def recording(
        self, tracer: Tracer, request: Request, tenant: str, journal: Journal | None
    ) -> Iterator[None]:
        """Leaving it ends every span, also those whose tasks have yet to hear that they are cancelled."""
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
            with inside(self.root):
                if journal and journal.is_resumed:
                    self.root.add_event("resumption")
                elif journal:
                    journal.head.traceparent = write_headers().get("traceparent", "")
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if isinstance(error, asyncio.CancelledError):
                self.root.set_attribute(CANCELLED, True)
            for span in reversed(list(self._open)):
                self.end(span, error if span in (self.root, self._preparing) else None)
            self._tracer = NoOpTracer()
            self._log_end(error)

    def note_model(self, name: str, revision: str) -> None:
        """One that is served here: the name in a request is the client's text."""
        self.root.update_name(f"{self._operation} {name}")
        self.root.set_attributes({MODEL: name, "gen_ai.response.model": name, REVISION: revision})

    def note_prepared(
        self, request_id: str, request: Request, choices: Sequence[Choice], usage: Usage
    ) -> None:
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

    def note_reply(self, route: str, choices: Sequence[Choice], usage: Usage) -> None:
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

    def note_turn(self, event: str, choice: Choice, attributes: Mapping[str, str] | None = None) -> None:
        """Why a choice's attempt has ended before its reply."""
        self.root.add_event(event, {**place_of(choice), **(attributes or {})})

    def start(
        self,
        name: str,
        attributes: Attributes = None,
        parent: Span | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        span = self._tracer.start_span(name, set_span_in_context(parent or self.root), kind, attributes)
        self._open[span] = None
        return span

    def start_call(self, worker: Member) -> Span:
        """Within an attempt. Make the call `inside` the span."""
        attributes = {WORKER: worker.id, ROLE: worker.role}
        return self.start(f"call {worker.role}", attributes, get_current_span(), SpanKind.CLIENT)

    def end(self, span: Span, error: BaseException | None = None) -> None:
        """Unless it has ended. A cancellation is no failure."""
        if span in self._open:
            del self._open[span]
            if isinstance(error, Exception):
                mark_failed(span, _error_type(error))
            span.end()

    @contextlib.contextmanager
    def during(self, span: Span) -> Iterator[Span]:
        """The block is inside the span, and ends it."""
        try:
            with inside(span):
                yield span
        except BaseException as error:
            self.end(span, error)
            raise
        self.end(span)

    def _log_end(self, error: BaseException | None) -> None:
        """A front logs the traceback of an unexpected error once it is outside the trace."""
        level, outcome = logging.INFO, "was cancelled" if error else "was answered"
        if isinstance(error, Exception):
            outcome = f"failed with {_error_type(error)}"
            level = logging.INFO if isinstance(error, EXPECTED_ERRORS) else logging.ERROR
        if logger.isEnabledFor(level):
            seconds = (time.time_ns() - self._arrival) / 1e9
            extra = {"attributes": getattr(self.root, "attributes", None)}
            with inside(self.root):
                logger.log(level, "A request %s after %.3f s.", outcome, seconds, extra=extra)

    def _parent(self, journal: Journal | None) -> tuple[Context, list[Link]]:
        """A stream that is resumed goes on in the trace in which it began, with a link to its new caller."""
        if not (journal and journal.head.traceparent):
            return self._caller, []
        caller = get_current_span(self._caller).get_span_context()
        links = [Link(caller)] if caller.is_valid else []
        return read_headers({"traceparent": journal.head.traceparent}), links


def place_of(choice: Choice) -> dict[str, int]:
    return {CHOICE: choice.sampling.choice, OFFSET: len(choice.token_ids)}


def _error_type(error: Exception) -> str:
    if isinstance(error, AttemptError):
        return error.kind
    if isinstance(error, EXPECTED_ERRORS):
        return error.code or status_of(error).grpc.name.lower()
    return type(error).__name__
