"""Runs the gateway process, which serves one `Gateway` on a REST port and a gRPC port."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace

import uvicorn
from prometheus_client import Metric

from daybreak.v1.revision_pb2_grpc import add_CanaryServicer_to_server
from daybreak_core.architectures.registry import open_model
from daybreak_core.host.generated_secrets import (
    api_key_path,
    generated_api_key,
    needs_generated_key,
    share_key_with_local_clients,
)
from daybreak_core.mesh.addresses import check_port, is_loopback, join_address
from daybreak_core.mesh.node import join
from daybreak_core.mesh.rpc import bind
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.mesh.tls import public_credentials
from daybreak_core.settings import Settings
from gateway.api.grpc.server import GrpcServer
from gateway.api.http.app import create_app
from gateway.api.http.browser_guard import BrowserGuard
from gateway.api.http.protocol import HttpProtocol
from gateway.core import Gateway
from gateway.revisions.promotions import Promotions
from gateway.streaming.generation import STALL_SECONDS

logger = logging.getLogger(__name__)

GRACE_SECONDS = 1


async def serve(settings: Settings, drain_signal: DrainSignal | None = None) -> None:
    """Run a gateway's REST and gRPC servers until cancelled, or until a graceful shutdown has finished.

    `drain_signal` is what requests the graceful shutdown. Requests that are still running at the end fail
    with a "shutting down" error. If other hosts can reach the gateway and it has no API key, it uses a
    generated one, unless `--insecure` is given. Both ports are bound before the model is read.
    """
    _allow_many_connections()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        grpc_api = GrpcServer()
        bind(grpc_api.server, settings.host, settings.grpc_port, "--grpc-port", public_credentials(settings))
        stack.push_async_callback(grpc_api.server.stop, GRACE_SECONDS)
        if needs_generated_key(settings):
            settings = replace(settings, api_key=generated_api_key())
            stack.enter_context(share_key_with_local_clients(settings.host, settings.port))
            logger.info(
                "Other hosts can reach this server, so clients need the API key in %s", api_key_path()
            )
        elif not (settings.api_key or settings.api_keys_file or is_loopback(settings.host)):
            logger.warning("With --insecure, anyone who can reach %s may use this server.", settings.host)

        node = await stack.enter_async_context(join(settings, "gateway", drain_signal))
        model = await asyncio.to_thread(open_model, settings)
        gateway = await asyncio.to_thread(Gateway, settings, model, node)
        add_CanaryServicer_to_server(gateway.rollouts, node.server)

        async def metrics() -> Iterable[Metric]:
            return gateway.metrics.collect()

        node.metrics, node.can_serve = metrics, lambda: not gateway.catalog.missing_roles()
        node.waits_for_workers = lambda: gateway.catalog.has_been_ready
        gateway.metrics.key_file_broken.set_function(gateway.keyring.is_file_broken)
        promotions = Promotions(settings, node, model.name, gateway.catalog.chart)
        gateway.metrics.promotion_save_failing.set_function(promotions.is_save_failing)
        await promotions.restore()
        await grpc_api.start(gateway)
        http = _HttpServer(gateway, settings)
        serving = asyncio.create_task(http.serve([listener]))
        coroutines = (
            gateway.catalog.run(),
            gateway.rollouts.run(),
            promotions.run(),
            grpc_api.report_health(),
            node.run(gateway.drain),
        )
        watchers = [asyncio.create_task(work) for work in coroutines]
        try:
            await node.start(model=model.name, max_model_len=model.max_model_len)
            rest, grpc = (join_address(settings.host, port) for port in (settings.port, settings.grpc_port))
            logger.info("Serving REST at %s and gRPC at %s.", rest, grpc)
            ended, _ = await asyncio.wait([serving, *watchers], return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            gateway.stop()
            http.should_exit = True
            for watcher in watchers:
                watcher.cancel()
            await asyncio.wait([serving, *watchers])


def _allow_many_connections() -> None:
    """Raise the process's soft limit on open files to 65,536, or as near as the hard limit allows.

    The usual 1,024 would run out long before the queue is full. A failure is ignored.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _listen(host: str, port: int) -> socket.socket:
    """Return the listening socket of the REST port."""
    check_port(host, port, "--port")
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    # Connections inherit this option. Without it, a token can wait 40 ms for the previous one's TCP ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then closes a connection whose reader has stalled.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * STALL_SECONDS))
    return listener


class _HttpServer(uvicorn.Server):
    """Runs the REST API with uvicorn, inside the gateway's own event loop."""

    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        config = uvicorn.Config(
            BrowserGuard(create_app(gateway, settings), settings, has_keys=not gateway.keyring.is_open),
            http=HttpProtocol,
            interface="asgi3",
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            date_header=False,
            # Longer than clients and load balancers keep an idle connection, so they close it first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers. The `daybreak` command handles signals, and cancels `serve`."""
        yield
