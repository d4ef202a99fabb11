"""Tests `--metrics-port` as probes see it, and the metrics of a whole mesh at both of its ports."""

import contextlib
import socket

import httpx
from prometheus_client.parser import text_string_to_metric_families

from daybreak_core.mesh.addresses import spare_port
from testkit.mesh.processes import Server, daybreak, eventually
from testkit.metrics import metric

# The gateway's series that exist from the start, by their labels besides `le` and those of the service.
GATEWAY_SERIES = {
    "request_success_total": [{"finished_reason": reason} for reason in ("stop", "length", "tool_calls")],
    "refusals_total": [{"reason": reason} for reason in ("overloaded", "rate_limit_exceeded")],
    "routes_total": [{"route": route} for route in ("split", "local")],
    **{
        f"{name}_seconds_{part}": [{}] * count
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
        for part, count in (("bucket", 16), ("count", 1), ("sum", 1))
    },
    **{
        name: [{}]
        for name in (
            "prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total", "retries_total",
            "migrations_total", "num_preemptions_total", "num_requests_in_flight", "num_requests_waiting",
        )
    },
}  # fmt: skip


def get(port, path):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=20)


def labels_of(text, name):
    return [
        {key: value for key, value in sample.labels.items() if key != "le"}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"daybreak_{name}"
    ]


def series_in(text):
    return {line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")}


def test_a_service_is_alive_at_once_and_ready_until_it_drains(redis_url):
    port = spare_port("127.0.0.1", "--metrics-port")
    with Server("--role", "kvstore", "--redis", redis_url, "--metrics-port", port) as server:
        assert eventually(lambda: get(port, "/health")).status_code == 200
        eventually(lambda: get(port, "/ready").status_code == 200)
        with socket.create_connection(("127.0.0.1", port)):  # A silent client must not block others.
            text = get(port, "/metrics?any=query").text
        assert metric(text, "ready", role="kvstore") == 1
        assert metric(text, "peak_memory_bytes") >= metric(text, "memory_bytes") > 10**7
        assert get(port, "/admin/status").status_code == 404

        taken = daybreak("serve", "--role", "kvstore", "--redis", redis_url, "--metrics-port", port)
        assert taken.returncode == 1 and "choose another with --metrics-port" in taken.stderr

        server.process.terminate()
        eventually(lambda: (answer := get(port, "/ready")) is None or answer.status_code == 503)
        assert server.process.wait(20) == 0


def test_a_whole_mesh_gives_every_services_metrics_at_both_ports(start_mesh, checkpoint):
    port = spare_port("127.0.0.1", "--metrics-port")
    with start_mesh(checkpoint("llama"), "--metrics-port", port, api_key="key") as mesh:
        mesh.complete([1] * 100)
        for text in (get(port, "/metrics").text, mesh.http.get("/metrics").text):
            assert [metric(text, "ready", role=role) for role in ("gateway", "prefill", "decode")] == [1] * 3
            assert metric(text, "prefilled_tokens_total") == metric(text, "prompt_tokens_total") == 100
        assert httpx.get(f"{mesh.url}/metrics", trust_env=False).status_code == 401

        text, model = mesh.http.get("/metrics").text, mesh.http.get("/v1/models").json()["data"][0]["id"]
        gateway = {"role": "gateway", "member": mesh.services("gateway")[0]["id"], "model_name": model}
        for name, series in GATEWAY_SERIES.items():
            common = gateway | ({} if name == "refusals_total" else {"revision": "default"})
            found = [labels for labels in labels_of(text, name) if labels["role"] == "gateway"]
            assert found == [labels | common for labels in series], name
        for name in ("num_requests_waiting", "num_preemptions_total"):
            assert {labels["role"] for labels in labels_of(text, name)} == {"gateway", "prefill", "decode"}
        assert series_in(text) == series_in(get(port, "/metrics").text)
