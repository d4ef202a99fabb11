"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gateway.core import KEY_REFUSAL, Gateway
from gateway.errors import UnavailableError
from gateway.request import MAX_REQUEST_BYTES, check_token_ids
from gateway.rest.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.rest.replies import ChatReply, CompletionReply
from gateway.rest.responses import (
    EXPECTED_ERRORS,
    GenerationResponse,
    encode_long,
    error_body,
    explain,
    json_response,
)

# Larger bodies are read off the event loop.
INLINE_BYTES = 65_536

B = TypeVar("B", bound=Body)
T = TypeVar("T")


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="Daybreak", openapi_url=None)

    async def check_key(request: Request) -> None:
        if not gateway.admits(request.headers.get("authorization", "").encode("latin-1")):
            raise HTTPException(401, KEY_REFUSAL, {"www-authenticate": "Bearer"})

    app.include_router(_probe_routes(gateway))
    for routes in (_inference_routes(gateway), _operator_routes(gateway)):
        app.include_router(routes, dependencies=[Depends(check_key)])
    for kind in (*EXPECTED_ERRORS, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def _probe_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return json_response({"status": "alive"})

    @routes.get("/ready")
    async def ready() -> Response:
        if missing := gateway.router.missing_roles():
            raise UnavailableError(f"No {' or '.join(missing)} worker is ready. See `daybreak status`.")
        return json_response({"status": "ready"})

    return routes


def _operator_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/admin/status")
    async def status() -> Response:
        """Internal: `daybreak status --json` is the public form."""
        return json_response({"services": await gateway.node.mesh_status()})

    return routes


def _inference_routes(gateway: Gateway) -> APIRouter:
    routes, model = APIRouter(), gateway.model
    identity = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "daybreak"}

    def card() -> dict[str, object]:
        return {**identity, "max_model_len": gateway.max_model_len}

    @routes.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body, converted = await _parse(request, ChatBody, ChatBody.to_request)
        return GenerationResponse(gateway, body, converted, ChatReply)

    @routes.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body, converted = await _parse(request, CompletionBody, CompletionBody.to_request)
        return GenerationResponse(gateway, body, converted, CompletionReply)

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        gateway.check_model(name)
        return json_response(card())

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body, source = await _parse(request, TokenizeBody, TokenizeBody.to_source)
        gateway.check_model(body.model)
        (prompt,) = await gateway.prompts.build([source])
        token_ids = prompt.token_ids
        reply = {"count": len(token_ids), "max_model_len": gateway.max_model_len, "tokens": token_ids}
        return Response(await asyncio.to_thread(encode_long, reply), media_type="application/json")

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def check(body: DetokenizeBody) -> None:
            gateway.check_model(body.model)
            check_token_ids("tokens", body.tokens, model.architecture.vocab_size)

        body, _ = await _parse(request, DetokenizeBody, check)
        return json_response({"prompt": await asyncio.to_thread(gateway.tokenizer.decode, body.tokens)})

    return routes


async def _parse(request: Request, kind: type[B], convert: Callable[[B], T]) -> tuple[B, T]:
    data = await _read_body(request)

    def work() -> tuple[B, T]:
        body = kind.parse(data)
        return body, convert(body)

    return await asyncio.to_thread(work) if len(data) > INLINE_BYTES else work()


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(
        413, f"The body is over {MAX_REQUEST_BYTES >> 20} MiB. Send less, or smaller images."
    )
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return json_response(*explain(error))
    status, message = error.status_code, error.detail
    if status in (404, 405):
        path = request.scope["path"]
        hint = "See docs/api.md." if path.startswith("/v1/") else "OpenAI's routes begin with /v1."
        message = f"There is no route {request.method} {path}. {hint}"
    body = error_body(status, message, code="invalid_api_key" if status == 401 else None)
    return json_response(body, status, error.headers)
