"""Checks how a model is found, in folders and on a small mock hub."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from daybreak_core.architectures import memory_estimate as resources
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.hub.manifest import MANIFEST
from daybreak_core.hub.source import fetch_weights, locate, weight_bytes
from daybreak_core.settings import Settings
from testkit.checkpoints import write_checkpoint
from tests.manifests import flipped, write_manifest

COMMIT, NEWER_COMMIT = "c0ffee".ljust(40, "0"), "decaf".ljust(40, "0")
NAME = "owner/tiny"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.requests.append((self.command, path))
        name = file_at(path)
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif NAME not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif NEWER_COMMIT in path:
            self.reply(404, b"")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            commit = COMMIT if COMMIT in path else self.server.newest
            self.reply(200, json.dumps({"id": NAME, "sha": commit}).encode())
        elif self.server.gated:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": etag(files[name])})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def file_at(path):
    return path.partition("/resolve/")[2].partition("/")[2]


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint("llama", tmp_path / "tiny")


@pytest.fixture(autouse=True)
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.requests, server.gated, server.token, server.newest = [], False, None, COMMIT
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def downloads(hub):
    return {file_at(path) for _, path in hub.requests if "/resolve/" in path}


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(
        ["onnx/config.json", "consolidated.safetensors", "pytorch_model.bin", "m.py"], b"x"
    )
    snapshot = locate(NAME)
    assert downloads(hub) == needed - {"model.safetensors"}
    size = len(hub.files["model.safetensors"])
    assert weight_bytes(NAME) == (size, size)
    fetch_weights(NAME)
    assert downloads(hub) == needed

    hub.requests.clear()
    fetch_weights(NAME)
    assert (locate(NAME), weight_bytes(NAME), hub.requests) == (snapshot, (size, 0), [])


def test_a_mirror_that_describes_a_newer_commit_than_it_holds_serves_the_one_it_has(hub):
    hub.newest = NEWER_COMMIT
    (weights,) = fetch_weights(NAME)
    assert (weights.parent.name, weights.read_bytes()) == (COMMIT, hub.files["model.safetensors"])


def test_a_listing_that_fails_midway_leaves_no_file_out(hub, monkeypatch):
    serve = HubHandler.do_GET

    def refuse_listings_after_the_config(handler):
        if handler.path.startswith("/api/") and "config.json" in downloads(hub):
            handler.reply(400, b"")
        else:
            serve(handler)

    monkeypatch.setattr(HubHandler, "do_GET", refuse_listings_after_the_config)
    assert (locate(NAME) / "tokenizer.json").exists()


def test_a_tiktoken_vocabulary_is_downloaded_and_makes_a_model_whole(hub):
    hub.files["tiktoken.model"] = hub.files.pop("tokenizer.json")
    fetch_weights(NAME)
    hub.requests.clear()
    assert (locate(NAME) / "tiktoken.model").exists()
    assert hub.requests == []


def test_shards_are_those_of_the_index(hub):
    weights = hub.files.pop("model.safetensors")
    hub.files |= dict.fromkeys(
        ["part-1.safetensors", "part-2.safetensors", "consolidated.safetensors"], weights
    )
    index = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    fetch_weights(NAME)
    assert {name for name in downloads(hub) if name.endswith(".safetensors")} == set(
        index["weight_map"].values()
    )


def test_with_no_network_a_cached_config_still_serves_a_gateway(hub):
    snapshot = locate(NAME)
    hub.shutdown()
    hub.server_close()
    assert locate(NAME) == snapshot
    for name in (NAME, "owner/other"):
        with pytest.raises(SetupError, match="Check the network"):
            fetch_weights(name)


def test_hub_refusals_are_explained(hub):
    with pytest.raises(SetupError, match=r"neither a folder.*spelling"):
        locate("owner/absent")
    hub.gated = True
    with pytest.raises(SetupError, match=r"gated.*HF_TOKEN"):
        locate(NAME)


def test_a_mirrors_password_is_not_shown(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("://", "://me:hunter2@"))
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match=r"from http://127\.0\.0\.1:\d+ failed"):
        locate(NAME)


def test_the_hubs_variables_are_honoured(hub, tmp_path):
    """The hub's library reads its variables on import, so each attempt runs in a new process."""

    def fetch(**variables):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        own = {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": constants.ENDPOINT, "NO_PROXY": "127.0.0.1"}
        code = f"from daybreak_core.hub.source import fetch_weights; print(*fetch_weights({NAME!r}))"
        hub.requests.clear()
        return subprocess.run(
            [sys.executable, "-c", code], env=inherited | own | variables, capture_output=True, text=True
        )

    hub.token = "hf_secret"
    assert "HF_HUB_OFFLINE is set" in fetch(HF_HUB_OFFLINE="1", HF_TOKEN=hub.token).stderr
    assert hub.requests == []
    assert "set HF_TOKEN" in fetch().stderr
    weights = fetch(HF_TOKEN=hub.token).stdout
    assert weights.startswith(str(tmp_path / "home"))
    assert downloads(hub) == set(hub.files)
    assert (fetch(HF_HUB_OFFLINE="1").stdout, hub.requests) == (weights, [])


def test_a_download_is_checked_against_its_manifest(hub, folder):
    hub.files[MANIFEST] = write_manifest(folder).read_bytes()
    (weights,) = fetch_weights(NAME)
    weights.write_bytes(flipped(weights.read_bytes()))
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged: its SHA-256") as refusal:
        fetch_weights(NAME)
    # The message must name the blob, or the hub's library would link the damaged one again.
    os.unlink(re.search(r"Delete (\S+)", str(refusal.value))[1])
    assert fetch_weights(NAME)[0].read_bytes() == hub.files["model.safetensors"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["tiny-Q4_0.gguf"], "GGUF"),
        (["config.json", "pytorch_model.bin"], "no safetensors"),
        ([], "no config"),
    ],
)
def test_other_formats_are_refused_before_any_download(hub, tmp_path, files, message):
    hub.files = dict.fromkeys(files, b"{}")
    (tmp_path / "local").mkdir()
    for name in files:
        (tmp_path / "local" / name).write_text("{}")
    for model in (NAME, str(tmp_path / "local")):
        with pytest.raises(SetupError, match=message):
            fetch_weights(model)
    assert not downloads(hub)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("./tinny", "no folder"),
        ("{folder}x", "no folder"),
        ("a/b/c", "no folder"),
        ("x" * 5000, "no folder"),
        ("tiny.GGUF", "GGUF"),
        ("{folder}/model.safetensors", "is a file"),
        ("https://huggingface.co/owner/tiny/tree/main", "Try owner/tiny"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, folder, model, message):
    with pytest.raises(SetupError, match=message):
        locate(model.format(folder=folder))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_weights_are_named(folder, damage, message):
    weights = folder / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(SetupError, match=f"model.safetensors.*{message}"):
        fetch_weights(str(folder))


@pytest.mark.parametrize(("shard", "message"), [("two.safetensors", "lacks two"), ("../x", "beside it")])
def test_an_index_must_name_files_beside_it(folder, shard, message):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(SetupError, match=message):
        fetch_weights(str(folder))


def test_memory_and_disk_are_checked_before_the_weights_come(hub, tmp_path, monkeypatch):
    def check(**flags):
        settings = Settings(model=NAME, device="cpu", cache_dir=tmp_path / "not" / "yet", **flags)
        resources.check_resources(settings, open_model(settings))

    stored = len(hub.files["model.safetensors"])  # float32, so int8 takes a quarter.
    monkeypatch.setattr(resources, "memory_limit", lambda: stored // 3)
    check()
    with pytest.raises(SetupError, match=r"memory.*--quantization"):
        check(quantization="none")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=stored))
    with pytest.raises(SetupError, match=r"disk.*HF_HOME"):
        check()
    assert "model.safetensors" not in downloads(hub)
