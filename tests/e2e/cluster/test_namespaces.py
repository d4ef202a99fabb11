"""Runs a mesh on three simulated hosts, which share only a network switch and one Redis."""

import json

import httpx
import pytest

from daybreak_core.host.generated_secrets import api_key_path
from testkit.mesh.hosts import Hosts, needs_namespaces
from testkit.mesh.processes import daybreak, eventually

pytestmark = [pytest.mark.long, needs_namespaces]


def test_each_role_serves_from_its_own_host(checkpoint, cache):
    def services():
        status = daybreak("status", "--json", "--url", url, "--api-key", key)
        entries = json.loads(status.stdout)["services"]
        return {entry["role"]: entry for entry in entries if entry["state"] == "ready"}

    with Hosts("gateway", "prefill", "decode") as hosts, hosts.on_host("switch"):
        url = f"http://{hosts.address['gateway']}:8000"
        shared = (checkpoint("granitemoe"), "--redis", hosts.start_redis("switch"), "--mesh-token", "token")
        flags = {
            "decode": (*cache, "--listen", "0.0.0.0:7000"),
            "gateway": ("--host", "0.0.0.0", "--route", "split"),
            "prefill": (
                *cache,
                "--listen",
                "0.0.0.0:7000",
                "--advertise",
                f"{hosts.address['prefill']}:7000",
            ),
        }
        for role, own in flags.items():
            hosts.serve(role, *shared, "--role", role, *own).wait_for("is ready")
        assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
        key = api_key_path().read_text().strip()
        eventually(lambda: len(services()) == 3)

        body = {"prompt": "x" * 1000, "max_tokens": 8, "ignore_eos": True}
        headers = {"authorization": f"Bearer {key}"}
        reply = httpx.post(
            f"{url}/v1/completions", json=body, headers=headers, timeout=60, trust_env=False
        ).json()
        assert reply["usage"]["completion_tokens"] == 8
        prefill, decode = (services()[role] for role in ("prefill", "decode"))
        assert (prefill["address"], decode["address"]) == ("10.77.0.3:7000", "10.77.0.4:7000")
        assert (prefill["prefilled_tokens"], decode["prefilled_tokens"]) == (1000, 0)
        assert decode["kv_bytes_received"] == prefill["kv_bytes_sent"] > 0
