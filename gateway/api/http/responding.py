"""Runs a parsed generation request for a REST route, and returns its reply or its event stream.

Until the status line is sent, errors are raised to the application's exception handler. After that, an
expected error ends the stream with an error event, and an unexpected one breaks the connection.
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
    """Raised to abort a request handler when the client has disconnected. Nobody receives the response."""

    def __init__(self) -> None:
        super().__init__(400, "The client closed the connection.")


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Run the body of an `async with`, but cancel it and raise ClientLeft if the HTTP client disconnects.

    Read the request's body first, since this function consumes the ASGI messages from `receive`.
    """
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
    """Streams server-sent events, and always closes the event generator, even if the client disconnects.

    Starlette's `StreamingResponse` does not close it after a disconnect. The generator, with the request's
    prompts and images, would then stay in a reference cycle until the next garbage collection.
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
    """Run a generation request, and return an HTTP response with the whole reply or with an event stream.

    A stream is returned only after the first token or prefill progress has arrived, so that an early failure
    still gets an HTTP error status. `context` is entered here, and closed when generation ends or the client
    disconnects.
    """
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
    """Yield the server-sent events of a streamed reply until generation ends, and then close `context`.

    `deltas` is the first batch of output, which the caller has already read from `generation`. An error in
    `EXPECTED_ERRORS` is recorded, and ends the stream with the API's error events. Any other is raised.
    """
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
    """Return an SSE comment line that says how many prompt tokens have been prefilled.

    Clients ignore comments, but the traffic keeps proxies from timing out during a long prefill.
    """
    progress = generation.progress()
    counts = {"computed_tokens": progress.computed_tokens, "prompt_tokens": progress.prompt_tokens}
    return f": progress {encode(counts)}\n\n"
