"""Checks revisions, incomplete caches, stalls and file modes, against a mock hub with several commits."""

import json
import os
import shutil
import stat
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.hub.bundle import read_bundle, unpack_bundle
from daybreak_core.hub.source import fetch_weights, locate
from daybreak_core.settings import Settings
from daybreak_engine.runner.model_runner import load_runner
from testkit.checkpoints import write_checkpoint
from testkit.engine import all_logits, make_runner
from tests.daybreak_cli.tools.plan.helpers import as_json
from tests.daybreak_core.hub.test_source import etag

NAME = "owner/tiny"
OLD, NEW = "a" * 40, "b" * 40
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
EXACT = {"backend": "reference", "quantization": "none", "dtype": "float32"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        kind, _, rest = path.partition(NAME)[2].lstrip("/").partition("/")
        revision, _, name = rest.partition("/")
        step = {"tree": "listing", "resolve": self.command}.get(kind, "info")
        hub.requests.append((step, name))
        commit = hub.refs.get(revision or "main", revision)
        if (step, name) == hub.stall and step != "GET":
            hub.released.wait()
        elif not (files := hub.commits.get(commit)):
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif step == "listing":
            tree = [{"type": "file", "path": n, "size": len(x), "oid": etag(x)} for n, x in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif step == "info":
            self.reply(200, json.dumps({"id": NAME, "sha": commit, **hub.access}).encode())
        elif name not in files:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            headers = {"X-Repo-Commit": commit, "ETag": etag(files[name])}
            self.reply(200, files[name], headers, stalls=(step, name) == hub.stall)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None, stalls=False):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if stalls else body)
        if stalls:
            self.server.released.wait()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("commits")
    folders = {
        commit: write_checkpoint("llama", root / commit, seed) for seed, commit in enumerate((OLD, NEW))
    }
    config = json.loads((folders[OLD] / "config.json").read_text())
    (folders[OLD] / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))
    return folders


@pytest.fixture(autouse=True)
def hub(folders, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {
            commit: {path.name: path.read_bytes() for path in folder.iterdir()}
            for commit, folder in folders.items()
        }
        server.refs, server.access = {"main": NEW, "v1": OLD}, {"private": False, "gated": False}
        server.requests, server.stall, server.released = [], None, threading.Event()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        umask = os.umask(0o022)
        yield server
        os.umask(umask)
        server.stall = None
        server.released.set()
        for thread in threading.enumerate():  # A call that timed out retries until it gets an answer.
            if thread.name == "remote-call":
                thread.join(30)
        server.shutdown()


@pytest.fixture
def short_timeouts():
    """Shorten the timeouts. Stalls last until the test ends, so this changes only the test's duration."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
        patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
        patch.setattr("daybreak_core.hub.remote_calls.METADATA_TIMEOUT_SECONDS", 1.5)
        patch.setattr("daybreak_core.hub.download.WEIGHTS_STALL_SECONDS", 1.5)
        yield patch


def without_hanging(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(timeout=45)


def cache_with_another_program(hub, without=()):
    """Cache the model file by file, as transformers does, which leaves no listing in the cache."""
    for name in hub.commits[NEW].keys() - set(without):
        path = huggingface_hub.hf_hub_download(NAME, name)
    return Path(path).parent


@pytest.mark.parametrize("revision", ["v1", OLD])
def test_a_revision_pins_the_config_and_the_weights(folders, tmp_path, caplog, revision):
    fetch_weights(NAME)  # The cache has `main` too.
    settings = Settings(model=NAME, revision=revision, cache_dir=tmp_path / "cache", **EXACT)
    with caplog.at_level("INFO"):
        model = open_model(settings)
    assert model.max_model_len == 512
    assert f"{NAME} at commit {OLD}" in caplog.text

    served, pinned = load_runner(settings, model), make_runner(folders[OLD], **EXACT)
    assert all_logits(served, [1, 2, 3]).equal(all_logits(pinned, [1, 2, 3]))


def test_weights_come_from_the_configs_commit_when_the_branch_moves(hub):
    model = open_model(Settings(model=NAME))
    hub.refs["main"] = OLD
    huggingface_hub.hf_hub_download(NAME, "config.json")
    assert fetch_weights(NAME, model.commit)[0].read_bytes() == hub.commits[NEW]["model.safetensors"]


def test_inspect_and_plan_take_a_revision():
    fetch_weights(NAME, "v1")
    assert as_json("inspect", NAME, "--revision", "v1")["max_positions"] == 512
    with pytest.raises(SetupError, match="only 512 positions"):
        as_json("plan", NAME, "--revision", "v1", "--max-model-len", 600)


def test_a_revision_that_cannot_apply_is_refused(folders):
    for model, revision, message in [
        (str(folders[OLD]), "v1", "a folder or a URL"),
        ("s3://bucket/tiny", "v1", "a folder or a URL"),
        (NAME, "v2", "no branch, tag or commit 'v2'"),
        (NAME, "../../x", "Give the name of a branch"),
    ]:
        with pytest.raises(SetupError, match=message):
            open_model(Settings(model=model, revision=revision))


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", TOOL_TEMPLATE])
def test_a_file_that_the_cache_lacks_is_fetched_at_the_cached_commit(hub, name):
    hub.commits[NEW][TOOL_TEMPLATE] = b"{{ tools }}"
    cache_with_another_program(hub, without=[name])
    hub.refs["main"] = OLD
    folder = locate(NAME)
    assert (folder.name, (folder / name).read_bytes()) == (NEW, hub.commits[NEW][name])
    (folder / name).unlink()  # By this point the cache has a listing.
    assert (locate(NAME) / name).exists()


def test_offline_a_whole_cache_starts_and_an_incomplete_one_is_refused(hub, monkeypatch):
    folder = cache_with_another_program(hub, without=["generation_config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"lacks generation_config\.json.*HF_HUB_OFFLINE"):
        locate(NAME)
    (folder / "generation_config.json").write_text("{}")
    assert fetch_weights(NAME) == [folder / "model.safetensors"]


def test_offline_a_cache_may_lack_files_that_are_never_read(hub, monkeypatch):
    hub.commits[NEW] |= {"trainer_state.json": b"{}", "vocab.json": b"{ }"}
    unread = ["trainer_state.json", "vocab.json"]
    folder = Path(
        huggingface_hub.snapshot_download(NAME, endpoint=constants.ENDPOINT, ignore_patterns=unread)
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    template = (folder / "chat_template.jinja").rename(folder / "aside")
    with pytest.raises(SetupError, match=r"lacks chat_template\.jinja\."):
        locate(NAME)
    template.rename(folder / "chat_template.jinja")
    assert fetch_weights(NAME) == [folder / "model.safetensors"]


def test_offline_a_base_model_needs_no_template(hub, monkeypatch):
    del hub.commits[NEW]["chat_template.jinja"]
    folder = cache_with_another_program(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_weights(NAME) == [folder / "model.safetensors"]


def test_a_stale_index_on_the_hub_gets_a_remedy_that_a_user_can_apply(hub):
    hub.commits[NEW]["model.safetensors.index.json"] = b'{"weight_map": {"a": "gone.safetensors"}}'
    with pytest.raises(SetupError, match=r"lacks gone\.safetensors.*--revision.*--local-dir"):
        fetch_weights(NAME)


def test_a_model_that_has_no_template_or_generation_config_starts_from_the_cache(hub):
    del hub.commits[NEW]["generation_config.json"], hub.commits[NEW]["chat_template.jinja"]
    weights = fetch_weights(NAME)
    hub.requests.clear()
    assert (fetch_weights(NAME), hub.requests) == (weights, [])


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_adapter_beside_the_weights_is_refused(hub, is_cached):
    if is_cached:
        cache_with_another_program(hub)
    hub.commits[NEW] |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    with pytest.raises(SetupError, match=r"PEFT adapter.*merge_and_unload"):
        open_model(Settings(model=NAME))


@pytest.mark.parametrize(
    "stall",
    [
        ("info", ""),
        ("listing", ""),
        ("HEAD", "tokenizer.json"),
        ("HEAD", "model.safetensors"),
        pytest.param(("GET", "model.safetensors"), marks=pytest.mark.long),
    ],
    ids=" ".join,
)
def test_a_hub_that_stalls_gives_an_error_and_a_later_start_recovers(hub, short_timeouts, stall):
    hub.stall = stall
    with pytest.raises(SetupError, match=r"timed out.*Check the network"):
        without_hanging(fetch_weights, NAME)
    hub.stall = None
    short_timeouts.undo()
    assert fetch_weights(NAME)[0].read_bytes() == hub.commits[NEW]["model.safetensors"]


@pytest.mark.long
@pytest.mark.parametrize("stall", [("listing", ""), ("HEAD", "tokenizer.json")], ids=" ".join)
def test_a_stall_ends_under_the_default_timeouts(hub, monkeypatch, stall):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    hub.stall = stall
    with pytest.raises(SetupError, match="timed out"):
        without_hanging(locate, NAME)


def test_a_hub_that_stalls_is_waited_for_once_if_the_cache_is_whole(hub, short_timeouts):
    folder = cache_with_another_program(hub)
    hub.stall = ("listing", "")
    assert without_hanging(fetch_weights, NAME) == fetch_weights(NAME) == [folder / "model.safetensors"]
    assert hub.requests.count(hub.stall) == 1


def modes_under(root):
    return {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))}


@pytest.mark.parametrize(
    ("access", "modes"),
    [({"private": True}, {0o600, 0o700}), ({"gated": "manual"}, {0o600, 0o700}), ({}, {0o644, 0o755})],
    ids=["private", "gated", "public"],
)
def test_only_a_public_model_is_left_readable_by_other_users(hub, access, modes):
    hub.access |= access
    snapshot = fetch_weights(NAME)[0].parent
    assert modes_under(snapshot) | modes_under(snapshot.parents[1] / "blobs") == modes
    assert stat.S_IMODE(snapshot.parents[1].stat().st_mode) == max(modes)


def test_what_another_program_cached_of_a_gated_model_keeps_its_modes(hub):
    hub.access["gated"] = "manual"
    entry = cache_with_another_program(hub, without=["model.safetensors"]).parents[1]
    theirs = {path: path.stat().st_mode for path in (entry, *entry.rglob("*"))}
    assert stat.S_IMODE(fetch_weights(NAME)[0].stat().st_mode) == 0o600
    assert {path: path.stat().st_mode for path in theirs} == theirs


def test_a_bundle_carries_every_tokenizer_file_into_private_files(hub, tmp_path):
    extra = {TOOL_TEMPLATE: b"{{ tools }}", "added_tokens.json": b"{}", "special_tokens_map.json": b"{}"}
    hub.commits[OLD] |= extra
    settings = Settings(model=NAME, revision="v1")
    (folder := tmp_path / "unpacked").mkdir(0o700)
    unpacked = unpack_bundle(read_bundle(settings, open_model(settings)), folder, settings)
    assert {name: (folder / name).read_bytes() for name in extra} == extra
    assert modes_under(folder) == {0o600, 0o700}
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert open_model(unpacked).max_model_len == 512
