"""Putting replies and errors on the wire."""

import asyncio
import json
from collections.abc import Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.core import Gateway
from gateway.errors import UnavailableError, UnknownModelError, WorkerError
from gateway.generation import Generation
from gateway.rest.bodies import GenerationBody
from gateway.rest.replies import Json, ReplyFormat
from mesh.errors import RequestError

EXPECTED_ERRORS = (RequestError, UnavailableError, WorkerError)
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

# ASCII only: some clients take U+2028 or U+0085 for the end of an event's line.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = (
        "server_error"
        if status >= 500
        else "authentication_error"
        if status == 401
        else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: Exception) -> tuple[Json, int]:
    if isinstance(error, RequestError):
        status = 404 if isinstance(error, UnknownModelError) else 400
        return error_body(status, str(error), error.param, error.code), status
    status = 503 if isinstance(error, UnavailableError) else 500
    known = isinstance(error, EXPECTED_ERRORS)
    return error_body(status, str(error) if known else "The gateway failed. See its log."), status


class GenerationResponse(Response):
    """Runs a generation for as long as the client is there, streamed or not."""

    def __init__(self, gateway: Gateway, body: GenerationBody, reply_format: type[ReplyFormat]) -> None:
        super().__init__()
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
        async with self._gateway.generate(self._options.to_request()) as generation:
            reply_format = self._reply_format(self._gateway, generation, self._options)
            if self._options.stream:
                await self._stream(generation, reply_format, send)
                return
            deltas = [delta async for batch in generation for delta in batch]
        await json_response(reply_format.reply(deltas))(scope, receive, send)

    async def _stream(self, generation: Generation, reply_format: ReplyFormat, send: Send) -> None:
        # The status waits for the first token, so that a worker's refusal is still a plain error.
        deltas = await anext(generation)
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            while not generation.finished:
                events = _events(map(reply_format.chunk, deltas))
                await send({"type": "http.response.body", "body": events, "more_body": True})
                deltas = await anext(generation)
            last = [reply_format.chunk(delta) for delta in deltas]
            if self._options.stream_options.include_usage:
                last.append(reply_format.usage_chunk())
        except EXPECTED_ERRORS as error:
            last = [explain(error)[0]]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join([f"data: {_encode(chunk)}\n\n" for chunk in chunks]).encode()
