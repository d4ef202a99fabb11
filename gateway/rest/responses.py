"""Putting replies and errors on the wire."""

import asyncio
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.choice import Delta
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, OverloadedError, status_of
from gateway.generation import Generation, Order
from gateway.positions import Position
from gateway.request import Request
from gateway.rest.bodies import GenerationBody
from gateway.rest.replies import Json, ReplyFormat

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
DONE = b"data: [DONE]\n\n"
# Longer lists are encoded in slices, between which a thread can give up the GIL.
SLICE_ITEMS = 4096

# ASCII only: some clients take U+2028 or U+0085 for the end of an event's line.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_long(value: object) -> str:
    """The same JSON, for a thread to write while the event loop runs."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(key)}:{encode_long(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, list):
        return _encode(value)
    if len(value) <= SLICE_ITEMS:
        return "[" + ",".join(map(encode_long, value)) + "]"
    slices = (value[start : start + SLICE_ITEMS] for start in range(0, len(value), SLICE_ITEMS))
    return "[" + ",".join(_encode(items)[1:-1] for items in slices) + "]"


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: Exception) -> tuple[Json, int, dict[str, str]]:
    """The body, the status and the headers."""
    if not isinstance(error, EXPECTED_ERRORS):
        return error_body(500, "The gateway failed. See its log."), 500, {}
    status, headers = status_of(error).http, {}
    if isinstance(error, OverloadedError):  # OpenAI's clients prefer the second.
        seconds = error.retry_after
        headers = {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(math.ceil(1000 * seconds))}
    return error_body(status, str(error), getattr(error, "param", None), error.code), status, headers


class GenerationResponse(Response):
    """Runs a generation for as long as the client is there, streamed or not."""

    def __init__(
        self,
        gateway: Gateway,
        body: GenerationBody,
        request: Request,
        order: Order,
        reply_format: type[ReplyFormat],
    ) -> None:
        super().__init__()
        self._request = request
        self._order = order
        self._started = False
        self._gateway = gateway
        self._options = body
        self._reply_format = reply_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = (
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.create_task(client_leaves()),
        )
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._gateway.generate(self._request, self._order) as generation:
                reply_format = self._reply_format(self._gateway, generation, self._options)
                if self._options.stream:
                    await self._stream(generation, reply_format, send)
                    return
                deltas = [delta async for batch in generation for delta in batch]
        except EXPECTED_ERRORS as error:
            self._gateway.note_failure(error)
            if not self._started:
                await json_response(*explain(error))(scope, receive, send)
                return
            await send({"type": "http.response.body", "body": _events([_encode(explain(error)[0])]) + DONE})
            return
        (body,) = await self._encoded(generation, deltas, lambda: [reply_format.reply(deltas)])
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _encoded(
        self, generation: Generation, deltas: Sequence[Delta], build: Callable[[], Iterable[Json]]
    ) -> list[str]:
        """A choice's first delta echoes its prompt, which for a long one is seconds of work."""
        firsts = (generation.choices[delta.index] for delta in deltas if delta.offset == 0)
        if self._options.echo and any(len(choice.prompt.token_ids) > SLICE_ITEMS for choice in firsts):
            return await asyncio.to_thread(lambda: list(map(encode_long, build())))
        return list(map(_encode, build()))

    async def _stream(self, generation: Generation, reply_format: ReplyFormat, send: Send) -> None:
        position = Position(list(generation.position.offsets), set(generation.position.finished))

        async def events(deltas: Sequence[Delta]) -> bytes:
            if not deltas:
                return b"" if generation.finished else _progress_comment(generation)
            chunks = await self._encoded(generation, deltas, lambda: map(reply_format.chunk, deltas))
            if generation.journal:
                ids = map(position.event_id_after, deltas)
                chunks = [f"{chunk}\nid: {event_id}" for chunk, event_id in zip(chunks, ids, strict=True)]
            return _events(chunks)

        # The status waits for the first token or progress, so that a worker's refusal is a plain error.
        deltas = [] if generation.finished else await anext(generation)
        self._started = True
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while not generation.finished:
            await send({"type": "http.response.body", "body": await events(deltas), "more_body": True})
            deltas = await anext(generation)
        last = await events(deltas)
        if self._options.stream_options.include_usage:
            last += _events([_encode(reply_format.usage_chunk())])
        await send({"type": "http.response.body", "body": last + DONE})


def _events(chunks: Iterable[str]) -> bytes:
    return "".join([f"data: {chunk}\n\n" for chunk in chunks]).encode()


def _progress_comment(generation: Generation) -> bytes:
    """Clients skip a comment, and proxies see that the stream is alive."""
    progress = generation.progress()
    counts = {"computed_tokens": progress.computed_tokens, "prompt_tokens": progress.prompt_tokens}
    return f": progress {_encode(counts)}\n\n".encode()
