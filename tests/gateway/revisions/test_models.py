"""Tests several models behind one gateway, which learns them from their workers."""

import errno
import shutil
from dataclasses import replace

import pytest

import daybreak
from daybreak_cli.commands.chat import chat
from daybreak_core.errors import SetupError
from daybreak_core.hub.bundle import unpack_bundle
from daybreak_core.settings import Settings
from gateway.revisions import bundles, catalog
from testkit.checkpoints.common import CHAT_TEMPLATE
from tests.daybreak_cli.tools.test_batch import Files, line
from tests.gateway import scripted
from tests.gateway.conftest import user
from tests.gateway.revisions.helpers import Steps, add, variant
from tests.gateway.scripted import NAME, ScriptedMesh, resume, until

OTHER = "other/model"
ROUTES = {
    "/v1/chat/completions": {"messages": user("a")},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": user("a"), "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": user("a")},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [97]},
}


def listed(mesh):
    return [card["id"] for card in mesh.http.get("/v1/models").json()["data"]]


@pytest.fixture(scope="module")
def pair(checkpoint, shared_redis, tmp_path_factory):
    """The other model spells `a` as 98 and `b` as 97, and its folder is gone once its worker runs."""
    root = tmp_path_factory.mktemp("other")
    folder = variant(checkpoint("llama"), root / "model", template="!" + CHAT_TEMPLATE, swapped="ab")
    (root / "own.jinja").write_text("?" + CHAT_TEMPLATE)
    with ScriptedMesh(checkpoint("llama"), shared_redis, chat_template=root / "own.jinja") as mesh:
        add(mesh, "first")
        add(mesh, "aha", model=OTHER, folder=folder, chat_template=None, max_model_len=100)
        shutil.rmtree(folder)
        yield mesh


def test_each_model_has_its_own_workers_tokenizer_and_template(pair):
    own, other = (worker.mesh.script for worker in pair.workers)
    assert pair.client.chat("a", model=NAME).text == "first"
    assert pair.client.chat("a", model=OTHER).text == "bhb"
    own_ids, other_ids = list(own.last_sequence.token_ids), list(other.last_sequence.token_ids)
    assert (own_ids[0], own_ids[3], other_ids[0], other_ids[3]) == (ord("?"), 97, ord("!"), 98)
    assert [(model.name, model.max_model_len <= 100) for model in pair.client.models()] == [
        (NAME, False),
        (OTHER, True),
    ]
    assert listed(pair) == [NAME, OTHER]
    assert pair.http.get(f"/v1/models/{OTHER}").json()["max_model_len"] == 100
    assert pair.http.post("/tokenize", json={"model": OTHER, "prompt": "a"}).json()["tokens"] == [98]
    assert pair.client.detokenize([97], model=OTHER) == "b"


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_takes_a_name_and_defaults_to_the_gateways_own(pair, route):
    def post(**model):
        return pair.http.post(route, json=ROUTES[route] | model)

    def gist(**model):
        reply = post(**model).raise_for_status().json()
        return reply.get("model") or reply

    assert gist() == gist(model=NAME)
    if route != "/v1/messages/count_tokens":  # Both templates are equally long.
        assert gist(model=OTHER) != gist(model=NAME)
    error = (response := post(model="x")).json()["error"]
    assert (response.status_code, error["code"]) == (404, "model_not_found")
    assert f"{NAME}, {OTHER}" in error["message"]


def test_grpc_and_the_commands_take_a_name_and_default_to_the_gateways_own(pair, capsys, tmp_path):
    assert pair.client.generate("a").text == "first"
    assert (pair.client.tokenize("a"), pair.client.tokenize("a", model=OTHER)) == ([97], [98])
    with pytest.raises(daybreak.InvalidRequestError, match=f"The models are: {NAME}, {OTHER}"):
        pair.client.generate("a", model="x")
    chat("a", url=pair.url), chat("a", model=OTHER, url=pair.url)
    assert capsys.readouterr().out == "first\nbhb\n"

    files = Files(tmp_path, pair.url)
    files.write(*(line(model, model=model, prompt="a") for model in (OTHER, "x", NAME)))
    other, unknown, own = files.run()
    assert [each["response"]["body"]["choices"][0]["text"] for each in (other, own)] == ["bhb", "first"]
    assert unknown["error"]["code"] == "model_not_found"
    # A rollout changes the mesh, so it has no default model.
    assert f"Give --model one of: {NAME}, {OTHER}" in Steps(pair).attempt("force").text


def test_another_models_stream_is_resumed_at_a_gateway_that_has_just_started(pair):
    reply = pair.client.generate("a", model=OTHER, resumable=True)
    settings = pair.settings
    with ScriptedMesh(settings.model, settings.redis, deployment=settings.deployment) as other:
        assert "".join(response.text for response in resume(other, reply.request_id)) == "bhb"


def test_a_full_model_holds_up_no_other(checkpoint, shared_redis):
    with ScriptedMesh(checkpoint("llama"), shared_redis, max_queued_requests=0) as mesh:
        mesh.add("decode", max_num_seqs=1)
        add(mesh, "free", model=OTHER)
        mesh.script.hangs["decode"] = 1
        stream = mesh.client.generate_stream("a", model=NAME)
        next(stream)
        with pytest.raises(daybreak.OverloadedError):
            mesh.client.generate("a", model=NAME)
        assert mesh.client.generate("a", model=OTHER).text == "free"
        stream.close()


def test_models_share_a_tenants_quota(checkpoint, shared_redis, tmp_path):
    (keys := tmp_path / "keys.toml").write_text("version = 1\n[tenants.default]\nrequests_per_minute = 2\n")
    with ScriptedMesh(checkpoint("llama"), shared_redis, api_keys_file=keys, api_key="key") as mesh:
        add(mesh, "first"), add(mesh, "other", model=OTHER)
        mesh.client.generate("a", model=NAME), mesh.client.generate("a", model=OTHER)
        with pytest.raises(daybreak.OverloadedError, match="2 requests"):
            mesh.client.generate("a", model=OTHER)


def test_a_model_comes_and_goes_with_its_workers(checkpoint, shared_redis):
    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        add(mesh, "first")
        worker = add(mesh, "other", model=OTHER)
        assert listed(mesh) == [NAME, OTHER]
        mesh.http.post("/admin/drain", json={"id": worker.node.id}).raise_for_status()
        until(lambda: listed(mesh) == [NAME])
        assert mesh.client.generate("a").text == "first"
        assert mesh.http.post("/v1/completions", json={"prompt": "a", "model": OTHER}).status_code == 404


def test_files_that_cannot_be_used_harm_only_their_model(checkpoint, shared_redis, tmp_path):
    broken = variant(checkpoint("llama"), tmp_path / "broken", template="{% if %}")
    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        add(mesh, "first")
        mesh.add("decode", OTHER, settings={"model": str(broken)})
        with pytest.raises(daybreak.UnavailableError, match="not valid Jinja"):
            mesh.client.generate("a", model=OTHER)
        assert mesh.metric("request_failure_total", model_name=OTHER, reason="no_worker") == 1
        assert listed(mesh) == [NAME] and mesh.client.generate("a").text == "first"
        add(mesh, "mended", model=OTHER)  # The broken one is still there.
        assert listed(mesh) == [NAME, OTHER]


def test_files_are_tried_again_after_a_fault_of_the_gateways_host(checkpoint, shared_redis, monkeypatch):
    monkeypatch.setattr(catalog, "RETRY_SECONDS", 0)
    monkeypatch.setattr(catalog, "REFRESH_SECONDS", 0.05)

    def write_to_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        with monkeypatch.context() as patch:
            patch.setattr(bundles, "unpack_bundle", write_to_a_full_disk)
            mesh.add("decode", OTHER)
            with pytest.raises(daybreak.UnavailableError, match="No space left"):
                mesh.client.generate("a", model=OTHER)
        until(lambda: listed(mesh) == [NAME, OTHER])


def test_workers_that_were_given_another_name_by_mistake_are_pointed_out(checkpoint, shared_redis):
    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        add(mesh, "other", model=OTHER)
        with pytest.raises(daybreak.UnavailableError, match=f"Workers serve {OTHER}.*--served-model-name"):
            mesh.client.generate("a")


def test_a_worker_with_another_token_adds_no_model(pair, caplog):
    worker = scripted.Worker(pair, "decode")
    settings = replace(pair.settings, mesh_token="another", served_model_name="stranger")
    task = pair._start(worker.run(settings, model="stranger"))
    until(lambda: worker.node and any(f"Ignoring '{worker.node.id}'" in text for text in caplog.messages))
    assert listed(pair) == [NAME, OTHER]
    pair.cancel(task)


def test_a_bundle_holds_only_known_files(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for name in ("../config.json", "modeling.py"):
        with pytest.raises(SetupError, match="unknown here"):
            unpack_bundle({name: b"{}"}, folder, Settings())
    assert list(tmp_path.rglob("*")) == [folder]
