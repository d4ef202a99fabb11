"""The public gRPC front: `daybreak.v1.Inference`, with health and reflection."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from daybreak.errors import ERROR_CODE_KEY, RETRY_KEY
from daybreak.v1.inference_pb2 import (
    ChatMessage,
    ContentPart,
    GenerateRequest,
    GenerateResponse,
    ResumeRequest,
)
from daybreak.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server
from families.chat import Chat, ImagePart, Message
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, NotFoundError, OverloadedError, status_of
from gateway.generation import ROUTE_HEADER, SESSION_HEADER, Order
from gateway.lobby import Visit
from gateway.positions import Position
from gateway.request import MAX_REQUEST_BYTES, PromptSource, Request, Text, TokenIds
from gateway.tenants import KEY_REFUSAL, Caller
from mesh.errors import RequestError

SERVICE_NAME = "daybreak.v1.Inference"
SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),
    # Find clients that vanished, and let the others ping through a long silent prefill.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
# Beyond this many messages or tokens, a request is converted off the event loop.
INLINE_ITEMS = 1024
# In a journal, the body is a GenerateRequest.
FORM = "grpc"

Context = grpc.aio.ServicerContext[Any, Any]


class GrpcFront(grpc.aio.ServerInterceptor):
    """Made before the model is read, so that its port can be bound first."""

    _gateway: Gateway

    def __init__(self) -> None:
        self.server = grpc.aio.server(interceptors=[self], options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()

    async def start(self, gateway: Gateway) -> None:
        self._gateway = gateway
        add_InferenceServicer_to_server(_Inference(gateway), self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)
        await self.server.start()

    async def report_health(self) -> NoReturn:
        """The server as a whole (the empty name) is like /health, and the service like /ready."""
        router, statuses = self._gateway.router, health_pb2.HealthCheckResponse
        while True:
            changed = router.changed
            is_ready = not router.missing_roles() and not self._gateway.node.draining
            await self._health.set(SERVICE_NAME, statuses.SERVING if is_ready else statuses.NOT_SERVING)
            await changed.wait()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        is_health = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health or _identify(self._gateway, handler_call_details.invocation_metadata):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_REFUSAL)

        return grpc.stream_stream_rpc_method_handler(refuse)


class _Inference(InferenceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._serving(context) as visit:
            visit.grow(request.ByteSize())
            journal = None
            if request.resumable:
                journal = self._gateway.journals.begin(visit.tenant.name, FORM, request.SerializeToString())
            await self._answer(request, Order(visit, context.time_remaining(), journal), context)

    async def Resume(self, request: ResumeRequest, context: Context) -> None:  # type: ignore[override]
        async with self._serving(context) as visit:
            journal = await self._gateway.journals.find(visit.tenant.name, request.request_id)
            visit.grow(journal.size)
            if journal.head.form != FORM:
                raise NotFoundError("That stream began over REST. Resume it there.", code="stream_not_found")
            position = Position(list(request.offsets), set(request.finished))
            order = Order(visit, context.time_remaining(), journal, position)
            await self._answer(GenerateRequest.FromString(journal.head.body), order, context)

    @contextlib.asynccontextmanager
    async def _serving(self, context: Context) -> AsyncIterator[Visit]:
        """Gives a failure its status, and a code, by which a client tells it from a broken connection."""
        caller = _identify(self._gateway, context.invocation_metadata())
        if caller is None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_REFUSAL)
        with contextlib.ExitStack() as stack:  # The visit lasts until the status too has been taken.
            try:
                yield stack.enter_context(self._gateway.lobby.visit(caller.tenant))
            except EXPECTED_ERRORS as error:
                self._gateway.note_failure(error)
                status = status_of(error).grpc
                trailers = [(ERROR_CODE_KEY, error.code or status.name.lower())]
                if isinstance(error, OverloadedError):
                    trailers.append((RETRY_KEY, str(math.ceil(error.retry_after * 1000))))
                names_code = error.code and status == grpc.StatusCode.INVALID_ARGUMENT
                await context.abort(
                    status, f"{error} ({error.code})" if names_code else str(error), tuple(trailers)
                )

    async def _answer(self, request: GenerateRequest, order: Order, context: Context) -> None:
        """Writes instead of yielding: a cancelled generator would free its request only when collected."""
        is_long = len(request.messages) + len(request.prompt_token_ids) > INLINE_ITEMS
        async with order.visit.turn():
            converted = await asyncio.to_thread(_to_request, request) if is_long else _to_request(request)
        session = dict(iter(context.invocation_metadata() or ())).get(SESSION_HEADER, "")
        async with self._gateway.generate(converted, replace(order, session=str(session))) as generation:
            is_first = True
            async for deltas in generation:
                if is_first:
                    await context.send_initial_metadata([(ROUTE_HEADER, generation.route)])
                    is_first = False
                if not deltas and converted.report_progress:
                    progress = generation.progress()
                    await context.write(
                        GenerateResponse(request_id=generation.id, seed=generation.seed, progress=progress)
                    )
                is_last_batch = generation.finished
                for delta in deltas:
                    response = GenerateResponse(
                        request_id=generation.id,
                        index=delta.index,
                        offset=delta.offset,
                        text=delta.text,
                        token_ids=delta.token_ids,
                        logprobs=delta.logprobs,
                        prompt_logprobs=delta.prompt_logprobs,
                        finish_reason=delta.finish_reason or "",
                        usage=generation.usage() if is_last_batch and delta is deltas[-1] else None,
                        seed=generation.seed,
                    )
                    await context.write(response)


def _identify(gateway: Gateway, metadata: Any) -> Caller | None:
    authorization = dict(iter(metadata or ())).get("authorization", "")
    return gateway.keyring.identify(str(authorization).encode(errors="replace"))


def _to_request(request: GenerateRequest) -> Request:
    given: dict[str, Any] = {field.name: value for field, value in request.ListFields()}
    prompts: list[PromptSource] = []
    if "prompt" in given:
        prompts.append(Text(given.pop("prompt")))
    if "prompt_token_ids" in given:
        prompts.append(TokenIds(list(given.pop("prompt_token_ids")), "prompt_token_ids"))
    if "messages" in given:
        prompts.append(Chat([_to_message(message) for message in given.pop("messages")]))
    if len(prompts) != 1:
        raise RequestError("Give exactly one of `prompt`, `prompt_token_ids` and `messages`.")
    return Request(prompts=prompts, **given)  # The other fields have the same names.


def _to_message(message: ChatMessage) -> Message:
    if message.content and message.parts:
        raise RequestError("One of `messages` has both `content` and `parts`. Give one or the other.")
    return Message(message.role, (message.content, *map(_to_part, message.parts)))


def _to_part(part: ContentPart) -> str | ImagePart:
    return ImagePart(part.image.data, part.image.detail or "auto") if part.HasField("image") else part.text
