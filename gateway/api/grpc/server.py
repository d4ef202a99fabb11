"""The public gRPC front: `daybreak.v1.Inference`, with health and reflection."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from daybreak.errors import ERROR_CODE_KEY, RETRY_KEY
from daybreak.v1 import inference_pb2 as pb
from daybreak_core.mesh.rpc import abort
from gateway.admission.tenant_limiter import Visit
from gateway.admission.tenants import KEY_REFUSAL, Caller
from gateway.api.grpc.limits import parse_message
from gateway.api.grpc.messages import read_request, write_delta
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, NotFoundError, OverloadedError, status_of
from gateway.observability.spans import RequestTrace
from gateway.requests.limits import MAX_REQUEST_BYTES
from gateway.requests.request import Request, check_token_ids
from gateway.revisions.traffic import asked_revision
from gateway.streaming.generation import REVISION_HEADER, SESSION_HEADER, Order
from gateway.streaming.positions import Position

SERVICE_NAME = "daybreak.v1.Inference"
SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),
    # Find clients that vanished, and let the others ping through a long silent prefill.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
# In a journal, the body is a GenerateRequest.
FORM = "grpc"

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]


class GrpcFront(grpc.aio.ServerInterceptor):
    """Made before the model is read, so that its port can be bound first."""

    _gateway: Gateway

    def __init__(self) -> None:
        self.server = grpc.aio.server(interceptors=[self], options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()

    async def start(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.server.add_generic_rpc_handlers((_Inference(gateway).handler(),))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)
        await self.server.start()

    async def report_health(self) -> NoReturn:
        """The server as a whole (the empty name) is like /health, and the service like /ready."""
        catalog, statuses = self._gateway.catalog, health_pb2.HealthCheckResponse
        while True:
            changed = catalog.changed
            is_ready = not catalog.missing_roles() and not self._gateway.node.draining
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
            await abort(context, grpc.StatusCode.UNAUTHENTICATED, KEY_REFUSAL)

        return grpc.stream_stream_rpc_method_handler(refuse)


class _Inference:
    """The methods of the service. Each takes its request as bytes, to check its size before parsing it."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def handler(self) -> grpc.GenericRpcHandler:
        """Return the handler for every method that inference.proto declares."""
        handlers: dict[str, Any] = {}
        for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
            streams = method.server_streaming
            make = grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
            serialize = getattr(pb, method.output_type.name).SerializeToString
            handlers[method.name] = make(getattr(self, method.name), response_serializer=serialize)
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    async def Generate(self, data: bytes, context: Context) -> None:
        async with self._serving(context, data) as visit:
            request = await _read(visit, partial(_generate_request, data))
            journals = self._gateway.journals
            journal = journals.begin(visit.tenant.name, FORM, data) if request.resumable else None
            await self._answer(request, Order(visit, context.time_remaining(), journal), context)

    async def Resume(self, data: bytes, context: Context) -> None:
        async with self._serving(context, data) as visit:
            resumed = await _read(visit, partial(parse_message, pb.ResumeRequest, data))
            journal = await self._gateway.journals.find(visit.tenant.name, resumed.request_id)
            visit.grow(journal.size)
            if journal.head.form != FORM:
                raise NotFoundError("That stream began over REST. Resume it there.", code="stream_not_found")
            position = Position(list(resumed.offsets), set(resumed.finished))
            request = await _read(visit, partial(_generate_request, journal.head.body))
            await self._answer(request, Order(visit, context.time_remaining(), journal, position), context)

    async def ListModels(self, data: bytes, context: Context) -> pb.ListModelsResponse:
        revisions = self._gateway.catalog.models()
        return pb.ListModelsResponse(
            models=[pb.Model(name=each.model.name, max_model_len=each.max_model_len) for each in revisions]
        )

    async def Tokenize(self, data: bytes, context: Context) -> pb.TokenizeResponse:
        def read() -> Request:
            request = parse_message(pb.TokenizeRequest, data)
            adds = request.add_generation_prompt or not request.HasField("add_generation_prompt")
            return read_request(request.request, add_generation_prompt=adds)

        async with self._serving(context, data) as visit:
            _, prompt = await self._gateway.render(await _read(visit, read), visit)
            return pb.TokenizeResponse(token_ids=prompt.message.token_ids)

    async def Detokenize(self, data: bytes, context: Context) -> pb.DetokenizeResponse:
        def decode() -> str:
            token_ids = list(request.token_ids)
            check_token_ids("token_ids", token_ids, revision.model.architecture.vocab_size)
            return revision.tokenizer.decode(token_ids)

        async with self._serving(context, data) as visit:
            request = await _read(visit, partial(parse_message, pb.DetokenizeRequest, data))
            revision = await self._gateway.traffic.usual(request.model, visit)
            return pb.DetokenizeResponse(text=await visit.run(decode))

    @contextlib.asynccontextmanager
    async def _serving(self, context: Context, data: bytes) -> AsyncIterator[Visit]:
        """Authenticate the call, count its request `data` against the tenant, and report its failure.

        A failure has a code besides its status, by which a client tells it from a broken connection.
        """
        caller = _identify(self._gateway, context.invocation_metadata())
        if caller is None:
            await abort(context, grpc.StatusCode.UNAUTHENTICATED, KEY_REFUSAL)
        with contextlib.ExitStack() as stack:  # The visit lasts until the status too has been taken.
            try:
                visit = stack.enter_context(self._gateway.lobby.visit(caller.tenant))
                visit.grow(len(data))
                visit.revision = asked_revision(
                    caller, _header(context.invocation_metadata(), REVISION_HEADER)
                )
                yield visit
            except EXPECTED_ERRORS as error:
                self._gateway.note_failure(error)
                status = status_of(error).grpc
                trailers = [(ERROR_CODE_KEY, error.code or status.name.lower())]
                if isinstance(error, OverloadedError):
                    trailers.append((RETRY_KEY, str(math.ceil(error.retry_after * 1000))))
                names_code = error.code and status == grpc.StatusCode.INVALID_ARGUMENT
                await abort(
                    context, status, f"{error} ({error.code})" if names_code else str(error), tuple(trailers)
                )

    async def _answer(self, request: Request, order: Order, context: Context) -> None:
        """Writes instead of yielding: a cancelled generator would free its request only when collected."""
        headers = dict(iter(context.invocation_metadata() or ()))
        trace = RequestTrace(headers, is_streamed=True)
        order = replace(order, session=str(headers.get(SESSION_HEADER, "")), trace=trace)
        async with self._gateway.generate(request, order) as generation:
            is_first = True
            async for deltas in generation:
                if is_first:
                    await context.send_initial_metadata(tuple(generation.headers.items()))
                    is_first = False
                if not deltas and request.report_progress:
                    progress = generation.progress()
                    await context.write(
                        pb.GenerateResponse(request_id=generation.id, seed=generation.seed, progress=progress)
                    )
                is_last_batch = generation.finished
                for delta in deltas:
                    usage = generation.usage() if is_last_batch and delta is deltas[-1] else None
                    await context.write(write_delta(delta, generation, usage))


def _generate_request(data: bytes) -> Request:
    return read_request(parse_message(pb.GenerateRequest, data))


async def _read(visit: Visit, read: Callable[[], T]) -> T:
    """Parse a request, in one of its tenant's threads if it is large."""
    return await visit.run(read) if visit.is_large else read()


def _identify(gateway: Gateway, metadata: Any) -> Caller | None:
    return gateway.keyring.identify(_header(metadata, "authorization").encode(errors="replace"))


def _header(metadata: Any, name: str) -> str:
    return str(dict(iter(metadata or ())).get(name, ""))
