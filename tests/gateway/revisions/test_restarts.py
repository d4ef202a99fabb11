"""Tests what clients, probes and `daybreak status` see when workers or the whole mesh restart."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

from daybreak_core.mesh.addresses import spare_port
from gateway.revisions import promotions
from testkit.mesh.processes import FREE_PORTS, Server, daybreak, eventually
from tests.gateway.revisions.helpers import Steps, add, states
from tests.gateway.scripted import NAME, ScriptedMesh, until


@pytest.fixture
def start(checkpoint, redis_url, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return lambda mesh_token="t", **settings: ScriptedMesh(
        checkpoint("llama"), redis_url, deployment="restarts", mesh_token=mesh_token, **settings
    )


def promote_v2(mesh):
    add(mesh, "old"), add(mesh, "new", revision="v2")
    Steps(mesh)("force")
    # The copies are written in the background, and these tests stop a gateway without draining it.
    with redis.Redis.from_url(mesh.settings.redis) as client:
        until(lambda: any(b'"stable":"v2"' in client.get(key) for key in client.keys("*promotions.jsonl")))


@pytest.mark.parametrize("lost", ["redis", "disk"])
def test_a_promotion_outlasts_a_restart_of_every_service(start, redis_server, monkeypatch, tmp_path, lost):
    with start(role="gateway") as mesh:
        promote_v2(mesh)
        assert mesh.client.generate("a").text == "new"
    if lost == "redis":
        redis_server.start()
    else:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    with start(role="gateway") as mesh:
        add(mesh, "old")
        assert mesh.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        add(mesh, "new", revision="v2")
        assert mesh.client.generate("a").text == "new"
        Steps(mesh, "default")("force")
        assert mesh.client.generate("a").text == "old"
    with start(role="gateway") as mesh:
        add(mesh, "new", revision="v2"), add(mesh, "old")
        assert mesh.client.generate("a").text == "old"


@pytest.mark.parametrize(("weights", "answer"), [("new", "new"), ("untried", "old")])
def test_a_mesh_on_one_host_serves_its_own_weights_until_the_promoted_ones_join(start, weights, answer):
    with start() as mesh:
        promote_v2(mesh)
    with start() as mesh:
        add(mesh, "old")
        assert mesh.client.generate("a").text == "old"
        add(mesh, weights, revision="v2")
        assert mesh.client.generate("a").text == answer


@pytest.mark.parametrize("name", ["v3", "default"])
def test_a_new_revision_name_on_the_gateway_overrides_an_old_promotion(start, name):
    with start(role="gateway") as mesh:
        promote_v2(mesh)
    for given in (name, None):
        with start(role="gateway", revision_name=given) as mesh:
            add(mesh, "chosen", revision=name)
            assert mesh.client.generate("a").text == "chosen"


@pytest.fixture
def start_on(start, monkeypatch, tmp_path):
    """Return a function that starts a gateway with the state folder of the named host."""

    def start_on(host, **settings):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / host))
        return start(role="gateway", **settings)

    return start_on


@pytest.fixture
def wait_for_file(tmp_path):
    return lambda host, text: until(
        lambda: any(text in path.read_text() for path in (tmp_path / host).rglob("*.jsonl"))
    )


def test_a_forgotten_promotion_is_not_undone_by_another_hosts_file(start_on, wait_for_file, redis_server):
    with start_on("a") as mesh:
        promote_v2(mesh)
        wait_for_file("a", "v2")
    with start_on("b") as mesh:
        add(mesh, "three", revision="v3")
        Steps(mesh, "v3")("force")
        wait_for_file("b", "v3")
    redis_server.start()
    with start_on("a", revision_name="v4") as mesh:
        add(mesh, "four", revision="v4"), add(mesh, "three", revision="v3")
        with start_on("b") as other:
            wait_for_file("b", '"is_forgotten":true')
            assert other.client.generate("a").text == mesh.client.generate("a").text == "four"


def test_a_host_that_missed_a_new_revision_name_erases_no_promotion_made_under_it(
    start_on, wait_for_file, redis_server
):
    with start_on("a") as mesh:
        promote_v2(mesh)
        wait_for_file("a", "v2")
    with start_on("b", revision_name="v3") as mesh:
        add(mesh, "three", revision="v3"), add(mesh, "four", revision="v4")
        Steps(mesh, "v4")("force")
        wait_for_file("b", '"stable":"v4"')
    redis_server.start()
    with start_on("a", revision_name="v3") as mesh:
        add(mesh, "three", revision="v3"), add(mesh, "four", revision="v4")
        wait_for_file("a", '"is_forgotten":true')
        with start_on("b", revision_name="v3") as other:
            wait_for_file("a", '"stable":"v4"')
            assert other.client.generate("a").text == mesh.client.generate("a").text == "four"


def test_a_revision_name_that_the_gateway_always_had_keeps_a_promotion(start):
    with start(role="gateway", revision_name="default") as mesh:
        promote_v2(mesh)
    with start(role="gateway", revision_name="default") as mesh:
        add(mesh, "old"), add(mesh, "new", revision="v2")
        assert mesh.client.generate("a").text == "new"


def test_a_promotion_outlasts_a_new_mesh_token(start):
    with start(role="gateway") as mesh:
        promote_v2(mesh)
    with start(role="gateway", mesh_token="other") as mesh:
        add(mesh, "old"), add(mesh, "new", revision="v2")
        assert mesh.client.generate("a").text == "new"


def test_a_copy_in_redis_with_another_tokens_signature_is_ignored(start, monkeypatch, tmp_path):
    with start(role="gateway") as mesh:
        promote_v2(mesh)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    with start(role="gateway", mesh_token="other") as mesh:
        add(mesh, "old")
        assert mesh.client.generate("a").text == "old"


def test_a_file_that_cannot_be_written_shows_in_a_gauge_until_it_is(start, monkeypatch, tmp_path):
    monkeypatch.setattr(promotions, "REWRITE_SECONDS", 0.05)
    with start(role="gateway") as mesh:
        (tmp_path / "state/daybreak").mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := tmp_path / "state/daybreak/promotions").touch()
        promote_v2(mesh)
        until(lambda: mesh.metric("promotion_save_failing") == 1)
        folder.unlink()
        until(lambda: mesh.metric("promotion_save_failing") == 0)
        assert '"stable":"v2"' in next(folder.glob("*.jsonl")).read_text()


def test_a_newer_releases_record_stays_in_the_file(start, tmp_path):
    with start(role="gateway") as mesh:
        promote_v2(mesh)
    (path,) = (tmp_path / "state/daybreak/promotions").iterdir()
    path.write_text(newer := path.read_text().replace('"version":1', '"version":2'))
    with start(role="gateway") as mesh:
        add(mesh, "third", revision="v3")
        Steps(mesh, "v3")("force")
        until(lambda: '"stable":"v3"' in path.read_text())
    assert newer in path.read_text()


def test_only_the_served_models_promotion_gets_a_warning(start, caplog):
    with start() as mesh:
        promote_v2(mesh)
    for name, is_warned in (("unrelated", False), (NAME, True)):
        with start(served_model_name=name):
            assert ("promoted in an earlier run" in caplog.text) == is_warned


def test_status_suggests_only_a_revision_that_has_workers(start):
    with start(role="gateway") as mesh:
        promote_v2(mesh)
    with start(role="gateway") as mesh:
        advice = daybreak("status", "--url", mesh.url).stdout
        assert "cannot be served" in advice and "rollout" not in advice
        add(mesh, "old")
        command = daybreak("status", "--url", mesh.url).stdout.split("`")[1].split()
        assert command == ["daybreak", "rollout", "default", "--force", "--model", NAME, "--url", mesh.url]
        assert daybreak(*command[1:]).returncode == 0
        assert mesh.client.generate("a").text == "old"


def test_status_fails_while_the_stable_revision_has_no_worker(start):
    with start() as mesh:
        old, _ = add(mesh, "old"), add(mesh, "new", revision="v2")
        assert daybreak("status", "--url", mesh.url).returncode == 0
        mesh.cancel(old.task)
        until(lambda: old.node.id not in mesh.states())
        table, machine = (daybreak("status", "--url", mesh.url, *flags) for flags in ((), ("--json",)))
        assert (table.returncode, machine.returncode) == (3, 3)
        assert "tiny cannot be served: its stable revision, default, has no usable decode" in table.stdout
        assert json.loads(machine.stdout)["models"][0]["missing_roles"] == ["decode"]
        assert states(mesh)["default"] == ("stable", 1)


def test_a_gateway_stays_in_its_load_balancer_while_its_only_decode_worker_restarts(checkpoint, redis_url):
    def probe():
        return httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False).status_code

    model, port = checkpoint("llama"), spare_port("127.0.0.1", "--metrics-port")
    flags = ("--role", "gateway", "--redis", redis_url, "--served-model-name", NAME, "--metrics-port", port)
    with (
        Server(model, *flags, *FREE_PORTS) as gateway,
        ScriptedMesh(model, redis_url, deployment="default") as workers,
        ThreadPoolExecutor() as threads,
    ):
        address = gateway.wait_for(r"Serving REST at (\S+)")[1]
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http:
            assert probe() == 503
            decode = workers.add("decode")
            eventually(lambda: http.get("/ready").status_code == 200)
            workers.cancel(decode.task)
            eventually(lambda: http.get("/ready").status_code == 503)
            assert probe() == 200
            reply = threads.submit(http.post, "/v1/completions", json={"prompt": "a"})
            workers.add("decode")
            assert reply.result().json()["choices"][0]["text"] == "Hello there"
