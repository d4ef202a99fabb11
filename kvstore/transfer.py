"""Frames as gRPC messages: small ones travel together, and large ones in pieces."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from daybreak.v1.kvstore_pb2 import FetchResponse, Piece, PullResponse
from kvstore.frame import FrameError, Label

PIECE_BYTES = 2 << 20
_FULL_MESSAGE_BYTES = 1 << 20

Message = TypeVar("Message", PullResponse, FetchResponse)


def pack(frames: Iterable[tuple[Label, bytes]], new_message: type[Message]) -> Iterator[tuple[Message, int]]:
    """Messages, each with its bytes of payload. `frames` is read no further ahead than one message."""
    message, size = new_message(), 0
    for label, payload in frames:
        header = label.seal(payload)
        for start in range(0, max(len(payload), 1), PIECE_BYTES):
            data = payload[start : start + PIECE_BYTES]
            message.pieces.add(header=b"" if start else header, data=data)
            size += len(data)
            if size >= _FULL_MESSAGE_BYTES:
                yield message, size
                message, size = new_message(), 0
    if message.pieces:
        yield message, size


class Unpacker:
    """Puts the expected frames together again, and lets only intact ones through."""

    def __init__(self, expected: Iterable[Label]) -> None:
        self._expected = iter(expected)
        self._label = next(self._expected, None)
        self._header = b""
        self._payload = bytearray()

    @property
    def complete(self) -> bool:
        return self._label is None

    def feed(self, pieces: Iterable[Piece]) -> Iterator[tuple[Label, bytes | memoryview]]:
        for piece in pieces:
            label = self._label
            if label is None:
                raise FrameError("more frames arrived than were asked for")
            self._header = self._header or piece.header
            payload: bytes | memoryview = piece.data
            if self._payload or len(payload) < label.size:
                self._payload += payload
                if len(self._payload) < label.size:
                    continue
                payload = memoryview(self._payload)
            label.check(self._header, payload)
            self._label, self._header, self._payload = next(self._expected, None), b"", bytearray()
            yield label, payload
