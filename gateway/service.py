"""Runs a process that serves one `Gateway` on a REST port and a gRPC port, alone or as an API server."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from typing import Self

import uvicorn
from prometheus_client import Metric

from daybreak.v1.revision_pb2_grpc import add_CanaryServicer_to_server
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import open_model
from daybreak_core.mesh.addresses import check_port
from daybreak_core.mesh.node import Node, join
from daybreak_core.mesh.rpc import bind
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.mesh.tls import public_credentials
from daybreak_core.settings import Settings
from gateway.api.grpc.server import GrpcServer
from gateway.api.http.app import create_app
from gateway.api.http.browser_guard import BrowserGuard
from gateway.api.http.protocol import HttpProtocol
from gateway.api_servers.client import CoordinatorClient
from gateway.api_servers.counts import CountTable
from gateway.api_servers.messages import Loaded
from gateway.core import Gateway
from gateway.ports import log_ports, protect_ports
from gateway.revisions.promotions import Promotions
from gateway.streaming.generation import STALL_SECONDS

GRACE_SECONDS = 1
ACCEPTS_PER_TURN = 16


async def serve(settings: Settings, drain_signal: DrainSignal | None = None) -> None:
    """Run a gateway's REST and gRPC servers until cancelled, or until a graceful shutdown has finished.

    `drain_signal` is what requests the graceful shutdown. Requests that are still running at the end fail
    with a "shutting down" error. If other hosts can reach the gateway and it has no API key, it uses a
    generated one, unless `--insecure` is given. Both ports are bound before the model is read.
    """
    async with contextlib.AsyncExitStack() as stack:
        check_port(settings.host, settings.port, "--port")
        check_port(settings.host, settings.grpc_port, "--grpc-port")
        listener, grpc_api = await stack.enter_async_context(_listen(settings, shares_ports=False))
        settings = stack.enter_context(protect_ports(settings))
        node = await stack.enter_async_context(join(settings, "gateway", drain_signal))
        service = await _Service.load(settings, node, None)
        await service.run(listener, grpc_api)


async def serve_api_server(
    settings: Settings, drain_signal: DrainSignal, link_fd: int, counts_fd: int
) -> None:
    """Run one of a gateway's several API servers, as `serve` runs a gateway that is one process.

    The file descriptors are the socket to the coordinator, and the memory file of the shared counts. The
    ports are bound last, because Linux gives this process its share of the connections from then on.
    """
    counts = CountTable(counts_fd, settings.api_server_count)
    async with (
        CoordinatorClient(socket.socket(fileno=link_fd), counts, drain_signal) as coordinator,
        join(settings, "gateway", drain_signal, coordinator.member) as node,
    ):
        service = await _Service.load(settings, node, coordinator)
        await coordinator.link.call(Loaded())
        async with _listen(settings, shares_ports=True) as (listener, grpc_api):
            await service.run(
                listener, grpc_api, coordinator.run(node, lambda: service.gateway.catalog.changed)
            )


class _Service:
    """Ties a `Gateway` to its `Node`, its two APIs and its background jobs."""

    def __init__(self, settings: Settings, model: Model, gateway: Gateway) -> None:
        self._settings, self._model, self.gateway = settings, model, gateway
        self._promotions = Promotions(settings, gateway.node, model.name, gateway.catalog.chart)
        self._http = _HttpServer(gateway, settings)
        node, catalog, metrics = gateway.node, gateway.catalog, gateway.metrics
        metrics.key_file_broken.set_function(gateway.keyring.is_file_broken)
        metrics.promotion_save_failing.set_function(self._promotions.is_save_failing)
        node.can_serve = lambda: not catalog.missing_roles()
        node.waits_for_workers = lambda: catalog.has_been_ready
        if coordinator := gateway.coordinator:
            coordinator.metrics, coordinator.canary_stats = metrics.collect, gateway.rollouts.own_stats
        else:
            node.metrics = self._collect_metrics
            add_CanaryServicer_to_server(gateway.rollouts, node.server)

    @classmethod
    async def load(cls, settings: Settings, node: Node, coordinator: CoordinatorClient | None) -> Self:
        """Read the model's files and the saved promotions, and return a service that is ready to `run`."""
        model = await asyncio.to_thread(open_model, settings)
        service = cls(settings, model, await asyncio.to_thread(Gateway, settings, model, node, coordinator))
        await service._promotions.restore()
        return service

    async def run(
        self, listener: socket.socket, grpc_api: GrpcServer, *jobs: Coroutine[None, None, None]
    ) -> None:
        """Serve both APIs until the gateway has drained, or any background job or one of `jobs` ends."""
        gateway, node = self.gateway, self.gateway.node
        await grpc_api.start(gateway)
        serving = asyncio.create_task(self._http.serve_on(listener))
        coroutines = (
            gateway.catalog.run(),
            gateway.rollouts.run(),
            self._promotions.run(),
            grpc_api.report_health(),
            node.run(gateway.drain),
            *jobs,
        )
        watchers = [asyncio.create_task(work) for work in coroutines]
        try:
            await node.start(model=self._model.name, max_model_len=self._model.max_model_len)
            if not gateway.coordinator:
                log_ports(self._settings)
            ended, _ = await asyncio.wait([serving, *watchers], return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            gateway.stop()
            self._http.should_exit = True
            for watcher in watchers:
                watcher.cancel()
            await asyncio.wait([serving, *watchers])

    async def _collect_metrics(self) -> Iterable[Metric]:
        return self.gateway.metrics.collect()


@contextlib.asynccontextmanager
async def _listen(
    settings: Settings, *, shares_ports: bool
) -> AsyncIterator[tuple[socket.socket, GrpcServer]]:
    """Listen on both ports, and yield the REST port's socket and the gRPC server, which is not started.

    With `shares_ports`, Linux spreads new connections over all the processes that listen in this way.
    """
    _allow_many_connections()
    grpc_api = GrpcServer(shares_port=shares_ports)
    bind(grpc_api.server, settings.host, settings.grpc_port, "--grpc-port", public_credentials(settings))
    try:
        with _rest_socket(settings.host, settings.port, reuse_port=shares_ports) as listener:
            yield listener, grpc_api
    finally:
        await grpc_api.server.stop(GRACE_SECONDS)


def _allow_many_connections() -> None:
    """Raise the process's soft limit on open files to 65,536, or as near as the hard limit allows.

    The usual 1,024 would run out long before the queue is full. A failure is ignored.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _rest_socket(host: str, port: int, *, reuse_port: bool) -> socket.socket:
    """Return the listening socket of the REST port."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, reuse_port=reuse_port)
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

    async def serve_on(self, listener: socket.socket) -> None:
        """Serve the connections of a listening socket until `should_exit` is set.

        uvloop accepts one connection for each listener and turn of the event loop. A busy gateway's turns are
        long, so new requests would wait in the kernel and reach the workers one by one. Each duplicate of the
        socket counts as a listener.
        """
        with contextlib.ExitStack() as stack:
            duplicates = [stack.enter_context(listener.dup()) for _ in range(ACCEPTS_PER_TURN - 1)]
            await self.serve([listener, *duplicates])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers. The `daybreak` command handles signals, and cancels `serve`."""
        yield
