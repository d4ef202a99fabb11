"""Sending a generation to its client."""

import asyncio
import contextlib
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.http.encoding import encode
from gateway.api.http.errors import Failure
from gateway.api.http.options import GenerationBody
from gateway.api.http.reply import ReplyFormat
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS
from gateway.requests.request import Request
from gateway.streaming.generation import Generation, Order

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


T = TypeVar("T")


class ClientLeft(HTTPException):
    """Ends a route whose client has disconnected. Nobody reads the response."""

    def __init__(self) -> None:
        super().__init__(400, "The client closed the connection.")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Return the result of `work`, or cancel it and raise ClientLeft. The body must have been read."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientLeft
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        del working  # Its exception refers to this frame. The cycle would keep the request's memory.


class GenerationResponse(Response):
    """Runs a generation for as long as the client is there, streamed or not."""

    def __init__(
        self,
        gateway: Gateway,
        body: GenerationBody,
        request: Request,
        order: Order,
        reply_format: type[ReplyFormat[Any]],
    ) -> None:
        super().__init__()
        self._request = request
        self._order = order
        self._gateway = gateway
        self._options = body
        self._reply_format = reply_format
        self._streaming: ReplyFormat[Any] | None = None  # Once the status has been sent.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientLeft):
            await while_connected(receive, self._answer(scope, receive, send))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._gateway.generate(self._request, self._order) as generation:
                reply = self._reply_format(generation, self._options)
                if self._options.stream:
                    await self._stream(generation, reply, send)
                    return
                deltas = [delta async for batch in generation for delta in batch]
        except EXPECTED_ERRORS as error:
            self._gateway.note_failure(error)
            failure = Failure.of(error).renamed(self._options.names)
            if self._streaming:
                await send({"type": "http.response.body", "body": self._streaming.failure(failure).encode()})
            else:
                await failure.response(HTTPConnection(scope))(scope, receive, send)
            return
        write = partial(reply.whole, deltas)
        body = await self._order.visit.run(write) if reply.is_slow(deltas) else write()
        await Response(body, 200, generation.headers, "application/json")(scope, receive, send)

    async def _stream(self, generation: Generation, reply: ReplyFormat[Any], send: Send) -> None:
        # The status waits for the first token or progress, so that a worker's refusal is a plain error.
        deltas = [] if generation.finished else await anext(generation)
        self._streaming = reply
        headers = [
            *STREAM_HEADERS,
            *((name.encode(), text.encode()) for name, text in generation.headers.items()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        text = reply.opening()
        while True:
            is_last = generation.finished
            if reply.is_slow(deltas):
                text += await self._order.visit.run(partial(reply.events, deltas))
            elif deltas:
                text += reply.events(deltas)
            elif not is_last:
                text += _progress_comment(generation)
            if is_last:
                break
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            text, deltas = "", await anext(generation)
        await send({"type": "http.response.body", "body": (text + reply.closing()).encode()})


def _progress_comment(generation: Generation) -> str:
    """Clients skip a comment, and proxies see that the stream is alive."""
    progress = generation.progress()
    counts = {"computed_tokens": progress.computed_tokens, "prompt_tokens": progress.prompt_tokens}
    return f": progress {encode(counts)}\n\n"
