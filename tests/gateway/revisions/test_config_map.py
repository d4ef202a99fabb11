"""Tests a promotion's copy in a ConfigMap, when writes fail, the object goes stale or the chart changes.

tests/operations checks the ordinary path against a real API server.
"""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gateway.revisions import chart_revisions, promotions
from tests.certificates import certify, serve_over_tls
from tests.gateway.revisions.helpers import Steps, add, states
from tests.gateway.scripted import NAME, ScriptedMesh, until


class Patches(BaseHTTPRequestHandler):
    """Answers with the server's `status`, and shows an accepted patch in its `volume` as a kubelet would.

    A read gives the server's `unmounted` keys, which the kubelet has not shown yet.
    """

    def do_GET(self):
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": self.server.unmounted}).encode())

    def do_PATCH(self):
        patch = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if (status := self.server.status) == 200:
            for key, text in patch["data"].items():
                mount(self.server, key, text)
        self.server.tokens.append(self.headers["authorization"])
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    certificate, volume = certify(tmp_path / "authority"), tmp_path / "volume"
    volume.mkdir()
    shutil.copy(certificate.authority, volume / "ca.crt")
    for name in ("token", "namespace", "name"):
        (volume / name).write_text("first")
    with ThreadingHTTPServer(("127.0.0.1", 0), Patches) as server:
        serve_over_tls(server, certificate)
        server.volume, server.status, server.tokens, server.unmounted = volume, 200, [], {}
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        monkeypatch.setattr(promotions, "REWRITE_SECONDS", 0.05)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(checkpoint, redis_url, api):
    """Each mesh has another deployment name, so it finds no promotion in Redis or in a file."""
    return lambda token, **settings: ScriptedMesh(
        checkpoint("llama"),
        redis_url,
        role="gateway",
        mesh_token=token,
        promotions_config_map=api.volume,
        **settings,
    )


def mount(api, key, text):
    (staged := api.volume / f"staged-{threading.get_ident()}").write_text(text)
    staged.replace(api.volume / key)


def install(api, revisions):
    mount(api, "revisions.json", json.dumps(revisions))


def promote(mesh, name):
    """Add a worker that answers with its revision's name, promote it, and return it."""
    worker = add(mesh, name, revision=name)
    Steps(mesh, name)("force")
    return worker


def saved(api):
    path = api.volume / "promotions.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line)["split"]["stable"] for line in lines]


def promote_v2(mesh):
    add(mesh, "old"), add(mesh, "new", revision="v2")
    Steps(mesh)("force")


def test_a_refused_write_is_logged_once_and_tried_again_with_the_new_token(start, api, caplog):
    api.status = 403
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: len(api.tokens) >= 3)
        assert mesh.client.generate("a").text == "new"
        assert caplog.text.count("gave 403 Forbidden") == 1
        assert mesh.metric("promotion_save_failing") == 1
        mount(api, "token", "second")
        until(lambda: api.tokens[-1] == "Bearer second")
        api.status = 200
        until(lambda: saved(api) == ["v2"] and mesh.metric("promotion_save_failing") == 0)
    with start("b") as mesh:
        add(mesh, "old"), add(mesh, "new", revision="v2")
        assert mesh.client.generate("a").text == "new"


def test_a_config_map_that_was_replaced_is_written_again(start, api):
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2"])
        (api.volume / "promotions.jsonl").unlink()
        until(lambda: saved(api) == ["v2"])


def test_a_stale_config_map_is_repaired(start, api):
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2"])
        stale = (api.volume / "promotions.jsonl").read_text()
        promote(mesh, "v3")
        until(lambda: saved(api) == ["v3"])
        mount(api, "promotions.jsonl", stale)
        until(lambda: saved(api) == ["v3"])


def test_a_gateway_that_missed_a_promotion_does_not_write_over_it(start, api):
    with start("a") as behind:
        promote_v2(behind)
        until(lambda: saved(api) == ["v2"])
        with start("b") as mesh:
            promote(mesh, "v3")
            until(lambda: saved(api) == ["v3"])
        time.sleep(10 * promotions.REWRITE_SECONDS)
        assert saved(api) == ["v3"]


def test_a_promotion_replaces_one_from_a_clock_that_was_ahead(start, api):
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2"])
    record = json.loads((api.volume / "promotions.jsonl").read_text())
    record["saved_at"] = record["split"]["changed_at"] = time.time() + 3600
    mount(api, "promotions.jsonl", json.dumps(record))
    with start("b") as mesh:
        promote(mesh, "v3")
        until(lambda: saved(api) == ["v3"])


def test_lines_that_cannot_be_read_are_kept(start, api):
    newer = '{"version":2,"split":{"model":"tiny","stable":"v9"}}\n'
    mount(api, "promotions.jsonl", newer)
    with start("a") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2", "v9"])
    assert newer in (api.volume / "promotions.jsonl").read_text()


def test_a_restart_after_a_rollback_serves_the_listed_revision_and_forgets_the_promotion(start, api):
    with start("a", revision_name="default") as mesh:
        promote_v2(mesh)
        until(lambda: saved(api) == ["v2"])
    install(api, {NAME: ["default"]})
    with start("b", revision_name="default") as mesh:
        add(mesh, "old")
        until(lambda: mesh.http.get("/ready").status_code == 200)
        assert mesh.client.generate("a").text == "old"
        until(lambda: saved(api) == ["default"])
    install(api, {NAME: ["default", "v2"]})
    with start("c", revision_name="default") as mesh:
        add(mesh, "untried", revision="v2"), add(mesh, "old")
        assert mesh.client.generate("a").text == "old"


@pytest.mark.parametrize("told_by", ["the API server", "the volume"])
def test_a_running_mesh_goes_back_to_the_last_stable_revision_that_is_listed(start, api, told_by):
    install(api, {NAME: ["a", "b", "c"]})
    if told_by == "the volume":
        (api.volume / "token").unlink()
        api.status = 401
    with start("a", revision_name="a") as mesh:
        add(mesh, "a", revision="a"), promote(mesh, "b")
        last = promote(mesh, "c")
        if told_by == "the volume":
            install(api, {NAME: ["a", "b"]})
        else:
            api.unmounted["revisions.json"] = json.dumps({NAME: ["a", "b"]})
        mesh.cancel(last.task)
        until(lambda: states(mesh)["b"] == ("stable", 1))
        assert mesh.client.generate("a").text == "b"
        assert mesh.metric("promotion_save_failing") == 0


def test_a_promotion_that_is_ahead_of_the_mounted_list_stays(start, api):
    install(api, {NAME: ["default"]})
    api.unmounted["revisions.json"] = json.dumps({NAME: ["default", "v2"]})
    with start("a", revision_name="default") as mesh:
        add(mesh, "old")
        mesh.cancel(promote(mesh, "v2").task)
        time.sleep(10 * promotions.REWRITE_SECONDS)
        add(mesh, "new", revision="v2")
        api.status = 503
        time.sleep(10 * promotions.REWRITE_SECONDS)
        assert mesh.client.generate("a").text == "new"


def test_a_late_volume_undoes_no_promotion_when_the_api_server_is_away(start, api, monkeypatch):
    install(api, {NAME: ["default"]})
    api.status = 503
    with start("a", revision_name="default") as mesh:
        add(mesh, "old")
        mesh.cancel(promote(mesh, "v2").task)
        time.sleep(10 * promotions.REWRITE_SECONDS)
        restarted = add(mesh, "new", revision="v2")
        assert mesh.client.generate("a").text == "new"
        # Once the volume has had time to list the revision, its absence there means removal.
        monkeypatch.setattr(chart_revisions, "MOUNT_DELAY_SECONDS", 0)
        mesh.cancel(restarted.task)
        until(lambda: states(mesh)["default"] == ("stable", 1))


def test_gateways_with_different_lists_do_not_undo_each_other_in_a_loop(
    checkpoint, redis_url, tmp_path, monkeypatch, caplog
):
    def gateway(name):
        (volume := tmp_path / name).mkdir()
        (volume / "revisions.json").write_text(json.dumps({NAME: [name]}))
        settings = {"deployment": "two-lists", "mesh_token": "t", "promotions_config_map": volume}
        return ScriptedMesh(checkpoint("llama"), redis_url, role="gateway", revision_name=name, **settings)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(chart_revisions, "MOUNT_DELAY_SECONDS", 0)
    with gateway("a") as first:
        worker = add(first, "a", revision="a")
        with gateway("b"):
            first.cancel(worker.task)
            until(lambda: "no longer runs" in caplog.text)
            time.sleep(0.5)
            assert caplog.text.count("no longer runs") <= 2


def test_a_removed_revision_that_comes_back_needs_a_new_rollout(start, api):
    install(api, {NAME: ["a", "c"]})
    with start("a", revision_name="a") as mesh:
        first, promoted = add(mesh, "a", revision="a"), promote(mesh, "c")
        until(lambda: saved(api) == ["c"])
        api.unmounted["revisions.json"] = json.dumps({NAME: ["a"]})
        mesh.cancel(promoted.task)
        until(lambda: saved(api) == ["a"])
        api.unmounted["revisions.json"] = json.dumps({NAME: ["d", "c"]})
        add(mesh, "d", revision="d"), add(mesh, "untried", revision="c")
        mesh.cancel(first.task)
        until(lambda: saved(api) != ["a"])
        assert mesh.client.generate("a").text == "d"


def test_a_removed_predecessor_that_comes_back_gets_no_traffic_from_a_rollback(start, api):
    install(api, {NAME: ["a", "b", "c"]})
    with start("a", revision_name="a") as mesh:
        add(mesh, "a", revision="a")
        removed, last = promote(mesh, "b"), promote(mesh, "c")
        until(lambda: saved(api) == ["c"])
        install(api, {NAME: ["a", "c"]})
        mesh.cancel(removed.task)
        until(lambda: '"b"' not in (api.volume / "promotions.jsonl").read_text())
        install(api, {NAME: ["a", "b"]})
        add(mesh, "untried", revision="b")
        mesh.cancel(last.task)
        until(lambda: saved(api) != ["c"])
        assert mesh.client.generate("a").text == "a"


def test_one_models_rollback_does_not_delay_anothers(start, api, monkeypatch):
    monkeypatch.setattr(promotions, "REWRITE_SECONDS", 3600)
    install(api, {NAME: ["b"], "other": ["b"]})
    with start("a", revision_name="b") as mesh:
        workers = {model: add(mesh, "b", model=model, revision="b") for model in (NAME, "other")}
        until(lambda: saved(api) == ["b", "b"])
        api.unmounted["revisions.json"] = json.dumps({NAME: ["a"], "other": ["a"]})
        for count, (model, worker) in enumerate(workers.items(), 1):
            add(mesh, "a", model=model, revision="a")
            mesh.cancel(worker.task)
            until(lambda count=count: saved(api).count("a") == count)
            assert mesh.client.generate("a", model=model).text == "a"


@pytest.mark.parametrize("told_by", ["the API server", "the volume"])
def test_a_second_models_first_entry_serves_whichever_worker_starts_first(start, api, told_by):
    listed = {NAME: ["default"], "other": ["z", "b"]}
    install(api, listed if told_by == "the volume" else {NAME: ["default"]})
    api.unmounted["revisions.json"] = json.dumps(listed)
    with start("a", revision_name="default") as mesh:
        add(mesh, "b", model="other", revision="b"), add(mesh, "z", model="other", revision="z")
        if told_by == "the API server":
            until(lambda: saved(api))
        assert mesh.client.generate("a", model="other").text == "z"


@pytest.mark.parametrize("stable", ["a", "c"])
def test_another_first_entry_moves_no_traffic(start, api, stable):
    install(api, {NAME: ["a", "c"]})
    with start("a", revision_name="a") as mesh:
        add(mesh, "a", revision="a")
        if stable == "c":
            promote(mesh, "c")
        until(lambda: saved(api) == [stable])
    install(api, {NAME: ["b", stable]})
    with start("b", revision_name="b") as mesh:
        add(mesh, "untried", revision="b"), add(mesh, stable, revision=stable)
        assert mesh.client.generate("a").text == stable


def test_a_second_model_can_come_back_under_a_new_revision_name(start, api):
    with start("a") as mesh:
        add(mesh, "o1", model="other", revision="o1"), add(mesh, "o2", model="other", revision="o2")
        body = {"model": "other", "revision": "o2", "id": "0123456789abcdef", "step": "force"}
        mesh.http.post("/admin/rollout", json=body).raise_for_status()
        until(lambda: saved(api) == ["o2"])
    install(api, {NAME: ["default"]})
    with start("b") as mesh:
        install(api, {NAME: ["default"], "other": ["o3"]})
        add(mesh, "o3", model="other", revision="o3")
        until(lambda: saved(api) == ["o3"])
        assert mesh.client.generate("a", model="other").text == "o3"
