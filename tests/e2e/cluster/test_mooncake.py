"""Tests the Mooncake KV transport over TCP.

Mooncake listens on every interface, so these tests run only in network namespaces.
"""

import importlib.util
import time

import httpx
import pytest

from testkit.mesh.hosts import Hosts, needs_namespaces
from testkit.mesh.processes import eventually

pytestmark = [
    pytest.mark.long,
    needs_namespaces,
    pytest.mark.skipif(not importlib.util.find_spec("mooncake"), reason="Needs the extra `mooncake`."),
]
ROLES = ("gateway", "prefill", "decode", "kvstore")
GRPC_PORT = 7000


class Cluster:
    """Runs each role in its own network namespace, and can restart a role with another KV transport."""

    def __init__(self, hosts, model_flags):
        self.hosts, self._model_flags = hosts, model_flags
        self._shared = ("--redis", hosts.start_redis("switch"), "--mesh-token", "token", "--insecure")
        self.servers = {}
        hosts.serve("gateway", model_flags[0], *self._shared, "--role", "gateway", "--route", "split")
        url = "http://127.0.0.1:8000"
        self._http = hosts.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))

    def start(self, *own_flags, **transports):
        for role, transport in transports.items():
            if old := self.servers.get(role):
                old.process.terminate()
                old.process.wait(60)
            flags = (
                "--role",
                role,
                "--listen",
                f"0.0.0.0:{GRPC_PORT}",
                "--kv-transport",
                transport,
                *own_flags,
            )
            model = self._model_flags if role != "kvstore" else ()
            self.servers[role] = self.hosts.serve(role, *model, *self._shared, *flags, MC_FORCE_TCP="1")
        for role in transports:
            self.servers[role].wait_for("is ready")
        pids = {server.process.pid for server in self.servers.values()}
        eventually(
            lambda: pids <= {entry["pid"] for entry in self.status().values() if entry["state"] == "ready"}
        )
        time.sleep(1.5)  # Wait one heartbeat, so that every service knows of the others.

    def status(self):
        with self.hosts.on_host("gateway"):
            return {entry["role"]: entry for entry in self._http.get("/admin/status").json()["services"]}

    def complete(self, first_token):
        body = {"prompt": [first_token, *range(250)] * 4, "max_tokens": 8, "temperature": 0, "logprobs": 1}
        with self.hosts.on_host("gateway"):
            reply = self._http.post("/v1/completions", json=body | {"ignore_eos": True}).json()
        eventually(lambda: not any(entry.get("kv_saves_pending") for entry in self.status().values()))
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def bytes_over_grpc(self, role):
        """Return the bytes that the gRPC servers of the role and its ranks have sent on open connections."""
        sockets = self.hosts.run(
            role, f"ss -tinH sport ge :{GRPC_PORT} and sport le :{GRPC_PORT + 2}"
        ).split()
        return sum(int(word.partition(":")[2]) for word in sockets if word.startswith("bytes_acked:"))


def test_blocks_go_through_mooncake_and_mix_with_grpc(checkpoint, cache):
    with Hosts(*ROLES) as hosts:
        cluster = Cluster(hosts, (checkpoint("kimi_linear"), *cache))
        cluster.start(prefill="mooncake", decode="mooncake", kvstore="mooncake")
        assert "no authentication" in cluster.servers["prefill"].output
        cold, _ = cluster.complete(0)
        status = cluster.status()
        assert status["decode"]["prefilled_tokens"] == 0 and status["kvstore"]["kv_entries"] > 31
        assert cluster.bytes_over_grpc("prefill") < status["decode"]["kv_bytes_received"] / 4

        cluster.start(prefill="mooncake", decode="grpc")
        assert cluster.complete(0) == (cold, 992)
        status = cluster.status()
        assert (status["prefill"]["kv_hits_store"], status["decode"]["prefilled_tokens"]) == (32, 0)
        assert cluster.bytes_over_grpc("kvstore") < status["kvstore"]["kv_bytes_sent"] / 4
        assert cluster.bytes_over_grpc("prefill") > status["decode"]["kv_bytes_received"]

        # Behind a firewall that lets only gRPC through, gRPC takes over.
        cluster.start(decode="mooncake")
        to_prefill = f"ip rule add to {hosts.address['prefill']}"
        hosts.run("decode", f"{to_prefill} ipproto tcp dport {GRPC_PORT} priority 1 lookup main")
        hosts.run("decode", f"{to_prefill} ipproto tcp sport {GRPC_PORT} priority 2 lookup main")
        hosts.run("decode", f"{to_prefill} ipproto tcp priority 3 prohibit")
        assert cluster.complete(0)[0] == cold
        assert "so gRPC takes over" in cluster.servers["decode"].output
        computed = cluster.status()["decode"]["prefilled_tokens"]
        cluster.complete(1)
        assert cluster.status()["decode"]["prefilled_tokens"] == computed


def test_ranks_read_each_others_pools(checkpoint, cache):
    with Hosts("gateway", "prefill", "decode") as hosts:
        cluster = Cluster(hosts, (checkpoint("kimi_linear"), *cache))
        cluster.start("--tensor-parallel-size", 2, prefill="mooncake", decode="mooncake")
        reply, _ = cluster.complete(0)
        status = cluster.status()
        received = status["decode"]["kv_bytes_received"]
        assert (status["decode"]["prefilled_tokens"], status["prefill"]["kv_bytes_sent"]) == (0, received)
        assert cluster.bytes_over_grpc("prefill") < received / 4
        assert "gRPC takes over" not in cluster.servers["decode"].output

        cluster.start("--tensor-parallel-size", 2, decode="grpc")
        assert cluster.complete(0)[0] == reply
        assert cluster.bytes_over_grpc("prefill") > received
