"""Carries KV agents' calls in both directions between a worker's event loop and a rank's.

The messages travel on the rank's socket, so they arrive in order, and are lost only when the worker ends.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any, TypeVar

from msgspec import Raw, Struct, msgpack

from daybreak_engine.kv_agent.calls import Count, Load, Locate, Read, Serve, Settle, Write

T = TypeVar("T")
AnyCall = Read | Write | Load | Settle | Serve | Locate | Count


class _Request(Struct, tag=True, array_like=True):
    id: int
    call: AnyCall


class _Reply(Struct, tag=True, array_like=True):
    id: int
    result: Raw


class _Cancel(Struct, tag=True, array_like=True):
    id: int


_decoder = msgpack.Decoder(_Request | _Reply | _Cancel)


class Link:
    """Makes calls to the other end of a connection, and answers that end's calls with `serve`.

    `send` writes a message to the connection, and may block. `fail` is given any exception from `serve`.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        send: Callable[[bytes], None],
        serve: Callable[[AnyCall], Awaitable[object]],
        fail: Callable[[BaseException], object],
    ) -> None:
        self._loop, self._send, self._serve, self._fail = loop, send, serve, fail
        self._sender = ThreadPoolExecutor(1, "kv-link")  # One thread keeps the messages in order.
        self._ids = count()
        self._asked: dict[int, asyncio.Future[Raw]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    async def call(self, call: AnyCall, returns: type[T]) -> T:
        """Make a call, and return its result as the type `returns`. Cancelling this cancels the call."""
        number = next(self._ids)
        reply = self._asked[number] = self._loop.create_future()
        self._post(_Request(number, call))
        try:
            return msgpack.decode(await reply, type=returns)
        finally:
            if self._asked.pop(number, None):
                self._post(_Cancel(number))

    def notify(self, call: AnyCall) -> None:
        """Make a call without waiting for its result."""
        self._post(_Request(next(self._ids), call))

    def receive(self, data: bytes) -> None:
        """Handle a message from the other end. Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._handle, _decoder.decode(data))

    def _handle(self, message: _Request | _Reply | _Cancel) -> None:
        if isinstance(message, _Request):
            task = self._answering[message.id] = asyncio.create_task(self._answer(message))
            task.add_done_callback(lambda _: self._answering.pop(message.id))
        elif isinstance(message, _Cancel):
            if message.id in self._answering:
                self._answering[message.id].cancel()
        elif (reply := self._asked.pop(message.id, None)) and not reply.done():
            reply.set_result(message.result)

    async def _answer(self, request: _Request) -> None:
        try:
            self._post(_Reply(request.id, Raw(msgpack.encode(await self._serve(request.call)))))
        except Exception as error:
            self._fail(error)

    def _post(self, message: Any) -> None:
        self._sender.submit(self._send, msgpack.encode(message))
