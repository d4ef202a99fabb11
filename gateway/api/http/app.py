"""Builds the REST API: its routes, their authentication, and the handler that turns errors into responses."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cache, partial
from typing import cast

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from daybreak_core.settings import Settings
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.anthropic.schemas import TokenCount
from gateway.api.http.admin_routes import operator_routes
from gateway.api.http.encoding import encode, encode_long, json_response
from gateway.api.http.errors import Failure, error_response
from gateway.api.http.generation_routes import GenerationShortcut, generation_routes
from gateway.api.http.open_request import OpenRequest, authenticate
from gateway.api.http.openapi import Health, document
from gateway.api.http.reading import read_body
from gateway.api.openai.completions.bodies import DetokenizeBody, TokenizeBody
from gateway.api.openai.completions.schemas import DetokenizeReply, TokenizeReply
from gateway.api.openai.responses.bodies import STATELESS
from gateway.api.openai.schemas import ModelCard, ModelList
from gateway.console import routes as console
from gateway.context import REVISION_HEADER, ROUTE_HEADER, RequestContext
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, UnavailableError
from gateway.requests.prompts import Prompt
from gateway.requests.request import check_token_ids
from gateway.revisions.revision import Revision


def create_app(gateway: Gateway, settings: Settings) -> ASGIApp:
    """Return the ASGI application that serves the REST API and the console, under `HttpProtocol`."""
    app = GenerationShortcut(create_routes(gateway, settings), gateway)
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("retry-after", "retry-after-ms", ROUTE_HEADER, REVISION_HEADER),
    )


def create_routes(gateway: Gateway, settings: Settings) -> FastAPI:
    """Return the FastAPI application that has every route, each with its authentication."""
    app = FastAPI(
        title="Daybreak",
        version="1",
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )

    async def check_admin_key(request: Request) -> None:
        if not authenticate(gateway.keyring, request.headers).is_admin:
            raise HTTPException(403, "This needs an admin key. Make one with `daybreak key --admin`.")

    async def open_request(request: Request) -> AsyncIterator[None]:
        with OpenRequest(gateway, request) as opened:
            request.state.opened = opened
            try:
                yield
            finally:
                del request.state.opened  # The two refer to each other.

    async def answer_error(request: Request, error: Exception) -> Response:
        gateway.record_error(error)
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            return replace(Failure.of(error), message=_no_route_message(request)).response(request)
        return error_response(request, error)

    app.include_router(_probe_routes(gateway))
    app.include_router(generation_routes(), dependencies=[Depends(open_request)])
    app.include_router(_token_routes(gateway), dependencies=[Depends(open_request)])
    app.include_router(_description_routes(gateway, app), dependencies=[Depends(open_request)])
    app.include_router(operator_routes(gateway, settings), dependencies=[Depends(check_admin_key)])
    app.include_router(console.page_routes())
    app.include_router(console.data_routes(gateway), dependencies=[Depends(check_admin_key)])
    for kind in (*EXPECTED_ERRORS, HTTPException, Exception):
        app.add_exception_handler(kind, answer_error)
    return app


def _probe_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return json_response(Health(status="alive"))

    @routes.get("/ready")
    async def ready() -> Response:
        gateway.check_not_draining()
        if missing := gateway.catalog.missing_roles():
            raise UnavailableError(f"No {' or '.join(missing)} worker is ready. See `daybreak status`.")
        return json_response(Health(status="ready"))

    return routes


def _token_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    async def prompt_of(request: Request, kind: type[TokenizeBody | MessageBody]) -> tuple[Revision, Prompt]:
        opened: OpenRequest = request.state.opened
        data = await read_body(request, opened.permit)
        _, parsed = await opened.parse(data, kind, lambda body: body.to_request())
        context = RequestContext(parsed, opened.permit, chosen_revision=opened.chosen_revision)
        async with opened.connection.while_connected():
            return await gateway.tokenize(context)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        _, prompt = await prompt_of(request, MessageBody)
        return json_response(TokenCount(input_tokens=len(prompt.token_ids)))

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        revision, prompt = await prompt_of(request, TokenizeBody)
        token_ids = cast(list[int], prompt.token_ids)
        reply = TokenizeReply(count=len(token_ids), max_model_len=revision.max_model_len, tokens=token_ids)
        text = await request.state.opened.in_thread(partial(encode_long, reply))
        return Response(text, media_type="application/json")

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def decode() -> str:
            check_token_ids("tokens", body.tokens, revision.model.architecture.vocab_size)
            return encode(DetokenizeReply(prompt=revision.tokenizer.decode(body.tokens)))

        opened: OpenRequest = request.state.opened
        body, _ = await opened.parse(await read_body(request, opened.permit), DetokenizeBody, lambda _: None)
        revision = await gateway.catalog.resolve(body.model, opened.chosen_revision)
        return Response(await opened.in_thread(decode), media_type="application/json")

    return routes


def _description_routes(gateway: Gateway, app: FastAPI) -> APIRouter:
    routes, described = APIRouter(), cache(lambda: document(app))

    def card(revision: Revision) -> ModelCard:
        return ModelCard(
            id=revision.model.name,
            object="model",
            created=revision.created,
            owned_by="daybreak",
            max_model_len=revision.max_model_len,
        )

    @routes.get("/v1/models")
    async def list_models() -> Response:
        return json_response(ModelList(object="list", data=list(map(card, gateway.catalog.models()))))

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        revision = await gateway.catalog.resolve(name, request.state.opened.chosen_revision)
        return json_response(card(revision))

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(described))

    return routes


def _no_route_message(request: Request) -> str:
    """Return the message for a request whose path or method has no route, with the likely remedy."""
    path = request.scope["path"]
    hint = "See /openapi.json."
    if path.startswith("/v1/v1/"):
        hint = "This client adds /v1 itself, so leave it out of the base URL."
    elif path.startswith("/v1/responses/"):
        hint = STATELESS
    elif not path.startswith("/v1/"):
        hint = "OpenAI's and Anthropic's routes begin with /v1."
    return f"There is no route {request.method} {path}. {hint}"
