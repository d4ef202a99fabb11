"""The public gRPC front: `daybreak.v1.Inference`, with health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from daybreak.v1.inference_pb2 import ChatMessage, ContentPart, GenerateRequest, GenerateResponse
from daybreak.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server
from families.chat import Chat, ImagePart, Message
from gateway.core import KEY_REFUSAL, Gateway
from gateway.errors import UnavailableError, UnknownModelError, WorkerError
from gateway.request import MAX_REQUEST_BYTES, PromptSource, Request, Text, TokenIds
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
            await self._health.set(
                SERVICE_NAME, statuses.NOT_SERVING if router.missing_roles() else statuses.SERVING
            )
            await changed.wait()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        authorization = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        is_health = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health or self._gateway.admits(str(authorization).encode(errors="replace")):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_REFUSAL)

        return grpc.stream_stream_rpc_method_handler(refuse)


class _Inference(InferenceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        """Writes instead of yielding: a cancelled generator would free its request only when collected."""
        try:
            is_long = len(request.messages) + len(request.prompt_token_ids) > INLINE_ITEMS
            converted = await asyncio.to_thread(_to_request, request) if is_long else _to_request(request)
            async with self._gateway.generate(converted) as generation:
                async for deltas in generation:
                    if not deltas and converted.report_progress:
                        progress = generation.progress()
                        await context.write(
                            GenerateResponse(
                                request_id=generation.id, seed=generation.seed, progress=progress
                            )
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
        except UnknownModelError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except RequestError as error:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"{error} ({error.code})" if error.code else str(error)
            )
        except UnavailableError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except WorkerError as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))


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
