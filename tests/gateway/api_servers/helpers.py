"""Runs a real gateway of several API server processes in front of scripted workers."""

import contextlib
import http.client
import json

import psutil

from testkit.mesh.processes import Server, alive, eventually
from tests.gateway.scripted import ScriptedMesh

FLAGS = (
    "redis", "deployment", "port", "grpc_port", "served_model_name", "api_server_count",
    "max_queued_requests", "api_key", "api_keys_file", "metrics_port", "drain_timeout",
)  # fmt: skip


def api_servers_of(server):
    """Return the live API server processes of a `daybreak serve`."""
    found = []
    for process in alive(server.descendants()):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("api-server" in process.cmdline())
    return found


def connections_of(process, port, status):
    with contextlib.suppress(psutil.Error):
        return [
            each for each in process.net_connections() if (each.laddr.port, each.status) == (port, status)
        ]
    return []


class Connection(http.client.HTTPConnection):
    """Sends REST requests over one TCP connection, and so to one API server."""

    key = "admin"

    def begin(self, path, body=None, **headers):
        """Send a request without waiting for its response."""
        headers |= {"authorization": f"Bearer {self.key}", "content-type": "application/json"}
        self.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return self

    def ask(self, path, body=None, **headers):
        """Send a request, and return its response, which has the body as `text`."""
        response = self.begin(path, body, **headers).getresponse()
        response.text = response.read().decode()
        return response

    def json(self, path, body=None):
        response = self.ask(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)


class ApiServers(ScriptedMesh):
    """Runs `daybreak serve --role gateway --api-server-count N`, and connects to its processes at will."""

    def __init__(self, folder, redis_url, **settings):
        super().__init__(folder, redis_url, **{"api_server_count": 2, "api_key": "admin"} | settings)
        self.connections = contextlib.ExitStack()

    def __enter__(self):
        values = {name: getattr(self.settings, name) for name in FLAGS}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
        self.server = Server(self.settings.model, "--role", "gateway", *flags)
        try:
            self.server.wait_for("Serving REST")
        except BaseException:
            self.server.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.connections.close()
        self.client.close()
        self.http.close()
        output = self.server.output
        self.server.__exit__()
        for worker in self.workers:
            self.cancel(worker.task)
        assert "Traceback" not in output

    def processes(self):
        """Wait until all API servers are listening, and return their processes."""

        def listening():
            port = self.settings.port
            found = [each for each in api_servers_of(self.server) if connections_of(each, port, "LISTEN")]
            return len(found) == self.settings.api_server_count and found

        return eventually(listening)

    def connect(self, process, key="admin"):
        """Return a connection that `process` has accepted. It is closed with `connections`."""
        for _ in range(200):
            connection = Connection("127.0.0.1", self.settings.port, timeout=20)
            connection.key = key
            connection.ask("/health")
            accepted = connections_of(process, self.settings.port, "ESTABLISHED")
            if any(each.raddr.port == connection.sock.getsockname()[1] for each in accepted):
                return self.connections.enter_context(contextlib.closing(connection))
            connection.close()
        raise AssertionError(f"{process} gets no connections.")

    def connect_to_each(self, key="admin"):
        return [self.connect(process, key) for process in self.processes()]

    def send(self, process, key, **fields):
        """Start a streamed completion on `process`, and return its connection without reading from it."""
        body = {"prompt": "a", "stream": True} | fields
        return self.connect(process, key).begin("/v1/completions", body)

    def load(self):
        """Return how many choices are on the decode workers, and how many wait in the gateway's queue."""
        return self.open_calls().get("decode", 0), self.metric("num_requests_waiting", role="gateway")

    def wait_for_load(self, running, waiting):
        eventually(lambda: self.load() == (running, waiting), seconds=10)
