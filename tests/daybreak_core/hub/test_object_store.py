"""Checks models in object stores, against an in-memory fake. tests/operations uses a real store."""

import os
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants

from daybreak_core.errors import SetupError
from daybreak_core.hub import object_store
from daybreak_core.hub.source import fetch_weights, locate, weight_bytes
from testkit.checkpoints import write_checkpoint
from tests.manifests import flipped, write_manifest

URL = "s3://bucket/tiny"
WEIGHTS = f"{URL}/model.safetensors"
PIECE = 20_000


class Store(MemoryFileSystem):
    """Fakes an object store that can fail. `before_read` is called before each read of the weights."""

    protocol = "s3"
    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]
        self.starts, self.before_read, self.is_away = [], lambda start: None, False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("s3://"))

    def ls(self, path, **options):
        if self.is_away:
            raise ConnectionError("no route")
        return super().ls(path, **options)

    def cat_file(self, path, start=None, end=None):
        if path == WEIGHTS and start is not None:
            self.before_read(start)
            self.starts.append(start)
        return self.store[self._strip_protocol(path)].getvalue()[start:end]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    write_manifest(folder := write_checkpoint("llama", tmp_path_factory.mktemp("tiny")))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def store(files, tmp_path, monkeypatch):
    store = Store()
    store.pipe({f"{URL}/{name}": data for name, data in files.items()})
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: store)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(object_store, "MAX_CHUNK_BYTES", PIECE)
    yield store
    object_store.open_stored.cache_clear()


def start_worker():
    object_store.open_stored.cache_clear()
    (weights,) = fetch_weights(URL)
    return weights


def cut_from(limit):
    def check(start):
        if start >= limit:
            raise ConnectionError("cut")

    return check


def test_a_gateway_fetches_no_weights_and_workers_fetch_them_once(store, files):
    size = len(files["model.safetensors"])
    assert {path.name for path in locate(URL + "/").iterdir()} == files.keys() - {"model.safetensors"}
    assert (weight_bytes(URL), store.starts) == ((size, size), [])
    with ThreadPoolExecutor(4) as threads:
        (weights,) = set(threads.map(lambda _: start_worker(), range(4)))
    assert weights.read_bytes() == files["model.safetensors"]
    assert sorted(store.starts) == list(range(0, size, PIECE))
    assert weight_bytes(URL) == (size, 0)


def test_a_download_goes_on_from_wherever_it_was_cut(store, files):
    size = len(files["model.safetensors"])
    for limit in sorted(random.Random(0).sample(range(0, size, PIECE), 4)):
        store.before_read = cut_from(limit)
        with pytest.raises(SetupError, match=r"Cannot read .*model\.safetensors \(cut\)"):
            start_worker()
        assert not (locate(URL) / "model.safetensors").exists()
        assert weight_bytes(URL) == (size, size - limit)
    store.before_read = cut_from(size)
    assert start_worker().read_bytes() == files["model.safetensors"]
    assert sorted(store.starts) == list(range(0, size, PIECE))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_object_is_refused_by_its_url_until_it_is_mended(store, files, name):
    store.pipe(f"{URL}/{name}", flipped(files[name]))
    with pytest.raises(SetupError, match=f"^{URL}/{name} is damaged"):
        start_worker()
    store.pipe(f"{URL}/{name}", files[name])
    assert start_worker().with_name(name).read_bytes() == files[name]


def test_a_copy_that_was_damaged_here_is_fetched_again(files):
    weights = start_worker()
    weights.write_bytes(flipped(files["model.safetensors"]))
    assert start_worker().read_bytes() == files["model.safetensors"]


def test_a_changed_model_gets_a_new_folder_and_keeps_what_is_the_same(store):
    old = start_worker()
    store.starts.clear()
    store.pipe(f"{URL}/chat_template.jinja", b"new")
    store.rm(f"{URL}/daybreak-manifest.json")
    new = start_worker()
    assert new.with_name("chat_template.jinja").read_bytes() == b"new"
    assert old.with_name("daybreak-manifest.json").exists()
    assert (new.resolve(), store.starts) == (old.resolve(), [])


def test_two_versions_of_an_object_are_never_joined(store, files):
    store.rm(f"{URL}/daybreak-manifest.json")
    changed = flipped(files["model.safetensors"])
    store.before_read = lambda start: start == 2 * PIECE and store.pipe(WEIGHTS, changed)
    with pytest.raises(SetupError, match="changed while it was read"):
        start_worker()


def test_the_copy_serves_while_the_store_is_away(store):
    store.is_away = True
    with pytest.raises(SetupError, match=r"no route.*endpoint"):
        start_worker()
    store.is_away = False
    weights = start_worker()
    store.is_away = True
    assert start_worker() == weights


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/other", "nothing at s3://bucket/other"),
        ("s3://bucket", "no config.json"),
        ("s3://", "must be one of"),
        ("ftp://host/tiny", "must be one of s3://"),
        ("zip::s3://bucket/tiny", "must be one of"),
        ("s3://key:hunter2@bucket/tiny", "no password"),
        ("s3://key:a/hunter2@bucket/tiny", "no password"),
        ("https://hunter2@host/tiny", "no password"),
        ("az://bucket/tiny?sig=hunter2", "no password"),
    ],
)
def test_a_wrong_url_is_explained(url, message):
    with pytest.raises(SetupError, match=message) as refusal:
        locate(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        'Could not connect to "http://me:hunter2@store/bucket?list-type=2"',
        "Invalid endpoint: me:hunter2@store/bucket",
        "403 for 'https://store/bucket?sv=1&sig=hunter2'",
        r"Invalid header value b'hunter2hunter2\n' for https://store/bucket",
    ],
)
@pytest.mark.parametrize("kind", [PermissionError, ValueError])
def test_a_clients_error_is_shown_without_credentials(store, monkeypatch, kind, text):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2hunter2\n")
    monkeypatch.setattr(store, "ls", Mock(side_effect=kind(text)))
    with pytest.raises(SetupError, match=r"[/ ]store/bucket") as refusal:
        locate(URL)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_package_is_named(monkeypatch):
    def lacking(*_, **__):
        raise ImportError

    monkeypatch.setattr(fsspec, "filesystem", lacking)
    with pytest.raises(SetupError, match="pip install gcsfs"):
        locate("gs://bucket/tiny")


def test_an_adapter_beside_the_weights_is_refused(store):
    store.pipe(f"{URL}/adapter_config.json", b"{}")
    with pytest.raises(SetupError, match="PEFT adapter"):
        locate(URL)


def test_the_templates_folder_is_fetched_and_no_other(store):
    store.pipe({f"{URL}/additional_chat_templates/tool_use.jinja": b"tools", f"{URL}/onnx/a.json": b"{}"})
    folder = locate(URL)
    assert (folder / "additional_chat_templates/tool_use.jinja").read_bytes() == b"tools"
    assert not (folder / "onnx").exists()


def test_other_users_cannot_read_the_copy(tmp_path):
    umask = os.umask(0o022)
    try:
        start_worker()
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_a_store_that_stalls_gives_an_error_or_the_copy_on_this_host(store, files, monkeypatch):
    monkeypatch.setattr(object_store, "READ_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("daybreak_core.hub.remote_calls.METADATA_TIMEOUT_SECONDS", 1)
    released = threading.Event()
    try:
        store.before_read = lambda start: start == 3 * PIECE and released.wait(60)
        with pytest.raises(SetupError, match=r"model\.safetensors \(timed out"):
            start_worker()
        store.before_read = lambda start: None
        weights = start_worker()
        assert weights.read_bytes() == files["model.safetensors"]

        monkeypatch.setattr(store, "ls", lambda *_, **__: released.wait(60))
        assert start_worker() == weights
        with pytest.raises(SetupError, match="timed out"):
            locate("s3://bucket/other")
    finally:
        released.set()
