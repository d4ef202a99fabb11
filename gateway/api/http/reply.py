"""Defines the base classes that encode a generation's deltas as one REST API's reply or event stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from daybreak_core.chat.messages import Json
from gateway.api.http.encoding import TEXT_SLOT, EventTemplate, encode
from gateway.api.http.errors import Failure
from gateway.api.http.options import GenerationBody
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta

B = TypeVar("B", bound=GenerationBody)
BlockKind = Literal["reasoning", "text", "call"]


class ReplyFormat(ABC, Generic[B]):
    """Encodes one request's generated output as the JSON or server-sent events of one REST API.

    Each API has a subclass, whose methods return text that is ready to send. For a reply that is not
    streamed, call `whole` once. For a stream, call `opening`, then `events` for each batch of output, and
    finally `closing` or `failure`.
    """

    def __init__(self, generation: Generation, body: B) -> None:
        self._generation = generation
        self._body = body

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Return whether encoding `deltas` takes so long that it must run in a thread, off the event loop.

        Only a choice's first delta may be that slow.
        """
        return False

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> str:
        """Return the JSON body of a reply that is not streamed, given all of the generation's deltas."""

    def opening(self) -> str:
        """Return the server-sent events that begin a stream, if the API has any."""
        return ""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> str:
        """Return the server-sent events for the next deltas of a stream."""

    @abstractmethod
    def closing(self) -> str:
        """Return the server-sent events that end a stream that succeeded."""

    @abstractmethod
    def failure(self, failure: Failure) -> str:
        """Return the server-sent events that end a stream with an error."""


@dataclass
class OutputBlock:
    """Accumulates one content block of a reply: a run of reasoning, a run of text, or one tool call."""

    index: int
    kind: BlockKind
    # `call_id` and `name` are set only for a tool call, whose `pieces` make up its arguments.
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ReplyFormat[B]):
    """Encodes a reply as a list of content blocks (reasoning, text, tool calls).

    This is the base class for Anthropic's Messages API and OpenAI's Responses API, which have one output per
    request. A stream sends each block's start, delta and stop events before the next block starts.
    """

    def __init__(self, generation: Generation, body: B) -> None:
        super().__init__(generation, body)
        self._blocks: list[OutputBlock] = []
        self._delta_template = EventTemplate("")  # For the delta events of the last block.
        self._shows_reasoning = True
        self._final_delta: Delta | None = None  # The delta with the finish reason, once it has come.

    @abstractmethod
    def _reply(self) -> Mapping[str, object]:
        """Return the API's JSON response object, containing the content blocks generated so far."""

    @abstractmethod
    def _start_events(self, block: OutputBlock) -> Iterable[Json]:
        """Return the stream events that announce a new, still empty, content block."""

    @abstractmethod
    def _delta_event(self, block: OutputBlock, piece: str) -> Json:
        """Return the stream event that appends the text `piece` to a content block."""

    @abstractmethod
    def _stop_events(self, block: OutputBlock) -> Iterable[Json]:
        """Return the stream events that end a content block."""

    def whole(self, deltas: Sequence[Delta]) -> str:
        self._consume(deltas)
        return encode(self._reply())

    def events(self, deltas: Sequence[Delta]) -> str:
        return self._join(self._consume(deltas))

    def _encode_events(self, events: Iterable[Json]) -> str:
        return self._join(map(_encode_event, events))

    def _join(self, events: Iterable[str]) -> str:
        """Return the text to send for encoded events. Every event of the stream passes here, in order."""
        return "".join(events)

    def _consume(self, deltas: Sequence[Delta]) -> list[str]:
        """Append new output to the reply's content blocks, and return the matching events, encoded."""
        events: list[str] = []
        for delta in deltas:
            if delta.reasoning and self._shows_reasoning:
                self._append(events, "reasoning", delta.reasoning)
            # Within a delta, the rest of an open call comes first, then the text, then any new calls.
            for call in delta.tool_calls:
                if not call.id:
                    self._append(events, "call", call.arguments)
            if delta.text:
                self._append(events, "text", delta.text)
            for call in delta.tool_calls:
                if call.id:
                    self._append(events, "call", call.arguments, call.id, call.name)
            if delta.finish_reason:
                self._final_delta = delta
                self._close_block(events, is_complete=delta.finish_reason != "length")
        return events

    def _append(
        self, events: list[str], kind: BlockKind, piece: str, call_id: str = "", name: str = ""
    ) -> None:
        """Append the text `piece` to the reply's last content block, and the matching events to `events`.

        If `kind` differs from the last block's, or if `call_id` is set, that block is first closed and a new
        one started. `call_id` and the function's `name` are given only with the first piece of a tool call.
        """
        if call_id or not self._blocks or self._blocks[-1].kind != kind:
            self._close_block(events, is_complete=True)
            self._blocks.append(block := OutputBlock(len(self._blocks), kind, call_id, name))
            events += map(_encode_event, self._start_events(block))
            self._delta_template = EventTemplate(_encode_event(self._delta_event(block, TEXT_SLOT)))
        if piece:
            self._blocks[-1].pieces.append(piece)
            events.append(self._delta_template.fill(piece))

    def _close_block(self, events: list[str], is_complete: bool) -> None:
        """Close the reply's last content block, if there is one, and add the events that end it to `events`.

        `is_complete` is stored on the block, and is false if the token limit cut the block off.
        """
        if self._blocks:
            self._blocks[-1].is_complete = is_complete
            if self._body.stream:  # These events may repeat the block's whole text.
                events += map(_encode_event, self._stop_events(self._blocks[-1]))


def _encode_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {encode(event)}\n\n"
