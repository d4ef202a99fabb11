"""Builds the REST API: its routes, their authentication, and the handler that turns errors into responses."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, TypeVar, cast

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from daybreak_core.settings import Settings
from gateway.admission.tenant_limiter import TenantPermit
from gateway.admission.tenants import BAD_KEY_MESSAGE
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.anthropic.replies import MessageReply
from gateway.api.anthropic.schemas import TokenCount
from gateway.api.http.admin_routes import operator_routes
from gateway.api.http.auth import identify
from gateway.api.http.body import Body
from gateway.api.http.encoding import encode, encode_long, json_response
from gateway.api.http.errors import Failure
from gateway.api.http.openapi import Health, document
from gateway.api.http.options import GenerationBody
from gateway.api.http.reading import read_body
from gateway.api.http.reply import ReplyFormat
from gateway.api.http.responding import respond, while_connected
from gateway.api.openai.completions.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.api.openai.completions.replies import ChatReply, CompletionReply
from gateway.api.openai.completions.schemas import DetokenizeReply, TokenizeReply
from gateway.api.openai.responses.bodies import STATELESS, ResponseBody
from gateway.api.openai.responses.replies import ResponseReply
from gateway.api.openai.schemas import ModelCard, ModelList
from gateway.console import routes as console
from gateway.context import REVISION_HEADER, ROUTE_HEADER, SESSION_HEADER, WORKERS_HEADER, RequestContext
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, NotFoundError, UnavailableError, quoted
from gateway.observability.spans import RequestTrace
from gateway.requests.prompts import Prompt
from gateway.requests.request import check_token_ids
from gateway.revisions.revision import Revision
from gateway.streaming.positions import StreamPosition

# The body class and the reply format of each generation API, by the API's name. A resumable stream saves
# that name in its journal's `form` field.
FORMS: dict[str, tuple[type[GenerationBody], type[ReplyFormat[Any]]]] = {
    "chat": (ChatBody, ChatReply),
    "completion": (CompletionBody, CompletionReply),
    "response": (ResponseBody, ResponseReply),
    "message": (MessageBody, MessageReply),
}

B = TypeVar("B", bound=Body)
T = TypeVar("T")


def create_app(gateway: Gateway, settings: Settings) -> FastAPI:
    """Return the ASGI application that serves the REST API and the console."""
    app = FastAPI(
        title="Daybreak",
        version="1",
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )

    async def check_key(request: Request) -> None:
        caller = identify(gateway.keyring, request.headers)
        if caller is None:
            raise HTTPException(401, BAD_KEY_MESSAGE, {"www-authenticate": "Bearer"})
        request.state.caller = caller

    async def check_admin_key(request: Request) -> None:
        await check_key(request)
        if not request.state.caller.is_admin:
            raise HTTPException(403, "This needs an admin key. Make one with `daybreak key --admin`.")

    async def open_request(request: Request) -> AsyncIterator[None]:
        """Authenticate a request, and count it against its tenant's limits until the response is sent.

        Also checks that the caller may choose the revision that the headers name, if any. Stores `caller`,
        `permit`, `chosen_revision` and the exit stack `after_response` in `request.state`, for the route.
        """
        await check_key(request)
        state = request.state
        with contextlib.ExitStack() as state.after_response:
            state.permit = state.after_response.enter_context(
                gateway.admission.open_request(state.caller.tenant)
            )
            state.chosen_revision = request.headers.get(REVISION_HEADER, "")
            state.caller.check_may_choose_revision(state.chosen_revision)
            yield

    async def answer_error(request: Request, error: Exception) -> Response:
        gateway.record_error(error)
        return _error_response(request, error)

    app.include_router(_probe_routes(gateway))
    app.include_router(_inference_routes(gateway), dependencies=[Depends(open_request)])
    app.include_router(_token_routes(gateway), dependencies=[Depends(open_request)])
    app.include_router(_description_routes(gateway, app), dependencies=[Depends(open_request)])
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
        return json_response(Health(status="alive"))

    @routes.get("/ready")
    async def ready() -> Response:
        gateway.check_not_draining()
        if missing := gateway.catalog.missing_roles():
            raise UnavailableError(f"No {' or '.join(missing)} worker is ready. See `daybreak status`.")
        return json_response(Health(status="ready"))

    return routes


def _inference_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    async def answer(request: Request, api_name: str) -> Response:
        """Read, parse and run a generation request, and return its response or event stream.

        `api_name` selects the request and reply format: "chat", "completion", "response" or "message".
        """
        (body_type, reply_format), permit = FORMS[api_name], request.state.permit
        workers, revision = _chosen_workers(gateway, request)
        data = await read_body(request, permit)
        body, parsed = await _parse(request, data, body_type, body_type.to_request)
        context = RequestContext(
            parsed,
            permit,
            timeout=body.timeout,
            session=request.headers.get(SESSION_HEADER, body.session),
            clamp_max_tokens=body.clamp_max_tokens,
            chosen_revision=request.state.chosen_revision or revision,
            chosen_workers=workers,
            journal=gateway.journals.begin(permit.tenant.name, api_name, data) if parsed.resumable else None,
            trace=RequestTrace(request.headers, is_streamed=bool(body.stream)),
        )
        return await respond(gateway, request, context, body, reply_format)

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
        """Continue an interrupted stream after the event that the `Last-Event-ID` header names.

        `name` is the `id` of a chat completion or a completion that was requested with `resumable`. Without
        the header, the stream is sent from its start.
        """
        permit, position = request.state.permit, StreamPosition.from_event_id(last_event_id)
        journal = await gateway.journals.find(permit.tenant.name, name.rpartition("-")[2])
        permit.grow(journal.size)
        if journal.head.form not in FORMS:
            raise NotFoundError("That stream began over gRPC. Resume it there.", code="stream_not_found")
        body_type, reply_format = FORMS[journal.head.form]
        body, parsed = await _parse(request, journal.head.body, body_type, body_type.to_request)
        context = RequestContext(
            parsed,
            permit,
            timeout=body.timeout,
            session=request.headers.get(SESSION_HEADER, body.session),
            chosen_revision=request.state.chosen_revision,
            journal=journal,
            position=position,
            trace=RequestTrace(request.headers, is_streamed=True),
        )
        return await respond(gateway, request, context, body, reply_format)

    return routes


def _token_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()

    async def prompt_of(request: Request, kind: type[TokenizeBody | MessageBody]) -> tuple[Revision, Prompt]:
        permit = request.state.permit
        _, parsed = await _parse(request, await read_body(request, permit), kind, lambda b: b.to_request())
        context = RequestContext(parsed, permit, chosen_revision=request.state.chosen_revision)
        async with while_connected(request.receive):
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
        return Response(await _in_thread(request, partial(encode_long, reply)), media_type="application/json")

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def decode() -> str:
            check_token_ids("tokens", body.tokens, revision.model.architecture.vocab_size)
            return encode(DetokenizeReply(prompt=revision.tokenizer.decode(body.tokens)))

        data = await read_body(request, request.state.permit)
        body, _ = await _parse(request, data, DetokenizeBody, lambda _: None)
        revision = await gateway.catalog.resolve(body.model, request.state.chosen_revision)
        return Response(await _in_thread(request, decode), media_type="application/json")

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
        return json_response(card(await gateway.catalog.resolve(name, request.state.chosen_revision)))

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(described))

    return routes


def _chosen_workers(gateway: Gateway, request: Request) -> tuple[frozenset[str], str]:
    """Return the worker ids that an admin's request asks to run on, and those workers' model revision.

    The ids come from an internal header, with which `daybreak verify` targets the workers that it tests.
    Without the header, the set and the revision are both empty. The revision is taken from any one of the
    workers, with no check that they agree. Raises HTTP 403 if the caller is no admin, and NotFoundError for
    an unknown id.
    """
    revision = ""
    workers = frozenset(request.headers.get(WORKERS_HEADER, "").split())
    if workers and not request.state.caller.is_admin:
        raise HTTPException(403, "Choosing workers needs an admin key. Make one with `daybreak key --admin`.")
    for name in workers:
        if (worker := gateway.node.members.find(name)) is None:
            raise NotFoundError(f"There is no service {quoted(name)}. `daybreak status` lists their ids.")
        revision = revision or worker.revision
    return workers, revision


async def _parse(request: Request, data: bytes, kind: type[B], convert: Callable[[B], T]) -> tuple[B, T]:
    """Parse the JSON in `data` as the class `kind`, and return the body and `convert(body)`.

    A large request is parsed in a thread, so that it does not block the event loop.
    """

    def work() -> tuple[B, T]:
        body = kind.parse(data)
        return body, convert(body)

    return await _in_thread(request, work) if request.state.permit.is_large else work()


async def _in_thread(request: Request, work: Callable[[], T]) -> T:
    """Run `work` in a thread, within the tenant's limit on threads, and return its result.

    If the client disconnects, raises ClientLeft, and the work stops at its next `raise_if_cancelled`.
    """
    permit: TenantPermit = request.state.permit
    async with while_connected(request.receive):
        return await permit.run(work)


def _error_response(request: Request, error: Exception) -> Response:
    """Convert an exception to an HTTP error response in the format of the API that the client called."""
    failure = Failure.of(error).renamed(getattr(request.state, "field_names", {}))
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
