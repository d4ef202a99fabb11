"""Defines the base classes that encode a generation's deltas as one REST API's reply or event stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from daybreak_core.chat.messages import Json
from gateway.api.http.encoding import encode
from gateway.api.http.errors import Failure
from gateway.api.http.options import GenerationBody
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta

B = TypeVar("B", bound=GenerationBody)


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
        """Return whether encoding `deltas` takes so long that it must run in a thread, off the event loop."""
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
    kind: Literal["reasoning", "text", "call"]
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
        for _ in self._consume(deltas):
            pass
        return encode(self._reply())

    def events(self, deltas: Sequence[Delta]) -> str:
        return self._encode_events(self._consume(deltas))

    def _encode_events(self, events: Iterable[Json]) -> str:
        return "".join([f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events])

    def _consume(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        """Append new output to the reply's content blocks, and yield the matching stream events."""
        for delta in deltas:
            if delta.reasoning:
                yield from self._append("reasoning", delta.reasoning)
            # Within a delta, the rest of an open call comes first, then the text, then any new calls.
            for call in delta.tool_calls:
                if not call.id:
                    yield from self._append("call", call.arguments)
            if delta.text:
                yield from self._append("text", delta.text)
            for call in delta.tool_calls:
                if call.id:
                    yield from self._append("call", call.arguments, call.id, call.name)
            if delta.finish_reason:
                self._final_delta = delta
                yield from self._close_block(is_complete=delta.finish_reason != "length")

    def _append(
        self, kind: Literal["reasoning", "text", "call"], piece: str, call_id: str = "", name: str = ""
    ) -> Iterator[Json]:
        """Append the text `piece` to the reply's last content block, and yield the matching stream events.

        If `kind` differs from the last block's, or if `call_id` is set, that block is first closed and a new
        one started. `call_id` and the function's `name` are given only with the first piece of a tool call.
        """
        if call_id or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._close_block(is_complete=True)
            self._blocks.append(OutputBlock(len(self._blocks), kind, call_id, name))
            yield from self._start_events(self._blocks[-1])
        if piece:
            self._blocks[-1].pieces.append(piece)
            yield self._delta_event(self._blocks[-1], piece)

    def _close_block(self, is_complete: bool) -> Iterator[Json]:
        """Close the reply's last content block, if there is one, and yield the stream events that end it.

        `is_complete` is stored on the block, and is false if the token limit cut the block off.
        """
        if self._blocks:
            self._blocks[-1].is_complete = is_complete
            yield from self._stop_events(self._blocks[-1])
