"""Runs a parsed generation request for a REST route, and returns its reply or its event stream.

Until the status line is sent, errors are raised to the application's exception handler. After that, they
become the stream's last event.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gateway.api.http.encoding import encode
from gateway.api.http.errors import Failure
from gateway.api.http.options import GenerationBody
from gateway.api.http.reply import ReplyFormat
from gateway.context import RequestContext
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS
from gateway.interrupt import Interrupt
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta

STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class ClientLeft(HTTPException):
    """Ends a route whose client has disconnected. Nobody reads the response."""

    def __init__(self) -> None:
        super().__init__(400, "The client closed the connection.")


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise ClientLeft if the client disconnects. The body must have been read."""
    interrupt = Interrupt(ClientLeft)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        interrupt.fire()

    watcher = asyncio.create_task(watch())
    try:
        async with interrupt.scope():
            yield
    finally:
        watcher.cancel()


class EventStream(StreamingResponse):
    """Sends server-sent events until they end or the client disconnects, and then closes their generator.

    After a disconnect, Starlette's own loop leaves the generator, and so the request's prompts and images, in
    a reference cycle until the next garbage collection.
    """

    def __init__(self, events: AsyncGenerator[str, None], headers: Mapping[str, str]) -> None:
        super().__init__(events, 200, {**STREAM_HEADERS, **headers}, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientLeft):
            async with contextlib.aclosing(self._events), while_connected(receive):
                await self.stream_response(send)


async def respond(
    gateway: Gateway,
    request: Request,
    context: RequestContext,
    body: GenerationBody,
    reply_format: type[ReplyFormat[Any]],
) -> Response:
    """Generate the reply to a request, and return it whole or, after its first output, as a stream."""
    request.state.field_names = body.names
    request.state.after_response.callback(context.cancel)  # In case the stream's events are never iterated.
    async with while_connected(request.receive):
        with contextlib.ExitStack() as stack:
            stack.enter_context(context)
            generation = await gateway.generate(context)
            reply = reply_format(generation, body)
            if body.stream:
                # The status waits for the first token or progress, so a worker's rejection is a plain error.
                deltas = [] if generation.finished else await anext(generation)
                stack.pop_all()  # The stream closes the context.
                events = _events(gateway, context, generation, body, reply, deltas)
                return EventStream(events, generation.headers)
            deltas = [delta async for batch in generation for delta in batch]
        write = partial(reply.whole, deltas)
        text = await context.permit.run(write) if reply.is_slow(deltas) else write()
    return Response(text, 200, generation.headers, "application/json")


async def _events(
    gateway: Gateway,
    context: RequestContext,
    generation: Generation,
    body: GenerationBody,
    reply: ReplyFormat[Any],
    deltas: list[Delta],
) -> AsyncGenerator[str, None]:
    """Yield the server-sent events of a stream whose first batch is `deltas`, and then close its context."""
    try:
        with context:
            text = reply.opening()
            while True:
                is_last = generation.finished
                if reply.is_slow(deltas):
                    text += await context.permit.run(partial(reply.events, deltas))
                elif deltas:
                    text += reply.events(deltas)
                elif not is_last:
                    text += _progress_comment(generation)
                if is_last:
                    break
                yield text
                text, deltas = "", await anext(generation)
            yield text + reply.closing()
    except EXPECTED_ERRORS as error:
        gateway.record_error(error)
        yield reply.failure(Failure.of(error).renamed(body.names))


def _progress_comment(generation: Generation) -> str:
    """Return an SSE comment with the prefill's progress. Clients skip it, and proxies see a live stream."""
    progress = generation.progress()
    counts = {"computed_tokens": progress.computed_tokens, "prompt_tokens": progress.prompt_tokens}
    return f": progress {encode(counts)}\n\n"
