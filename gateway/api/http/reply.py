"""What an API says of a generation: one reply, or the events of a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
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
class Block:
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
        self._blocks: list[Block] = []
        self._last: Delta | None = None  # Once the choice has ended.

    @abstractmethod
    def _reply(self) -> Json:
        """All that has come so far."""

    @abstractmethod
    def _begun(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def _ended(self, block: Block) -> Iterable[Json]: ...

    def whole(self, deltas: Sequence[Delta]) -> str:
        for _ in self._absorb(deltas):
            pass
        return encode(self._reply())

    def events(self, deltas: Sequence[Delta]) -> str:
        return self._framed(self._absorb(deltas))

    def _framed(self, events: Iterable[Json]) -> str:
        return "".join([f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events])

    def _absorb(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            if delta.reasoning:
                yield from self._add("reasoning", delta.reasoning)
            # Text lies between the call that goes on and those that begin.
            for call in delta.tool_calls:
                if not call.id:
                    yield from self._add("call", call.arguments)
            if delta.text:
                yield from self._add("text", delta.text)
            for call in delta.tool_calls:
                if call.id:
                    yield from self._add("call", call.arguments, call.id, call.name)
            if delta.finish_reason:
                self._last = delta
                yield from self._end(is_complete=delta.finish_reason != "length")

    def _add(
        self, kind: Literal["reasoning", "text", "call"], piece: str, call_id: str = "", name: str = ""
    ) -> Iterator[Json]:
        if call_id or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._end(is_complete=True)
            self._blocks.append(Block(len(self._blocks), kind, call_id, name))
            yield from self._begun(self._blocks[-1])
        if piece:
            self._blocks[-1].pieces.append(piece)
            yield self._grown(self._blocks[-1], piece)

    def _end(self, is_complete: bool) -> Iterator[Json]:
        if self._blocks:
            self._blocks[-1].is_complete = is_complete
            yield from self._ended(self._blocks[-1])
