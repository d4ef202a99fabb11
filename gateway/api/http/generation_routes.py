"""Defines the REST routes that generate, and the shortcut by which their requests skip FastAPI's layers."""

from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Header, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.anthropic.bodies import MessageBody
from gateway.api.anthropic.replies import MessageReply
from gateway.api.http.errors import error_response
from gateway.api.http.open_request import OpenRequest
from gateway.api.http.options import GenerationBody
from gateway.api.http.reading import read_body
from gateway.api.http.reply import ReplyFormat
from gateway.api.http.responding import respond
from gateway.api.openai.completions.bodies import ChatBody, CompletionBody
from gateway.api.openai.completions.replies import ChatReply, CompletionReply
from gateway.api.openai.responses.bodies import ResponseBody
from gateway.api.openai.responses.replies import ResponseReply
from gateway.context import SESSION_HEADER, RequestContext
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, NotFoundError
from gateway.observability.spans import RequestTrace
from gateway.streaming.positions import StreamPosition


class Api(NamedTuple):
    """Describes one of the REST APIs that generate."""

    form: str  # What a resumable stream saves in its journal, to name the API.
    operation: str  # The route's name in the OpenAPI document.
    body_type: type[GenerationBody]
    reply_format: type[ReplyFormat[Any]]


APIS = {
    "/v1/chat/completions": Api("chat", "create_chat_completion", ChatBody, ChatReply),
    "/v1/completions": Api("completion", "create_completion", CompletionBody, CompletionReply),
    "/v1/responses": Api("response", "create_response", ResponseBody, ResponseReply),
    "/v1/messages": Api("message", "create_message", MessageBody, MessageReply),
}


class GenerationShortcut:
    """Answers each POST to a generation route itself, and passes on all else. This is ASGI middleware.

    FastAPI's middleware, routing and dependencies would cost a short request more than all its other work.
    These routes need none of that, since they parse their own bodies.
    """

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway = app, gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or (api := APIS.get(scope["path"])) is None:
            return await self._app(scope, receive, send)
        request, response = Request(scope, receive), None
        try:
            with OpenRequest(self._gateway, request) as opened:
                response = await _generate(opened, api)
                await response(scope, receive, send)
        except Exception as error:
            if response is None:
                self._gateway.record_error(error)
                await error_response(request, error)(scope, receive, send)
            if response is not None or not isinstance(error, (*EXPECTED_ERRORS, HTTPException)):
                raise  # uvicorn logs it, and closes the connection.


def generation_routes() -> APIRouter:
    """Return the routes that generate. The caller must put an `OpenRequest` in `request.state.opened`.

    `GenerationShortcut` answers the POSTs first. They are listed here for the OpenAPI document, and so that
    other methods get status 405.
    """
    routes = APIRouter()

    async def generate(request: Request) -> Response:
        return await _generate(request.state.opened, APIS[request.scope["path"]])

    for path, api in APIS.items():
        routes.add_api_route(path, generate, methods=["POST"], name=api.operation)

    @routes.get("/v1/streams/{name}")
    async def resume_stream(
        name: str, request: Request, last_event_id: Annotated[str, Header()] = ""
    ) -> Response:
        """Continue an interrupted stream after the event that the `Last-Event-ID` header names.

        `name` is the `id` of a chat completion or a completion that was requested with `resumable`. Without
        the header, the stream is sent from its start.
        """
        return await _resume(request.state.opened, name, StreamPosition.from_event_id(last_event_id))

    return routes


async def _generate(opened: OpenRequest, api: Api) -> Response:
    """Read, parse and run a generation request, and return its response or event stream."""
    permit, journals = opened.permit, opened.gateway.journals
    workers, revision = opened.chosen_workers()
    data = await read_body(opened.request, permit)
    body, parsed = await opened.parse(data, api.body_type, api.body_type.to_request)
    context = RequestContext(
        parsed,
        permit,
        timeout=body.timeout,
        session=opened.headers.get(SESSION_HEADER, body.session),
        clamp_max_tokens=body.clamp_max_tokens,
        chosen_revision=opened.chosen_revision or revision,
        chosen_workers=workers,
        journal=journals.begin(permit.tenant.name, api.form, data) if parsed.resumable else None,
        trace=RequestTrace(opened.headers, is_streamed=body.stream),
    )
    return await respond(opened, context, body, api.reply_format)


async def _resume(opened: OpenRequest, name: str, position: StreamPosition) -> Response:
    """Return the rest of the resumable stream whose `id` is `name`, from `position` on."""
    permit = opened.permit
    journal = await opened.gateway.journals.find(permit.tenant.name, name.rpartition("-")[2])
    permit.grow(journal.size)
    api = next((api for api in APIS.values() if api.form == journal.head.form), None)
    if api is None:
        raise NotFoundError("That stream began over gRPC. Resume it there.", code="stream_not_found")
    body, parsed = await opened.parse(journal.head.body, api.body_type, api.body_type.to_request)
    context = RequestContext(
        parsed,
        permit,
        timeout=body.timeout,
        session=opened.headers.get(SESSION_HEADER, body.session),
        chosen_revision=opened.chosen_revision,
        journal=journal,
        position=position,
        trace=RequestTrace(opened.headers, is_streamed=True),
    )
    return await respond(opened, context, body, api.reply_format)
