"""Tests that three API server processes look like one gateway, whichever of them gets a connection."""

import json
import socket
from collections import Counter

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import check_port, spare_port
from gateway.admission.controller import SPARE_OPEN_REQUESTS
from testkit.mesh.processes import eventually
from testkit.metrics import metric
from tests.gateway.admission.test_tenants import entry
from tests.gateway.api_servers.helpers import ApiServers, connections_of
from tests.gateway.scripted import Script, ScriptedMesh

SLOTS, MAX_QUEUED, PER_MINUTE = 4, 3, 4
KEYS = f"version = 1\n[tenants.cat]\nrequests_per_minute = {PER_MINUTE}\n" + "".join(
    map(entry, ("ann", "bob", "cat"))
)
SHORT = {"prompt": "a", "max_tokens": 3}


@pytest.fixture(scope="module")
def shared_mesh(checkpoint, shared_redis, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(KEYS)
    settings = {"api_server_count": 3, "max_queued_requests": MAX_QUEUED, "api_keys_file": keys}
    port = spare_port("127.0.0.1", "--metrics-port")
    with ApiServers(checkpoint("llama"), shared_redis, metrics_port=port, **settings) as mesh:
        mesh.add("decode", max_num_seqs=SLOTS)
        eventually(lambda: all(each.ask("/ready").status == 200 for each in mesh.connect_to_each()))
        yield mesh


@pytest.fixture
def mesh(shared_mesh):
    """Yield the gateway, and check that all is freed once the test's clients have left."""
    shared_mesh.script = Script()
    yield shared_mesh
    shared_mesh.connections.close()
    shared_mesh.wait_for_load(0, 0)
    eventually(lambda: not shared_mesh.metric("num_requests_in_flight"))


def samples(text):
    """Return the value of each of the gateway's series, with its metric's type."""
    found = [
        ((sample.name, *sorted(sample.labels.items())), (family.type, sample.value))
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


def test_connections_to_both_ports_reach_every_process(mesh):
    for _ in range(40):
        mesh.connections.enter_context(socket.create_connection(("127.0.0.1", mesh.settings.port)))
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channel = mesh.connections.enter_context(grpc.insecure_channel(mesh.address, options))
        HealthStub(channel).Check(HealthCheckRequest(), timeout=10)
    for port in (mesh.settings.port, mesh.settings.grpc_port):
        assert all(connections_of(process, port, "ESTABLISHED") for process in mesh.processes())
        with pytest.raises(SetupError, match="the port is in use"):
            check_port("127.0.0.1", port, "--port")
    assert mesh.client.generate("a").text == "Hello there"


def test_every_process_lists_the_same_single_gateway(mesh):
    views = [each.json("/admin/status")["services"] for each in mesh.connect_to_each()]
    [gateway] = {(each["id"], each["pid"]) for view in views for each in view if each["role"] == "gateway"}
    assert gateway[1] == mesh.server.process.pid and [len(view) for view in views] == [2] * 3
    assert views[0][0]["can_serve"]
    assert views[0][0]["memory_bytes"] > sum(each.memory_info().rss for each in mesh.processes())


@pytest.mark.parametrize("spread", [(0,), (0, 1, 2)], ids=["on one process", "on all"])
def test_slots_and_the_queue_limit_are_those_of_the_whole_port(mesh, spread):
    mesh.script.hangs["decode"], processes = 1, mesh.processes()
    sent = []
    for number in range(SLOTS + MAX_QUEUED):
        sent.append(mesh.send(processes[spread[number % len(spread)]], "ann", seed=number))
        mesh.wait_for_load(min(len(sent), SLOTS), max(len(sent) - SLOTS, 0))
    for connection in mesh.connect_to_each("ann"):
        refusal = connection.ask("/v1/completions", SHORT)
        assert refusal.status == 429 and "queue is full" in refusal.text and refusal.headers["retry-after"]
    sent[0].close()
    mesh.wait_for_load(SLOTS, MAX_QUEUED - 1)
    eventually(lambda: len(mesh.script.calls) == SLOTS + 1)  # It is admitted before the worker hears of it.
    assert mesh.script.last_sequence.sampling.seed == SLOTS


def test_fair_shares_and_priorities_preempt_on_other_processes(mesh):
    mesh.script.hangs["decode"], (first, second, third) = 1, mesh.processes()
    before = mesh.metric("num_preemptions_total")
    for _ in range(SLOTS):
        mesh.send(first, "ann", priority=5)
    mesh.wait_for_load(SLOTS, 0)
    for _ in range(3):
        mesh.send(second, "bob")
    eventually(lambda: len(mesh.script.calls) == SLOTS + 2)
    mesh.send(third, "ann", priority=1)
    eventually(lambda: len(mesh.script.calls) == SLOTS + 3)
    mesh.wait_for_load(SLOTS, 4)
    assert [call.sequence.priority for call in mesh.script.requests("decode")[SLOTS:]] == [0, 0, 1]
    assert mesh.metric("num_preemptions_total") == before + 3


def test_a_quota_holds_for_the_whole_port(mesh):
    connections = mesh.connect_to_each("cat") * 3
    statuses = [each.ask("/v1/completions", SHORT).status for each in connections]
    assert Counter(statuses) == {200: PER_MINUTE, 429: len(connections) - PER_MINUTE}


def test_every_process_and_the_metrics_port_give_the_whole_gateways_metrics(mesh, checkpoint, shared_redis):
    connections = mesh.connect_to_each()
    before = connections[0].ask("/metrics").text
    for count, connection in enumerate(connections, 1):
        for _ in range(count):
            connection.json("/v1/completions", SHORT)
    at_port = httpx.get(f"http://127.0.0.1:{mesh.settings.metrics_port}/metrics", trust_env=False).text
    for text in (at_port, *(each.ask("/metrics").text for each in connections)):
        for name, growth in [
            ("request_success_total", 6),
            ("generation_tokens_total", 18),
            ("time_to_first_token_seconds_count", 6),
            ("inter_token_latency_seconds_count", 12),
        ]:
            assert metric(text, name) - metric(before, name) == growth
        assert metric(text, "ready") == 1
        assert metric(text, "e2e_request_latency_seconds_bucket", le="+Inf") == metric(
            text, "e2e_request_latency_seconds_count"
        )
        assert samples(text).keys() == samples(at_port).keys()
    with ScriptedMesh(checkpoint("llama"), shared_redis) as single:
        of_one_process = single.http.get("/metrics").text

    def described(text):
        return {line for line in text.splitlines() if line.startswith("#")}

    assert described(at_port) == described(of_one_process)


def test_every_process_shows_all_requests_in_the_console(mesh):
    connections = mesh.connect_to_each()
    ended = {each.json("/v1/completions", SHORT)["id"].rpartition("-")[2] for each in connections}
    mesh.script.hangs["decode"] = 1
    for process in mesh.processes():
        mesh.send(process, "ann")
    mesh.wait_for_load(3, 0)
    for connection in connections:
        state = connection.json("/admin/console")
        outcomes = {each["request_id"]: each["outcome"] for each in state["requests"]}
        assert [outcomes[name] for name in ended] == ["done"] * 3
        assert Counter(outcomes.values())["running"] == state["gateway"]["running"] == 3
        assert len({each["id"] for each in state["requests"]}) == len(state["requests"])
        assert list(state["gateway"]["calls"].values()) == [3]
        assert [each["id"] for each in state["services"] if each["role"] == "gateway"] == [
            state["gateway"]["id"]
        ]
        assert state["history"]["minute"]["first_token_p50"] > 0


def test_a_stream_resumes_on_another_process(mesh):
    first, second, _ = mesh.connect_to_each()
    whole = first.ask("/v1/completions", {"prompt": "a", "stream": True, "resumable": True}).text

    def chunks(text):
        return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]

    resumed = chunks(second.ask(f"/v1/streams/{chunks(whole)[0]['id']}").text)
    assert "".join(chunk["choices"][0]["text"] for chunk in resumed) == "Hello there"


def test_every_process_reloads_the_key_file(mesh):
    path, connections = mesh.settings.api_keys_file, mesh.connect_to_each("dan")
    path.write_text(KEYS + "broken")
    eventually(
        lambda: (
            all(each.ask("/v1/models").status == 401 for each in connections)
            and mesh.metric("api_keys_file_broken")
        )
    )
    assert mesh.metric("api_keys_file_broken") == 1
    path.write_text(KEYS + entry("dan"))
    eventually(lambda: all(each.ask("/v1/models").status == 200 for each in connections))


def test_a_killed_process_frees_what_it_held_and_keeps_what_it_counted(mesh):
    victim, survivor, _ = processes = mesh.processes()
    served = mesh.connect(victim).json("/v1/completions", SHORT)["id"].rpartition("-")[2]
    mesh.script.hangs["decode"] = 1
    for _ in range(SLOTS):
        mesh.send(victim, "ann")
    mesh.wait_for_load(SLOTS, 0)
    waiting = mesh.send(survivor, "ann")
    mesh.wait_for_load(SLOTS, 1)
    # Requests whose bodies never come are open, though no queue sees them.
    for _ in range(SPARE_OPEN_REQUESTS + 2 * MAX_QUEUED - 1):
        upload = mesh.connect(victim, "ann")
        upload.request(
            "POST", "/v1/completions", headers={"authorization": "Bearer ann", "content-length": 9}
        )
    as_ann, as_admin = mesh.connect(survivor, "ann"), mesh.connect(survivor)
    eventually(lambda: "too many requests open" in as_ann.ask("/v1/models").text)
    before = samples(as_admin.ask("/metrics").text)
    mesh.http.get("/health", headers={"connection": "close"})

    victim.kill()
    assert waiting.getresponse().status == 200
    assert as_ann.ask("/v1/models").status == 200
    mesh.wait_for_load(1, 0)
    during = samples(as_admin.ask("/metrics").text)
    [successor] = [each for each in mesh.processes() if each not in processes]
    connection = mesh.connect(successor)
    after = samples(connection.ask("/metrics").text)
    for series, (kind, value) in before.items():
        if kind != "gauge":
            assert value <= during[series][1] <= after[series][1], series
    assert served in {each["request_id"] for each in connection.json("/admin/console")["requests"]}
    assert "An API server was killed" in mesh.server.output
