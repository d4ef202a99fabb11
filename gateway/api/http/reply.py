"""What an API says of a generation: one reply, or the events of a stream."""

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
    """Its methods give encoded text. A stream is `opening`, any `events`, and `closing` or `failure`."""

    def __init__(self, generation: Generation, body: B) -> None:
        self._generation = generation
        self._body = body

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Whether they are too much work for the event loop."""
        return False

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> str: ...

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, failure: Failure) -> str: ...


@dataclass
class OutputBlock:
    index: int
    kind: Literal["reasoning", "text", "call"]
    # Of a call, whose pieces are those of its arguments.
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ReplyFormat[B]):
    """One choice as a list of blocks, each of which begins, grows and ends before the next."""

    def __init__(self, generation: Generation, body: B) -> None:
        super().__init__(generation, body)
        self._blocks: list[OutputBlock] = []
        self._final_delta: Delta | None = None  # Once the choice has ended.

    @abstractmethod
    def _reply(self) -> Mapping[str, object]:
        """All that has come so far."""

    @abstractmethod
    def _start_events(self, block: OutputBlock) -> Iterable[Json]: ...

    @abstractmethod
    def _delta_event(self, block: OutputBlock, piece: str) -> Json: ...

    @abstractmethod
    def _stop_events(self, block: OutputBlock) -> Iterable[Json]: ...

    def whole(self, deltas: Sequence[Delta]) -> str:
        for _ in self._consume(deltas):
            pass
        return encode(self._reply())

    def events(self, deltas: Sequence[Delta]) -> str:
        return self._encode_events(self._consume(deltas))

    def _encode_events(self, events: Iterable[Json]) -> str:
        return "".join([f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events])

    def _consume(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            if delta.reasoning:
                yield from self._append("reasoning", delta.reasoning)
            # Text lies between the call that goes on and those that begin.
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
        if call_id or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._close_block(is_complete=True)
            self._blocks.append(OutputBlock(len(self._blocks), kind, call_id, name))
            yield from self._start_events(self._blocks[-1])
        if piece:
            self._blocks[-1].pieces.append(piece)
            yield self._delta_event(self._blocks[-1], piece)

    def _close_block(self, is_complete: bool) -> Iterator[Json]:
        if self._blocks:
            self._blocks[-1].is_complete = is_complete
            yield from self._stop_events(self._blocks[-1])
