"""Checks every role's metrics in a real Prometheus, against the alert rules, dashboard and docs."""

import contextlib
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from daybreak_cli.launcher.private_redis import PrivateRedis
from testkit.mesh.processes import Mesh, Server, eventually
from testkit.programs import find_program
from tests.gateway.conftest import image_part, png, user
from tests.operations.prometheus import Prometheus
from tests.operations.servers import HOST, spare_ports

pytestmark = pytest.mark.operations

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/monitoring/alerts.yaml"
ALERTS = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
PAGE = ROOT / "docs/monitoring.md"
ROLES = ("gateway", "vision", "prefill", "decode", "kvstore")
KEY = "the-admins-key"


def promtool(*arguments, **options):
    command = [find_program("promtool"), *arguments]
    done = subprocess.run(command, cwd=RULES.parent, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def names_in(query):
    return set(re.findall(r"daybreak_\w+", query))


def as_grafana_sends(query):
    return query.replace("$__rate_interval", "5m").replace("$namespace", "test").replace("$model", "tiny")


def ask(http, colour="red", **fields):
    content = [image_part(png(colour=colour)), {"type": "text", "text": "What is this? " * 20}]
    body = {"messages": user(content), "max_tokens": 8, "ignore_eos": True} | fields
    return http.post("/v1/chat/completions", json=body)


@pytest.fixture(scope="module")
def watched(checkpoint, tmp_path_factory):
    """Run one service of each role for a vision MoE model, with Prometheus scraping, and send two chats."""
    folder = tmp_path_factory.mktemp("watched")
    rest, grpc, *others = spare_ports(2 + len(ROLES))
    ports = dict(zip(ROLES, others, strict=True))
    worker = (checkpoint("kimi_k31"), "--served-model-name", "tiny", "--cache-dir", folder / "packed")
    own = {
        "gateway": (*worker[:3], "--port", rest, "--grpc-port", grpc, "--api-key", KEY, "--route", "split"),
        "kvstore": ("--kv-dir", folder / "kv"),
    }
    targets = [{"targets": [f"{HOST}:{port}" for port in others], "labels": {"namespace": "test"}}]
    with contextlib.ExitStack() as stack:
        shared = ("--redis", stack.enter_context(PrivateRedis()).url)
        servers = [
            stack.enter_context(
                Server(*own.get(role, worker), "--role", role, "--metrics-port", port, *shared)
            )
            for role, port in ports.items()
        ]
        for server in servers:
            stack.callback(server.process.terminate)  # So that they drain together.
        prometheus = stack.enter_context(Prometheus(folder, targets, [RULES]))
        for server in servers:
            server.wait_for("is ready")
        headers = {"authorization": f"Bearer {KEY}"}
        http = httpx.Client(base_url=f"http://{HOST}:{rest}", headers=headers, timeout=120, trust_env=False)
        stack.enter_context(http)
        eventually(lambda: len(prometheus.query("daybreak_ready == 1")) == len(ROLES), 60)
        replies = [ask(http).raise_for_status().json() for _ in range(2)]
        yield SimpleNamespace(prometheus=prometheus, http=http, ports=ports, replies=replies)


def exposed(watched):
    return [
        httpx.get(f"http://{HOST}:{port}/metrics", trust_env=False).text for port in watched.ports.values()
    ]


def test_promtool_passes_the_rules_and_their_tests():
    promtool("check", "rules", "--lint-fatal", RULES.name)
    promtool("test", "rules", "alerts.test.yaml")
    tests = yaml.safe_load((RULES.parent / "alerts.test.yaml").read_text())["tests"]
    raised = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]}
    assert raised == {rule["alert"] for rule in ALERTS}


def test_prometheus_scrapes_every_role_and_counts_what_clients_got(watched):
    prometheus, usages = watched.prometheus, [reply["usage"] for reply in watched.replies]
    assert {labels["role"] for labels, _ in prometheus.query("daybreak_service_info")} == set(ROLES)
    assert [value for _, value in prometheus.query("up")] == [1] * len(ROLES)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    prompts = sum(usage["prompt_tokens"] for usage in usages)
    assert cached > 0
    for claim in (
        "daybreak_time_to_first_token_seconds_count == 2",
        "daybreak_inter_token_latency_seconds_count > 0",
        "daybreak_generation_tokens_total == 16",
        f"daybreak_prompt_tokens_total == {prompts}",
        f"daybreak_prefix_cache_hits_total == {cached}",
        f"daybreak_prefilled_tokens_total{{role='prefill'}} == {prompts - cached}",
        "daybreak_kv_hits_total{role='prefill', tier='pages'} > 0",
        "daybreak_transfer_wait_seconds_count{role='prefill', kind='embeddings'} == 1",
        "daybreak_transfer_wait_seconds_count{kind='hand_over'} == 2",
        "daybreak_kv_tier_bytes{role='kvstore', tier='disk'} > 0",
        "count(sum by (role) (daybreak_expert_tokens_total) > 0) == 2",
        "count(daybreak_device_busy_seconds_total > 0) == 3",
        "count(daybreak_peak_memory_bytes >= daybreak_memory_bytes) == 5",
        "count(daybreak_kv_cache_usage_perc == 0) == 2",
        "count(daybreak_num_requests_running == 0) == 5",
        "count(daybreak_num_requests_waiting == 0) == 4",
    ):
        with contextlib.suppress(AssertionError):
            eventually(lambda claim=claim: prometheus.query(claim))
        assert prometheus.query(claim), claim
    for text in exposed(watched):
        promtool("check", "metrics", input=text)


def test_each_query_of_the_dashboard_finds_series_with_its_legends_labels(watched):
    prometheus = watched.prometheus
    for target in TARGETS:
        # A panel hides zeros, such as the device memory of a CPU.
        query = as_grafana_sends(target["expr"])
        prometheus.query(query)
        rows = eventually(lambda query=query: prometheus.query(query.removesuffix(" > 0")))
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert all(label in labels for labels, _ in rows), target
    for variable in (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"):
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert prometheus.get(f"label/{label}/values", **{"match[]": as_grafana_sends(series)})


def test_the_rest_port_of_a_whole_mesh_serves_the_dashboard_and_the_rules(checkpoint, tmp_path):
    with Mesh(checkpoint("llama"), "--served-model-name", "tiny", "--cache-dir", tmp_path / "packed") as mesh:
        target = {"targets": [mesh.url.removeprefix("http://")], "labels": {"namespace": "test"}}
        mesh.complete([1] * 100)
        promtool("check", "metrics", input=mesh.http.get("/metrics").text)
        with Prometheus(tmp_path, [target]) as prometheus:
            eventually(lambda: prometheus.query("rate(daybreak_ready[5m])"))
            names = {"daybreak_num_requests_waiting", "daybreak_num_preemptions_total"}
            queues = [each["expr"] for each in TARGETS if names & names_in(each["expr"])]
            assert len(queues) == 2
            for query in queues:
                roles = {labels["role"] for labels, _ in prometheus.query(as_grafana_sends(query))}
                assert roles == {"gateway", "prefill", "decode"}
            (failing,) = (rule["expr"] for rule in ALERTS if rule["alert"] == "DaybreakRequestsFail")
            assert prometheus.query(failing.replace("> 0.01", ">= 0"))  # Its two sides have the same labels.


def test_the_rules_are_evaluated_and_name_metrics_that_exist(watched):
    prometheus = watched.prometheus
    (group,) = prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(ALERTS)
    assert "firing" not in {rule["state"] for rule in group["rules"]}
    named = {name for rule in ALERTS for name in names_in(rule["expr"])}
    assert named <= set(prometheus.get("label/__name__/values"))


def test_the_page_lists_every_metric_and_every_alert(watched):
    names = set(re.findall(r"^# TYPE daybreak_(\w+)", "".join(exposed(watched)), re.MULTILINE))
    section = PAGE.read_text().partition("\n## Metrics")[2].partition("\n## ")[0]
    listed = {
        name for row in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in row.split("`")[1::2]
    }
    assert listed == {name for name in names if not name.endswith("_created")}
    assert set(re.findall(r"`(Daybreak[A-Z]\w+)`", PAGE.read_text())) == {rule["alert"] for rule in ALERTS}


def test_nothing_that_a_client_sends_makes_a_series(watched):
    def series():
        return set(re.findall(r"^(\w+{.*}) \S+$", "".join(exposed(watched)), re.MULTILINE))

    http, before, statuses = watched.http, series(), set()
    for text in (f"client-text-{number}" for number in range(3)):
        answers = [
            ask(http, model=text),
            ask(http, user=text, stop=[text]),
            ask(http, **{text: 1}, max_tokens=text),
            http.get(f"/{text}"),
            http.get(f"/v1/streams/{text}"),
            http.get("/metrics", headers={"authorization": f"Bearer {text}"}),
            *(
                http.post("/v1/completions", json={"prompt": text, "max_tokens": 1}, headers={name: text})
                for name in ("x-session-id", "x-daybreak-revision", "traceparent")
            ),
        ]
        statuses |= {answer.status_code for answer in answers}
    assert statuses >= {200, 400, 401, 404}
    assert series() == before and len(before) > 100
    assert KEY not in "".join(exposed(watched))
