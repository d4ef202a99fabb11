"""Creates the gRPC servers and channels between services. A shared secret authenticates each call."""

import hashlib
import hmac
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, NoReturn, cast

import grpc
from opentelemetry.context import attach

from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import check_port, join_address
from daybreak_core.mesh.tls import MESH_NAME, mesh_credentials
from daybreak_core.settings import Settings
from daybreak_core.telemetry.tracing import extract_trace_context, trace_headers

# Services of different versions refuse each other. Raise this for any incompatible change to internal protos.
PROTOCOL_VERSION = 7
MAX_MESSAGE_BYTES = 1 << 30
UNUSED_CHANNEL_SECONDS = 30

_BOTH_ENDS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_pings_without_data", 0),  # Pings must continue through a long silent prefill.
)
SERVER_OPTIONS = (
    *_BOTH_ENDS,
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_ping_strikes", 0),
    # Otherwise two servers share a port, and each gets some of the calls.
    ("grpc.so_reuseport", 0),
)
CHANNEL_OPTIONS = (
    *_BOTH_ENDS,
    # While a call is open, pings find a peer that is frozen or cut off. gRPC's own threads answer
    # them, so a peer that is only busy is not mistaken for a dead one.
    ("grpc.keepalive_time_ms", 1_000),
    ("grpc.keepalive_timeout_ms", 2_500),
    ("grpc.http2.ping_timeout_ms", 2_500),
    ("grpc.ssl_target_name_override", MESH_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 3_000),
)

Metadata = tuple[tuple[str, str | bytes], ...]


def credentials(settings: Settings) -> Metadata:
    """Return the gRPC metadata that authenticates this service's calls to other services.

    It holds the shared secret (--mesh-token), the protocol version and the deployment's name. The secret is
    sent as its SHA-256, which has a fixed length and is legal metadata whatever the secret is.
    """
    return (
        ("daybreak-token-bin", hashlib.sha256((settings.mesh_token or "").encode()).digest()),
        ("daybreak-protocol", str(PROTOCOL_VERSION)),
        ("daybreak-deployment", settings.deployment),
    )


def bind(server: grpc.aio.Server, host: str, port: int, flag: str, tls: grpc.ServerCredentials | None) -> int:
    """Make `server` listen on an address, and return the bound port. Raises a SetupError naming `flag`.

    Port 0 picks a free port. With `tls` None, the port is plaintext. gRPC does not say why a port cannot be
    bound, so call `check_port` first.
    """
    address = join_address(host, port)
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"Cannot listen on {address}. Choose another {flag}.") from error


def internal_server(settings: Settings, host: str, port: int) -> tuple[grpc.aio.Server, int]:
    """Create the gRPC server for calls from other services, and return it with its bound port.

    The server is not started. It rejects callers whose --mesh-token, protocol version or deployment differs,
    except in health checks.
    """
    server = grpc.aio.server(interceptors=[_AuthInterceptor(credentials(settings))], options=SERVER_OPTIONS)
    tls = mesh_credentials(settings)
    check_port(host, port, "--listen")
    return server, bind(server, host, port, "--listen", tls[0] if tls else None)


async def abort(
    context: grpc.aio.ServicerContext[Any, Any], code: grpc.StatusCode, details: str, trailers: Metadata = ()
) -> NoReturn:
    """End a gRPC call with an error, as `context.abort` does, but without leaving a reference cycle.

    The context keeps the exception that `context.abort` raises, and that exception's traceback keeps the
    context and the request. The cycle would hold megabytes until the next garbage collection.
    """
    try:
        await context.abort(code, details, trailers)
    except grpc.aio.AbortError as error:
        context.add_done_callback(cast(Any, partial(_drop_frames, error)))
        raise


def _drop_frames(error: BaseException, _: object) -> None:
    error.__traceback__ = error.__context__ = None


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Rejects gRPC calls whose shared secret, protocol version or deployment differs from this service's.

    It covers every method except the health check, so a new method is protected by default.
    """

    def __init__(self, expected: Metadata) -> None:
        self._expected = dict(expected)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        is_health = handler_call_details.method.startswith("/grpc.health.v1.Health/")
        given = dict(handler_call_details.invocation_metadata or ())
        rejection = None if is_health else self._rejection(given)
        if rejection is None:
            if "traceparent" in given:  # The handler inherits this trace context, which ends with its task.
                attach(extract_trace_context(given))
            return await continuation(handler_call_details)

        async def reject(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(*rejection)

        return grpc.stream_stream_rpc_method_handler(reject)

    def _rejection(self, given: dict[str, Any]) -> tuple[grpc.StatusCode, str] | None:
        """Return the status and message with which to reject a call's metadata, or None if it is valid."""
        token = cast(bytes, self._expected["daybreak-token-bin"])
        if not hmac.compare_digest(given.get("daybreak-token-bin", b""), token):
            return grpc.StatusCode.UNAUTHENTICATED, "Wrong mesh token. Give every service one --mesh-token."
        for name in ("protocol", "deployment"):
            ours, theirs = self._expected[f"daybreak-{name}"], given.get(f"daybreak-{name}")
            if ours != theirs:
                message = (
                    f"This service's {name} is {ours!r}, but the caller's is {theirs!r}. They must agree."
                )
                return grpc.StatusCode.FAILED_PRECONDITION, message
        return None


class _SignedChannel:
    """Wraps a gRPC channel, and adds this service's credentials and the trace context to each call.

    A client interceptor would do the same, but costs time for each message. A call that passes its own
    `metadata` gets neither.
    """

    def __init__(self, address: str, metadata: Metadata, tls: grpc.ChannelCredentials | None) -> None:
        target = f"dns:///{address}"  # With a scheme, a host that is named `unix` is still a host.
        if tls:
            self.channel = grpc.aio.secure_channel(target, tls, CHANNEL_OPTIONS)
        else:
            self.channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        self.last_used = time.monotonic()
        self._metadata = metadata

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.channel, name)
        if name not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return attribute
        return lambda *args, **kwargs: self._signed(attribute(*args, **kwargs))

    def _signed(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return start(*args, **{"metadata": (*self._metadata, *trace_headers().items()), **kwargs})

        return call


class Channels:
    """Caches one authenticated gRPC channel for each peer address.

    Call `get` for each request and do not keep the result, since channels to departed peers are closed.
    """

    def __init__(self, settings: Settings) -> None:
        self._metadata = credentials(settings)
        self._tls = tls[1] if (tls := mesh_credentials(settings)) else None
        self._open: dict[str, _SignedChannel] = {}

    def get(self, address: str) -> grpc.aio.Channel:
        """Return the channel to `address`, as in `DecodeStub(channels.get(address))`. It adds credentials."""
        if address not in self._open:
            self._open[address] = _SignedChannel(address, self._metadata, self._tls)
        self._open[address].last_used = time.monotonic()
        return cast(grpc.aio.Channel, self._open[address])

    async def prune(self, keep: Collection[str]) -> None:
        """Close the channels whose addresses are not in `keep`, unless a call may still be using them.

        A channel is closed only if it is idle or failing, and `get` has not returned it for
        `UNUSED_CHANNEL_SECONDS`.
        """
        dead = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.TRANSIENT_FAILURE)
        for address, signed in list(self._open.items()):
            unused = time.monotonic() - signed.last_used > UNUSED_CHANNEL_SECONDS
            if address not in keep and unused and signed.channel.get_state() in dead:
                await self._open.pop(address).channel.close()

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].channel.close()
