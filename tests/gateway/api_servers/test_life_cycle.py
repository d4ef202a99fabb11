"""Tests how a gateway of several API server processes starts, meets faults, and stops."""

import os
import signal
import socket
import ssl
import subprocess
from collections import Counter

import grpc
import httpx
import pytest

import daybreak
from daybreak.errors import ERROR_CODE_KEY
from daybreak_core.errors import STEP_FAILED
from gateway.api_servers.coordinator import MAX_MISSED_REPORTS
from testkit.mesh import processes
from testkit.mesh.processes import FREE_PORTS, Server, alive, eventually
from testkit.metrics import metric
from tests.certificates import certify
from tests.e2e.test_launcher import assert_nothing_is_left
from tests.gateway.admission.test_tenants import entry
from tests.gateway.api_servers.helpers import ApiServers, api_servers_of
from tests.gateway.revisions.helpers import Steps, add

pytestmark = pytest.mark.long

SHORT = {"prompt": "a", "max_tokens": 3}


@pytest.fixture
def mesh(checkpoint, redis_url, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(
        "version = 1\n[tenants.cat]\nrequests_per_minute = 4\n" + entry("cat")
    )
    with ApiServers(checkpoint("llama"), redis_url, api_keys_file=keys) as mesh:
        yield mesh


def test_a_whole_mesh_with_tls_and_a_generated_key(checkpoint, tmp_path, monkeypatch):
    ours = certify(tmp_path / "tls")
    (config := tmp_path / "daybreak.toml").write_text("api-server-count = 2\nprefill = 0")
    flags = ("--config", config, "--host", "0.0.0.0", "--cache-dir", tmp_path / "packed")
    tls = ("--ssl-certfile", ours.chain, "--ssl-keyfile", ours.key)
    monkeypatch.setenv("SSL_CERT_FILE", str(ours.authority))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with Server(checkpoint("llama"), *FREE_PORTS, *flags, *tls) as server:
        url, address = server.wait_for(r"REST +(\S+)/v1\n +gRPC +(\S+)\n").groups()
        assert len(api_servers_of(server)) == 2 and server.output.count("clients need the API key") == 1
        key = (tmp_path / "daybreak" / "api-key").read_text().strip()
        trust = ssl.create_default_context(cafile=ours.authority)

        def complete(key):  # Over a new connection each time.
            body, headers = SHORT | {"temperature": 0}, {"authorization": f"Bearer {key}"}
            return httpx.post(
                f"{url}/v1/completions", json=body, headers=headers, verify=trust, trust_env=False
            )

        [text] = {complete(key).json()["choices"][0]["text"] for _ in range(16)}
        assert {complete("wrong").status_code for _ in range(16)} == {401}
        with daybreak.Client(address, api_key=key, tls=ours.authority) as client:
            assert client.generate("a", max_tokens=3, temperature=0).text == text
        assert processes.daybreak("status", "--url", url).stdout.count("gateway-") == 1

        for flag, port in (("--port", url), ("--grpc-port", address)):
            second = processes.daybreak(
                "serve", checkpoint("llama"), *FREE_PORTS, *flags, flag, port.rpartition(":")[2]
            )
            assert second.returncode == 1 and f"choose another with {flag}" in second.stderr

        children = server.descendants()
        server.press_ctrl_c()
        assert_nothing_is_left(server, children)
        assert server.process.returncode == 0


def test_a_start_up_error_of_the_api_servers_is_reported_once(checkpoint, redis_url, tmp_path):
    (template := tmp_path / "broken.jinja").write_text("{% if %}")
    flags = ("--role", "gateway", "--redis", redis_url, "--chat-template", template, *FREE_PORTS)
    one, two = (
        processes.daybreak("serve", checkpoint("llama"), *flags, "--api-server-count", n) for n in (1, 2)
    )
    assert (one.returncode, two.returncode, two.stderr) == (1, 1, one.stderr)


@pytest.mark.parametrize("how", ["SIGTERM", "SIGTERM to an API server", "SIGTERM to all", "daybreak drain"])
def test_a_drain_lets_the_requests_of_all_processes_finish(mesh, how):
    mesh.add("decode")
    mesh.script.token_seconds, children = 0.3, mesh.processes()
    idle = mesh.connect_to_each()
    streams = [mesh.send(process, "admin").getresponse() for process in children]
    if how == "daybreak drain":
        name = idle[0].json("/admin/status")["services"][0]["id"]
        assert idle[0].json("/admin/drain", {"id": name}) == {"is_this_gateway": True}
    else:
        os.kill(children[0].pid if "API server" in how else mesh.server.process.pid, signal.SIGTERM)
    eventually(lambda: all(each.ask("/ready").status == 503 for each in idle))
    if how == "SIGTERM to all":  # As systemd does it: the main process first, and then the others.
        for process in children:
            process.terminate()
    for text in (stream.read() for stream in streams):
        assert b'"finish_reason":"stop"' in text and text.endswith(b"data: [DONE]\n\n")
    assert mesh.server.process.wait(10) == 0 and not alive(children)
    assert "Restarting" not in mesh.server.output


def test_a_coordinator_stops_at_its_own_second_sigterm_and_not_at_an_api_servers(mesh):
    mesh.add("decode")
    mesh.script.hangs["decode"], children = 1, mesh.processes()
    for process in children:
        mesh.send(process, "admin").getresponse()
    children[0].terminate()
    mesh.server.wait_for("is draining")
    mesh.server.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        mesh.server.process.wait(2)
    assert mesh.open_calls()["decode"] == 2
    mesh.server.process.terminate()
    assert mesh.server.process.wait(10) == 0 and not alive(children)


def test_the_api_servers_end_with_their_coordinator(mesh):
    children = mesh.processes()
    mesh.server.process.kill()
    eventually(lambda: not alive(children), seconds=10)
    for port in (mesh.settings.port, mesh.settings.grpc_port):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_new_connections_avoid_a_dead_process_until_it_can_serve(mesh):
    mesh.add("decode")
    victim, _ = mesh.processes()
    victim.kill()
    mesh.server.wait_for("Restarting api-server")
    for _ in range(200):
        body = {"json": SHORT, "headers": {"connection": "close"}}
        assert mesh.http.post("/v1/completions", **body).status_code == 200
    assert [each.ask("/v1/completions", SHORT).status for each in mesh.connect_to_each()] == [200, 200]
    assert mesh.metric("request_success_total") == 202


def test_a_stuck_process_holds_up_no_scrape_and_is_replaced(mesh):
    mesh.add("decode")
    stuck, other = mesh.processes()
    mesh.connect(stuck).json("/v1/completions", SHORT)
    connection = mesh.connect(other)
    assert metric(connection.ask("/metrics").text, "request_success_total") == 1
    stuck.suspend()
    assert metric(connection.ask("/metrics").text, "request_success_total") == 1
    eventually(lambda: not alive([stuck]), seconds=2 * MAX_MISSED_REPORTS)
    assert len(mesh.processes()) == 2 and "is stuck" in mesh.server.output


@pytest.mark.parametrize("spread", [1, 2])
def test_the_whole_quota_and_no_more_is_given_while_redis_is_down(mesh, redis_server, spread):
    mesh.add("decode")
    connections = mesh.connect_to_each("cat")[:spread]
    assert connections[0].ask("/v1/completions", SHORT).status == 200
    redis_server.stop()
    statuses = Counter(each.ask("/v1/completions", SHORT).status for each in connections * (6 // spread))
    assert statuses == {200: 3, 429: 3}


def test_routing_sees_the_calls_of_all_processes(mesh):
    workers = [mesh.add("decode"), mesh.add("decode")]
    mesh.script.hangs["decode"] = 1
    for process in mesh.processes():
        mesh.send(process, "admin").getresponse()
    assert [worker.open_calls for worker in workers] == [1, 1]


def test_requests_wait_while_workers_are_full_though_no_process_has_calls_on_all(mesh):
    workers = [mesh.add("decode"), mesh.add("decode")]
    mesh.script.hangs["decode"], mesh.script.kv_is_full = 1, True
    processes = mesh.processes()
    running = [mesh.send(process, "admin").getresponse() for process in processes]
    assert all(each.readline() for each in running) and [each.open_calls for each in workers] == [1, 1]
    mesh.send(processes[0], "admin")
    eventually(lambda: mesh.metric("num_requests_waiting") == 1, seconds=5)
    assert mesh.metric("num_requests_waiting") == 1 and len(mesh.script.calls) == 2
    processes[1].kill()  # What it heard from its worker goes with it.
    eventually(lambda: len(mesh.script.calls) == 3)


def test_a_banned_prompt_is_refused_by_every_process_even_a_restarted_one(mesh):
    mesh.add("decode"), mesh.add("decode")
    mesh.script.trailers = ((ERROR_CODE_KEY, STEP_FAILED),)
    mesh.script.faults["decode"] = [(0, grpc.StatusCode.INTERNAL)] * 3
    first, second = mesh.connect_to_each()
    assert first.ask("/v1/completions", SHORT).status == 500
    assert "request_set_aside" in second.ask("/v1/completions", SHORT).text
    for process in mesh.processes():
        process.kill()
    eventually(lambda: mesh.server.output.count("Restarting") == 2)
    assert all(
        "request_set_aside" in each.ask("/v1/completions", SHORT).text for each in mesh.connect_to_each()
    )


def test_no_process_uses_a_worker_that_is_reserved_for_a_suspect(mesh):
    mesh.add("decode"), mesh.add("decode")
    script, (first, second) = mesh.script, mesh.processes()
    script.trailers, script.hangs["decode"] = ((ERROR_CODE_KEY, STEP_FAILED),), 1
    script.faults["decode"] = [(0, grpc.StatusCode.INTERNAL)] * 2
    mesh.send(first, "admin", prompt="suspect")
    eventually(lambda: len(script.calls) == 3)
    reserved = script.calls[2][0]
    for _ in range(4):
        mesh.send(second, "admin").getresponse()
    assert reserved.open_calls == 1

    first.kill()
    mesh.server.wait_for("Restarting")
    mesh.send(second, "admin").getresponse()
    assert script.calls[-1][0] is reserved


def test_a_rollout_counts_the_conversations_of_all_processes(mesh):
    add(mesh, "the old one"), add(mesh, "a newer one", revision="v2")
    steps, share = Steps(mesh), 1 - 1e-12
    steps("begin"), steps("hold", share)

    def revision(connection, session):
        return connection.ask("/v1/completions", SHORT, **{"x-session-id": session}).headers[
            "x-daybreak-revision"
        ]

    def states(connection):
        return {
            each["name"]: each["share"] for each in connection.json("/admin/status")["models"][0]["revisions"]
        }

    connections = mesh.connect_to_each()
    eventually(lambda: all(states(each)["v2"] == share for each in connections))
    assert [revision(each, f"chat {n}") for each in connections for n in range(2)] == ["v2"] * 4
    assert revision(connections[1], "another") == "v2"
    assert steps.totals(share, "v2") == (3, 0) and len(steps("hold", share)["canary_stats"]) == 1

    for process in mesh.processes():
        process.kill()
    eventually(lambda: mesh.server.output.count("Restarting") == 2)
    connections = mesh.connect_to_each()
    assert steps.totals(share, "v2") == (3, 0)
    steps("promote")
    eventually(lambda: all(states(each)["v2"] == 1 for each in connections))
    assert [revision(each, "") for each in connections] == ["v2"] * 2
