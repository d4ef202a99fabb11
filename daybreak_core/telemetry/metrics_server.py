"""`--metrics-port`: plain HTTP with no authentication, for Prometheus and for probes.

It has threads of its own, so it answers from the start, while weights are downloaded and loaded.
"""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, TypeVar

from prometheus_client import Metric

from daybreak_core.mesh.addresses import check_port, is_loopback, join_address, split_address
from daybreak_core.mesh.allowed_hosts import HOST_REFUSAL, AllowedHosts
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import CONTENT_TYPE, exposition

logger = logging.getLogger(__name__)

# For a client's request, and for the event loop's answer.
TIMEOUT_SECONDS = 10.0
MAX_CONNECTIONS = 128

T = TypeVar("T")


class MetricsPort(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, settings: Settings) -> None:
        assert settings.metrics_port is not None
        host = split_address(settings.listen, "--listen")[0] if settings.role else settings.host
        port = check_port(host, settings.metrics_port, "--metrics-port")
        self.address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        # Of a host that only holds ranks, and so has no member to ask.
        self.holds_ranks = False
        self._nodes: list[Node] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._hosts = AllowedHosts(settings)
        # The open connections, oldest first, each with whether its request has arrived.
        self._connections: dict[socket.socket, bool] = {}
        self._connections_lock = threading.Lock()
        threading.Thread(target=self._accept, name="metrics", daemon=True).start()
        if not is_loopback(host):
            logger.info("Anyone who can reach %s may read the metrics.", join_address(host, port))

    def watch(self, nodes: list[Node]) -> None:
        """Call it on the event loop. The list may grow."""
        self._nodes, self._loop = nodes, asyncio.get_running_loop()

    def answer(self, path: str, host: str | None) -> tuple[HTTPStatus, bytes]:
        try:
            if path == "/metrics":
                if not self._hosts.admits(host):
                    return HTTPStatus.FORBIDDEN, f"{HOST_REFUSAL}\n".encode()
                return HTTPStatus.OK, exposition(self._ask(self._series) or ())
            if path == "/health":
                self._ask(self._accepts_traffic)
                return HTTPStatus.OK, b"alive\n"
            if path == "/ready":
                if self.holds_ranks or self._ask(self._accepts_traffic):
                    return HTTPStatus.OK, b"ready\n"
                return HTTPStatus.SERVICE_UNAVAILABLE, b"starting or draining\n"
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"the service is stuck\n"
        return HTTPStatus.NOT_FOUND, b"The routes are /metrics, /health and /ready.\n"

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Admit every connection. At the limit, close the oldest idle one, so that probes always get in."""
        with self._connections_lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                oldest = min(self._connections, key=self._connections.__getitem__)
                del self._connections[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)  # Its thread wakes and ends.
            self._connections[request] = False
        return True

    def note_request(self, connection: socket.socket) -> None:
        """Mark a connection as no longer idle."""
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

    def _accept(self) -> None:
        """`serve_forever` would wake twice a second."""
        while True:
            self.handle_request()

    def _ask(self, question: Callable[[], Coroutine[None, None, T]]) -> T | None:
        """None until the service has joined the mesh."""
        if not (self._nodes and self._loop):
            return None
        return asyncio.run_coroutine_threadsafe(question(), self._loop).result(TIMEOUT_SECONDS)

    async def _accepts_traffic(self) -> bool:
        return all(node.accepts_traffic() for node in self._nodes)

    async def _series(self) -> list[Metric]:
        return [family for node in self._nodes for family in await node.series()]


class _Handler(BaseHTTPRequestHandler):
    server: MetricsPort
    timeout = TIMEOUT_SECONDS
    server_version, sys_version = "daybreak", ""

    def do_GET(self) -> None:
        self.server.note_request(self.connection)
        status, body = self.server.answer(self.path.partition("?")[0], self.headers["host"])
        self.send_response(status)
        self.send_header("content-type", CONTENT_TYPE)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would fill the log."""
