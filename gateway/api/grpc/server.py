"""Implements the public gRPC API: the `daybreak.v1.Inference` service, with health checks and reflection."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from daybreak.errors import ERROR_CODE_KEY, RETRY_KEY
from daybreak.v1 import inference_pb2 as pb
from daybreak_core.mesh.rpc import abort
from gateway.admission.tenant_limiter import TenantPermit
from gateway.admission.tenants import BAD_KEY_MESSAGE, Caller
from gateway.api.grpc.limits import parse_message
from gateway.api.grpc.messages import merge_unsent, read_request, write_delta
from gateway.context import REVISION_HEADER, SESSION_HEADER, RequestContext
from gateway.core import Gateway
from gateway.errors import EXPECTED_ERRORS, NotFoundError, OverloadedError, status_of
from gateway.observability.spans import RequestTrace
from gateway.requests.limits import MAX_REQUEST_BYTES
from gateway.requests.request import GenerationRequest, check_token_ids
from gateway.streaming.journal import Journal
from gateway.streaming.positions import StreamPosition

SERVICE_NAME = "daybreak.v1.Inference"
SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Find clients that vanished, and let the others ping through a long silent prefill.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
# A journal's `form` for a stream that began over gRPC, whose body is a serialized GenerateRequest.
FORM = "grpc"

Context = grpc.aio.ServicerContext[Any, Any]


class GrpcServer(grpc.aio.ServerInterceptor):
    """Owns the public gRPC server, and checks the API key of every call except health checks.

    The server can be bound before the model is loaded, so that start-up fails early if the port is in use.
    """

    _gateway: Gateway

    def __init__(self, *, shares_port: bool) -> None:
        """Create the server. With `shares_port`, the gateway's other API servers may listen on its port."""
        options = (*SERVER_OPTIONS, ("grpc.so_reuseport", int(shares_port)))
        self.server = grpc.aio.server(interceptors=[self], options=options)
        self._health = health.aio.HealthServicer()

    async def start(self, gateway: Gateway) -> None:
        """Register the services, and start answering calls with `gateway`."""
        self._gateway = gateway
        self.server.add_generic_rpc_handlers((_Inference(gateway).handler(),))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)
        await self.server.start()

    async def report_health(self) -> NoReturn:
        """Keep the gRPC health check up to date as the gateway's readiness changes. Runs until cancelled.

        The Inference service is SERVING exactly when REST's /ready would succeed: the needed workers are
        ready and the gateway is not draining. The server-wide status (the empty service name) is always
        SERVING, like /health.
        """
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
            await abort(context, grpc.StatusCode.UNAUTHENTICATED, BAD_KEY_MESSAGE)

        return grpc.stream_stream_rpc_method_handler(refuse)


class _Inference:
    """Implements the RPC methods of the `daybreak.v1.Inference` service.

    Each method receives its request as raw bytes, so that size limits can be checked before parsing.
    """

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
        async with self._serving(context, data) as permit:
            request = await permit.run_if_large(partial(_generate_request, data))
            journals = self._gateway.journals
            journal = journals.begin(permit.tenant.name, FORM, data) if request.resumable else None
            await self._answer(request, permit, context, journal)

    async def Resume(self, data: bytes, context: Context) -> None:
        async with self._serving(context, data) as permit:
            resumed = await permit.run_if_large(partial(parse_message, pb.ResumeRequest, data))
            journal = await self._gateway.journals.find(permit.tenant.name, resumed.request_id)
            permit.grow(journal.size)
            if journal.head.form != FORM:
                raise NotFoundError("That stream began over REST. Resume it there.", code="stream_not_found")
            position = StreamPosition(list(resumed.offsets), set(resumed.finished))
            request = await permit.run_if_large(partial(_generate_request, journal.head.body))
            await self._answer(request, permit, context, journal, position)

    async def ListModels(self, data: bytes, context: Context) -> pb.ListModelsResponse:
        revisions = self._gateway.catalog.models()
        return pb.ListModelsResponse(
            models=[pb.Model(name=each.model.name, max_model_len=each.max_model_len) for each in revisions]
        )

    async def Tokenize(self, data: bytes, context: Context) -> pb.TokenizeResponse:
        def read() -> GenerationRequest:
            request = parse_message(pb.TokenizeRequest, data)
            adds = request.add_generation_prompt or not request.HasField("add_generation_prompt")
            return read_request(request.request, add_generation_prompt=adds)

        async with self._serving(context, data) as permit:
            request = await permit.run_if_large(read)
            _, prompt = await self._gateway.tokenize(
                RequestContext(request, permit, chosen_revision=_chosen_revision(context))
            )
            return pb.TokenizeResponse(token_ids=prompt.message.token_ids)

    async def Detokenize(self, data: bytes, context: Context) -> pb.DetokenizeResponse:
        def decode() -> str:
            token_ids = list(request.token_ids)
            check_token_ids("token_ids", token_ids, revision.model.architecture.vocab_size)
            return revision.tokenizer.decode(token_ids)

        async with self._serving(context, data) as permit:
            request = await permit.run_if_large(partial(parse_message, pb.DetokenizeRequest, data))
            revision = await self._gateway.catalog.resolve(request.model, _chosen_revision(context))
            return pb.DetokenizeResponse(text=await permit.run(decode))

    @contextlib.asynccontextmanager
    async def _serving(self, context: Context, data: bytes) -> AsyncIterator[TenantPermit]:
        """Wrap one RPC: authenticate it, apply tenant limits, and map errors to gRPC statuses.

        The call and the bytes of its serialized request, `data`, count against the tenant's limits until the
        block exits. Yields the `TenantPermit`, through which the call uses the tenant's threads. A call that
        fails with one of `EXPECTED_ERRORS` gets an error code in its trailing metadata, so that a client can
        tell a server error from a broken connection.
        """
        caller = _identify(self._gateway, context.invocation_metadata())
        if caller is None:
            await abort(context, grpc.StatusCode.UNAUTHENTICATED, BAD_KEY_MESSAGE)
        with contextlib.ExitStack() as stack:  # The request stays open until its status is sent.
            try:
                permit = stack.enter_context(self._gateway.admission.open_request(caller.tenant))
                permit.grow(len(data))
                caller.check_may_choose_revision(_chosen_revision(context))
                yield permit
            except EXPECTED_ERRORS as error:
                self._gateway.record_error(error)
                status = status_of(error).grpc
                trailers = [(ERROR_CODE_KEY, error.code or status.name.lower())]
                if isinstance(error, OverloadedError):
                    trailers.append((RETRY_KEY, str(math.ceil(error.retry_after * 1000))))
                names_code = error.code and status == grpc.StatusCode.INVALID_ARGUMENT
                await abort(
                    context, status, f"{error} ({error.code})" if names_code else str(error), tuple(trailers)
                )

    async def _answer(
        self,
        request: GenerationRequest,
        permit: TenantPermit,
        context: Context,
        journal: Journal | None,
        position: StreamPosition | None = None,
    ) -> None:
        """Run a generation request, and stream its output to the gRPC client.

        `journal` is the saved record of a resumable stream, or None. When a stream is resumed, `position`
        says how much output the client already has. Responses are sent with `context.write` and not yielded,
        because a cancelled generator would free its request only when garbage-collected.
        """
        metadata = dict(iter(context.invocation_metadata() or ()))
        with RequestContext(
            request,
            permit,
            timeout=context.time_remaining(),
            session=str(metadata.get(SESSION_HEADER, "")),
            chosen_revision=_chosen_revision(context),
            journal=journal,
            position=position or StreamPosition([], set()),
            trace=RequestTrace(metadata, is_streamed=True),
        ) as request_context:
            generation = await self._gateway.generate(request_context)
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
                if not journal:  # A resumed stream repeats the deltas of the original.
                    deltas = merge_unsent(deltas)
                for delta in deltas:
                    generation.check_not_stalled()
                    usage = generation.usage() if is_last_batch and delta is deltas[-1] else None
                    await context.write(write_delta(delta, generation, usage))


def _generate_request(data: bytes) -> GenerationRequest:
    return read_request(parse_message(pb.GenerateRequest, data))


def _chosen_revision(context: Context) -> str:
    return _header(context.invocation_metadata(), REVISION_HEADER)


def _identify(gateway: Gateway, metadata: Any) -> Caller | None:
    return gateway.keyring.identify(_header(metadata, "authorization").encode(errors="replace"))


def _header(metadata: Any, name: str) -> str:
    return str(dict(iter(metadata or ())).get(name, ""))
