"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from daybreak_core.settings import Settings
from gateway.admission.tenant_limiter import Visit
from gateway.admission.tenants import KEY_REFUSAL
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.anthropic.replies import MessageReply
from gateway.api.http.admin_routes import operator_routes
from gateway.api.http.auth import identify
from gateway.api.http.body import Body
from gateway.api.http.encoding import encode, encode_long, json_response
from gateway.api.http.errors import Failure
from gateway.api.http.openapi import document
from gateway.api.http.options import GenerationBody
from gateway.api.http.reading import read_body
from gateway.api.http.reply import ReplyFormat
from gateway.api.http.responding import GenerationResponse, while_connected
from gateway.api.openai.completions.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.api.openai.completions.replies import ChatReply, CompletionReply
from gateway.api.openai.responses.bodies import STATELESS, ResponseBody
from gateway.api.openai.responses.replies import ResponseReply
from gateway.console import routes as console
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, NotFoundError, UnavailableError, quoted
from gateway.observability.spans import RequestTrace
from gateway.requests.prompts import Prompt
from gateway.requests.request import check_token_ids
from gateway.revisions.revision import Revision
from gateway.revisions.traffic import asked_revision
from gateway.streaming.generation import REVISION_HEADER, ROUTE_HEADER, SESSION_HEADER, WORKERS_HEADER, Order
from gateway.streaming.positions import Position

# By the name under which a journal knows them: how a request is read, and how it is answered.
FORMS: dict[str, tuple[type[GenerationBody], type[ReplyFormat[Any]]]] = {
    "chat": (ChatBody, ChatReply),
    "completion": (CompletionBody, CompletionReply),
    "response": (ResponseBody, ResponseReply),
    "message": (MessageBody, MessageReply),
}

B = TypeVar("B", bound=Body)
T = TypeVar("T")


def create_app(gateway: Gateway, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="Daybreak",
        version="1",
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )

    async def check_key(request: Request) -> None:
        caller = identify(gateway.keyring, request.headers)
        if caller is None:
            raise HTTPException(401, KEY_REFUSAL, {"www-authenticate": "Bearer"})
        request.state.caller = caller

    async def check_admin_key(request: Request) -> None:
        await check_key(request)
        if not request.state.caller.is_admin:
            raise HTTPException(403, "This needs an admin key. Make one with `daybreak key --admin`.")

    async def visit(request: Request) -> AsyncIterator[None]:
        """It ends once the response has been sent."""
        await check_key(request)
        with gateway.lobby.visit(request.state.caller.tenant) as request.state.visit:
            asked = request.headers.get(REVISION_HEADER, "")
            request.state.visit.revision = asked_revision(request.state.caller, asked)
            yield

    async def answer_error(request: Request, error: Exception) -> Response:
        gateway.note_failure(error)
        return _error_response(request, error)

    app.include_router(_probe_routes(gateway))
    app.include_router(_inference_routes(gateway), dependencies=[Depends(visit)])
    app.include_router(_token_routes(gateway), dependencies=[Depends(visit)])
    app.include_router(_description_routes(gateway, app), dependencies=[Depends(visit)])
    app.include_router(operator_routes(gateway, settings), dependencies=[Depends(check_admin_key)])
    app.include_router(console.page_routes())
    app.include_router(console.data_routes(gateway), dependencies=[Depends(check_admin_key)])
    for kind in (*EXPECTED_ERRORS, HTTPException, Exception):
        app.add_exception_handler(kind, answer_error)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("retry-after", "retry-after-ms", ROUTE_HEADER, REVISION_HEADER),
        )
    return app


def _probe_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        return json_response({"status": "alive"})

    @routes.get("/ready")
    async def ready() -> Response:
        gateway.check_staying()
        if missing := gateway.catalog.missing_roles():
            raise UnavailableError(f"No {' or '.join(missing)} worker is ready. See `daybreak status`.")
        return json_response({"status": "ready"})

    return routes


def _inference_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    async def answer(request: Request, form: str) -> Response:
        (kind, reply_format), visit = FORMS[form], request.state.visit
        workers, data = _pinned_workers(gateway, request), await read_body(request, visit)
        body, converted = await _parse(request, data, kind, kind.to_request)
        journal = gateway.journals.begin(visit.tenant.name, form, data) if converted.resumable else None
        session = request.headers.get(SESSION_HEADER, body.session)
        trace = RequestTrace(request.headers, is_streamed=bool(body.stream))
        order = Order(
            visit, body.timeout, journal, session=session, clamps=body.clamps, workers=workers, trace=trace
        )
        return GenerationResponse(gateway, body, converted, order, reply_format)

    @routes.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await answer(request, "chat")

    @routes.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await answer(request, "completion")

    @routes.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        return await answer(request, "response")

    @routes.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        return await answer(request, "message")

    @routes.get("/v1/streams/{name}")
    async def resume_stream(
        name: str, request: Request, last_event_id: Annotated[str, Header()] = ""
    ) -> Response:
        """`name` is the `id` of a chat completion or a completion that was `resumable`."""
        visit, position = request.state.visit, Position.from_event_id(last_event_id)
        journal = await gateway.journals.find(visit.tenant.name, name.rpartition("-")[2])
        visit.grow(journal.size)
        if journal.head.form not in FORMS:
            raise NotFoundError("That stream began over gRPC. Resume it there.", code="stream_not_found")
        kind, reply_format = FORMS[journal.head.form]
        body, converted = await _parse(request, journal.head.body, kind, kind.to_request)
        session = request.headers.get(SESSION_HEADER, body.session)
        trace = RequestTrace(request.headers, is_streamed=True)
        order = Order(visit, body.timeout, journal, position, session, trace=trace)
        return GenerationResponse(gateway, body, converted, order, reply_format)

    return routes


def _token_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    async def prompt_of(request: Request, kind: type[TokenizeBody | MessageBody]) -> tuple[Revision, Prompt]:
        visit = request.state.visit
        _, converted = await _parse(request, await read_body(request, visit), kind, lambda b: b.to_request())
        return await while_connected(request.receive, gateway.render(converted, visit))

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        _, prompt = await prompt_of(request, MessageBody)
        return json_response({"input_tokens": len(prompt.token_ids)})

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        revision, prompt = await prompt_of(request, TokenizeBody)
        token_ids = prompt.token_ids
        reply = {"count": len(token_ids), "max_model_len": revision.max_model_len, "tokens": token_ids}
        return Response(await _in_thread(request, partial(encode_long, reply)), media_type="application/json")

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def decode() -> str:
            check_token_ids("tokens", body.tokens, revision.model.architecture.vocab_size)
            return encode({"prompt": revision.tokenizer.decode(body.tokens)})

        visit = request.state.visit
        body, _ = await _parse(request, await read_body(request, visit), DetokenizeBody, lambda _: None)
        revision = await gateway.traffic.usual(body.model, visit)
        return Response(await _in_thread(request, decode), media_type="application/json")

    return routes


def _description_routes(gateway: Gateway, app: FastAPI) -> APIRouter:
    routes, described = APIRouter(), cache(lambda: document(app))

    def card(revision: Revision) -> dict[str, object]:
        identity = {"id": revision.model.name, "object": "model", "created": revision.created}
        return {**identity, "owned_by": "daybreak", "max_model_len": revision.max_model_len}

    @routes.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(card, gateway.catalog.models()))})

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        return json_response(card(await gateway.traffic.usual(name, request.state.visit)))

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(described))

    return routes


def _pinned_workers(gateway: Gateway, request: Request) -> frozenset[str]:
    """Internal: `daybreak verify` names the workers that it tests."""
    workers = frozenset(request.headers.get(WORKERS_HEADER, "").split())
    if workers and not request.state.caller.is_admin:
        raise HTTPException(403, "Choosing workers needs an admin key. Make one with `daybreak key --admin`.")
    for name in workers:
        if (worker := gateway.node.members.find(name)) is None:
            raise NotFoundError(f"There is no service {quoted(name)}. `daybreak status` lists their ids.")
        request.state.visit.revision = request.state.visit.revision or worker.revision
    return workers


async def _parse(request: Request, data: bytes, kind: type[B], convert: Callable[[B], T]) -> tuple[B, T]:
    """Parse a body and convert it, in one of its tenant's threads if it is large."""

    def work() -> tuple[B, T]:
        body = kind.parse(data)
        return body, convert(body)

    return await _in_thread(request, work) if request.state.visit.is_large else work()


async def _in_thread(request: Request, work: Callable[[], T]) -> T:
    """Run `work` in one of the tenant's threads, and stop it if the client leaves."""
    visit: Visit = request.state.visit
    return await while_connected(request.receive, visit.run(work))


def _error_response(request: Request, error: Exception) -> Response:
    failure = Failure.of(error)
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        path = request.scope["path"]
        hint = "See /openapi.json."
        if path.startswith("/v1/v1/"):
            hint = "This client adds /v1 itself, so leave it out of the base URL."
        elif path.startswith("/v1/responses/"):
            hint = STATELESS
        elif not path.startswith("/v1/"):
            hint = "OpenAI's and Anthropic's routes begin with /v1."
        failure = replace(failure, message=f"There is no route {request.method} {path}. {hint}")
    return failure.response(request)
