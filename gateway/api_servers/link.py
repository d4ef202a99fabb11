"""Carries messages and calls between the coordinator and one API server, over a pair of Unix sockets.

Messages are handled in the order in which they were sent. All those of one turn of the event loop go in one
frame, so a burst of requests costs one system call. A frame is a length and then a MessagePack list.
"""

import asyncio
import itertools
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any, cast

import msgspec

from daybreak.errors import SHUTTING_DOWN
from gateway.api_servers.messages import Message
from gateway.errors import UnavailableError

logger = logging.getLogger(__name__)

_LENGTH_BYTES = 4


class _Request(msgspec.Struct, tag=0, array_like=True):
    message: Message
    call: int | None = None  # The number that the reply must have, if the sender waits for one.


class _Reply(msgspec.Struct, tag=1, array_like=True):
    value: Any
    call: int


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[_Request | _Reply]).decode


class Link(asyncio.Protocol):
    """Implements one end of the connection between the coordinator and an API server.

    `handle` is called with each message that arrives. For a call, it returns the reply, or a coroutine that
    gives the reply. If it raises, the link closes, which ends the API server and frees all that it held.
    """

    def __init__(self, handle: Callable[[Message], object]) -> None:
        self.closed = asyncio.Event()
        self._handle = handle
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent: list[_Request | _Reply] = []
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()  # The event loop refers to tasks only weakly.

    async def connect(self, end: socket.socket) -> None:
        """Start to use `end`, which the link then owns. Messages that were sent before go out now."""
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, message: Message) -> None:
        """Send a message that has no reply. It is dropped if the link has closed."""
        self._post(_Request(message))

    async def call(self, message: Message) -> Any:
        """Send a message and return its reply. Raises UnavailableError if the link closes first."""
        if self.closed.is_set():
            raise _closed_error()
        number = next(self._numbers)
        reply = self._calls[number] = asyncio.get_running_loop().create_future()
        self._post(_Request(message, number))
        try:
            return await reply
        finally:
            del self._calls[number]

    def close(self) -> None:
        """Write the messages that are still unsent, and close the link."""
        self._flush()
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(_closed_error())
        for task in self._answering:
            task.cancel()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            items = _decode(received[_LENGTH_BYTES:end])
            del received[:end]
            for item in items:
                if isinstance(item, _Request):
                    self._answer(item)
                elif (reply := self._calls.get(item.call)) and not reply.done():
                    reply.set_result(item.value)

    def _answer(self, request: _Request) -> None:
        result = self._handle(request.message)
        if request.call is None:
            return
        if isinstance(result, Coroutine):
            task = asyncio.create_task(self._answer_later(result, request.call))
            self._answering.add(task)
            task.add_done_callback(self._answering.remove)
        else:
            self._post(_Reply(result, request.call))

    async def _answer_later(self, result: Coroutine[None, None, object], call: int) -> None:
        try:
            self._post(_Reply(await result, call))
        except Exception:
            logger.exception("A call between the gateway's processes failed.")
            self.close()

    def _post(self, item: _Request | _Reply) -> None:
        if self.closed.is_set():
            return
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(item)

    def _flush(self) -> None:
        if self._unsent and self._transport and not self._transport.is_closing():
            frame, self._unsent = _encode(self._unsent), []
            self._transport.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)


def _closed_error() -> UnavailableError:
    return UnavailableError("The gateway is shutting down. Send the request again.", SHUTTING_DOWN)
