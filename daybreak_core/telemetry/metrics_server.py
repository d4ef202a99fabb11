"""Serves `--metrics-port`: `/metrics`, `/health` and `/ready`, over plain HTTP with no authentication.

The server has its own threads, so it answers from the start, while the weights are downloaded and loaded.
"""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any, TypeVar

from prometheus_client import Metric, MetricsHandler

from daybreak_core.mesh.addresses import check_port, is_loopback, join_address, split_address
from daybreak_core.mesh.allowed_hosts import HOST_NOT_ALLOWED_MESSAGE, AllowedHosts
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import registry_of

logger = logging.getLogger(__name__)

# The longest wait for a client to send its request, and for the service's event loop to answer.
TIMEOUT_SECONDS = 10.0
MAX_CONNECTIONS = 128

T = TypeVar("T")


class MetricsPort(ThreadingTCPServer):
    """Serves `/metrics`, `/health` and `/ready` on --metrics-port, on threads that the constructor starts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, settings: Settings) -> None:
        assert settings.metrics_port is not None
        host = split_address(settings.listen, "--listen")[0] if settings.role else settings.host
        port = check_port(host, settings.metrics_port, "--metrics-port")
        self.address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        # Set on a host that only runs ranks of a remote worker. It has no member to ask, and counts as ready.
        self.holds_ranks = False
        self._nodes: list[Node] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self.allowed_hosts = AllowedHosts(settings)
        # The open connections, oldest first, each with whether its request has arrived.
        self._connections: dict[socket.socket, bool] = {}
        self._connections_lock = threading.Lock()
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()
        if not is_loopback(host):
            logger.info("Anyone who can reach %s may read the metrics.", join_address(host, port))

    def watch(self, nodes: list[Node]) -> None:
        """Set the services of this process whose metrics and readiness the port reports.

        Call this on the services' event loop. The caller may append to `nodes` later.
        """
        self._nodes, self._loop = nodes, asyncio.get_running_loop()

    def is_ready(self) -> bool:
        """Return whether every service in this process accepts traffic, which is the answer to `/ready`.

        Before any service has joined the mesh, the result is False. On a host that only runs ranks of a
        remote worker (`holds_ranks`), it is True. Raises TimeoutError if the event loop is stuck.
        """

        async def accepts_traffic() -> bool:
            return all(node.accepts_traffic() for node in self._nodes)

        return bool(self._run_on_loop(accepts_traffic)) or self.holds_ranks

    def collect(self) -> list[Metric]:
        """Return the Prometheus metrics of every service in this process.

        Raises TimeoutError if the event loop is stuck.
        """

        async def series() -> list[Metric]:
            return [family for node in self._nodes for family in await node.series()]

        return self._run_on_loop(series) or []

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Accept a new connection, and close the oldest idle one if `MAX_CONNECTIONS` are open.

        If none is idle, the oldest busy one is closed. No connection is refused, so idle clients cannot lock
        out health probes.
        """
        with self._connections_lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                oldest = min(self._connections, key=self._connections.__getitem__)
                del self._connections[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)  # This wakes the connection's thread, which ends.
            self._connections[request] = False
        return True

    def on_request(self, connection: socket.socket) -> None:
        """Mark a connection as busy with a request, so that the connection limit closes idle ones first."""
        with self._connections_lock:
            if connection in self._connections:
                self._connections[connection] = True

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):  # The client has gone.
                super().finish_request(request, client_address)
        finally:
            with self._connections_lock:
                self._connections.pop(request, None)

    def _run_on_loop(self, function: Callable[[], Coroutine[None, None, T]]) -> T | None:
        """Run `function` on the service's event loop and return its result.

        Return None if no service has been created yet.
        """
        if not (self._nodes and self._loop):
            return None
        return asyncio.run_coroutine_threadsafe(function(), self._loop).result(TIMEOUT_SECONDS)


class _Handler(MetricsHandler):
    """Extends prometheus_client's `/metrics` handler with `/health`, `/ready` and a Host header check."""

    server: MetricsPort
    timeout = TIMEOUT_SECONDS
    server_version, sys_version = "daybreak", ""

    def do_GET(self) -> None:
        self.server.on_request(self.connection)
        path = self.path.partition("?")[0]
        try:
            if path == "/metrics" and not self.server.allowed_hosts.admits(self.headers["host"]):
                self._reply(HTTPStatus.FORBIDDEN, HOST_NOT_ALLOWED_MESSAGE)
            elif path == "/metrics":
                self.registry = registry_of(self.server.collect())
                super().do_GET()
            elif path == "/health":
                self.server.is_ready()  # Any answer shows that the event loop is running.
                self._reply(HTTPStatus.OK, "alive")
            elif path == "/ready" and self.server.is_ready():
                self._reply(HTTPStatus.OK, "ready")
            elif path == "/ready":
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, "starting or draining")
            else:
                self._reply(HTTPStatus.NOT_FOUND, "The routes are /metrics, /health and /ready.")
        except TimeoutError:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, "the service is stuck")

    def _reply(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("content-type", "text/plain; charset=utf-8")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
