"""Runs a parsed generation request for a REST route, and returns its reply or its event stream.

Until the status line is sent, errors are raised to the application's exception handler. After that, an
expected error ends the stream with an error event, and an unexpected one breaks the connection.
"""

from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.http.connection import ClientLeft
from gateway.api.http.encoding import encode
from gateway.api.http.errors import FIELD_NAMES_KEY, Failure
from gateway.api.http.open_request import OpenRequest
from gateway.api.http.options import GenerationBody
from gateway.api.http.reply import ReplyFormat
from gateway.context import RequestContext
from gateway.errors import EXPECTED_ERRORS
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta

STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"transfer-encoding", b"chunked"),
)


async def respond(
    opened: OpenRequest, context: RequestContext, body: GenerationBody, reply_format: type[ReplyFormat[Any]]
) -> Response:
    """Run a generation request, and return an HTTP response with the whole reply or with an event stream.

    A stream is returned only after the first token or prefill progress has arrived, so that an early failure
    still gets an HTTP error status. `context` is closed when generation ends or the client disconnects.
    """
    opened.request.scope[FIELD_NAMES_KEY], opened.context = body.names, context
    async with opened.connection.while_connected():
        try:
            generation = await opened.gateway.generate(context)
            reply = reply_format(generation, body)
            if body.stream:
                deltas = [] if generation.finished else await anext(generation)
                return EventStream(opened, context, generation, reply, deltas)
            deltas = await generation.read_all()
        except BaseException as error:
            context.close(error)
            raise
        context.close(None)
        write = partial(reply.whole, deltas)
        text = await context.permit.run(write) if reply.is_slow(deltas) else write()
    return Response(text, 200, generation.headers, "application/json")


class EventStream(Response):
    """Sends a generation's output as server-sent events, and then closes the request's context.

    While the client keeps up, `_write_now` sends the tokens, and the request's task stays asleep. The task
    sends each choice's first and last output, progress comments, and whatever has piled up behind a full
    socket.
    """

    status_code, background = 200, None

    def __init__(
        self,
        opened: OpenRequest,
        context: RequestContext,
        generation: Generation,
        reply: ReplyFormat[Any],
        first_deltas: list[Delta],
    ) -> None:
        """Create the response. `first_deltas` is the output that the caller has read from `generation`."""
        self._gateway, self._connection = opened.gateway, opened.connection
        self._context, self._generation, self._reply = context, generation, reply
        self._first_deltas = first_deltas
        own = [(name.encode(), value.encode("latin-1")) for name, value in generation.headers.items()]
        self.raw_headers = [*STREAM_HEADERS, *own]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._connection.while_connected():
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                if scope["method"] == "HEAD":
                    return await _send_text(send, "", is_last=True)
                try:
                    with self._context:
                        await self._send_events(send)
                except EXPECTED_ERRORS as error:
                    self._gateway.record_error(error)
                    failure = Failure.of(error).renamed(scope[FIELD_NAMES_KEY])
                    await _send_text(send, self._reply.failure(failure), is_last=True)
        except ClientLeft:
            return None

    async def _send_events(self, send: Send) -> None:
        generation, reply, deltas = self._generation, self._reply, self._first_deltas
        self._first_deltas = []
        generation.offer_deltas_to(self._write_now)
        text = reply.opening()
        while True:
            is_last = generation.finished
            if reply.is_slow(deltas):
                text += await self._context.permit.run(partial(reply.events, deltas))
            elif deltas:
                text += reply.events(deltas)
            elif not is_last:
                text += _progress_comment(generation)
            if is_last:
                return await _send_text(send, text + reply.closing(), is_last=True)
            await _send_text(send, text, is_last=False)
            text, deltas = "", await anext(generation)

    def _write_now(self, deltas: list[Delta]) -> bool:
        """Write the events of `deltas` to the socket and return True, or return False if it is full."""
        if not self._connection.is_writable:
            return False
        self._connection.write_chunk(self._reply.events(deltas).encode())
        return True


async def _send_text(send: Send, text: str, *, is_last: bool) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


def _progress_comment(generation: Generation) -> str:
    """Return an SSE comment line that says how many prompt tokens have been prefilled.

    Clients ignore comments, but the traffic keeps proxies from timing out during a long prefill.
    """
    progress = generation.progress()
    counts = {"computed_tokens": progress.computed_tokens, "prompt_tokens": progress.prompt_tokens}
    return f": progress {encode(counts)}\n\n"
