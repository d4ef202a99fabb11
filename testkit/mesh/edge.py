"""Runs a mesh in two network namespaces: an edge behind an uplink, and a cloud that has Redis."""

import httpx

from testkit.mesh.hosts import Hosts
from testkit.mesh.processes import eventually

PORTS = {"auto": 8000, "split": 8001, "local": 8002}
DECODE_PORT = 7000


class Edge(Hosts):
    """Runs an edge-and-cloud mesh, with one gateway at the edge for each --route.

    `start` moves the calling thread into the edge's namespace.
    """

    def __init__(self, model, *worker_flags, cloud_roles=("prefill",), echo=True):
        super().__init__("edge", "cloud")
        self._model, self._worker_flags, self._cloud_roles, self._echo = (
            model,
            worker_flags,
            cloud_roles,
            echo,
        )
        self.servers = []

    def start(self):
        self._redis = self.start_redis("cloud")
        self.enter_context(self.on_host("edge"))
        for role in self._cloud_roles:
            self.add("cloud", role, "--listen", "0.0.0.0:0", *self._worker_flags)
        # With one thread, the edge's worker computes about half as fast as the cloud's.
        self.add("edge", "decode", "--listen", f"0.0.0.0:{DECODE_PORT}", "--threads", 1, *self._worker_flags)
        self.gateways = {}
        for route, port in PORTS.items():
            self.add("edge", "gateway", "--port", port, "--grpc-port", 0, "--route", route)
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
            self.gateways[route] = self.enter_context(client)
        for server in self.servers:
            server.wait_for("is ready")
        eventually(lambda: all(self.is_whole(route) for route in PORTS))

    def add(self, zone, role, *flags):
        mesh = ("--redis", self._redis, "--mesh-token", "token", "--zone", zone, "--role", role)
        # The uplink is a virtual cable between namespaces, which needs no TLS.
        self.servers.append(self.serve(zone, self._model, *mesh, "--insecure", *flags, echo=self._echo))
        return self.servers[-1]

    def is_whole(self, route):
        services = self.gateways[route].get("/admin/status").json()["services"]
        return [service["state"] for service in services] == ["ready"] * len(self.servers)
