"""Checks the verification of a model's files against its manifest."""

import json
import os
import shutil

import pytest
from huggingface_hub import constants

from daybreak_core.errors import SetupError
from daybreak_core.hub import hashes
from daybreak_core.hub.manifest import MANIFEST
from daybreak_core.hub.source import fetch_weights, locate
from tests.manifests import flipped, write_manifest


@pytest.fixture
def folder(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    write_manifest(folder := shutil.copytree(checkpoint("llama"), tmp_path / "tiny"))
    return folder


def test_a_gateway_checks_the_small_files_and_a_worker_the_weights_too(folder):
    (weights,) = fetch_weights(str(folder))
    weights.write_bytes(flipped(weights.read_bytes()))
    assert locate(str(folder)) == folder
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged: its SHA-256"):
        fetch_weights(str(folder))
    with (folder / "tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(SetupError, match=r"tokenizer\.json is damaged"):
        locate(str(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"tokenizer\.json, which .* lists"):
        locate(str(folder))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("{", "is damaged"),
        ("[]", "is damaged"),
        ({"version": 1, "sha256": {}}, "is damaged"),
        ({"version": 1, "sha256": {"config.json": 1}}, "is damaged"),
        ({"version": 1, "sha256": {"../config.json": "0"}}, "is damaged"),
        ({"version": 2}, "newer Daybreak"),
        ({"version": 1, "sha256": {"LICENSE": "0"}}, r"model\.safetensors is not listed"),
    ],
)
def test_a_manifest_that_cannot_vouch_for_the_weights_is_refused(folder, manifest, message):
    (folder / MANIFEST).write_text(manifest if isinstance(manifest, str) else json.dumps(manifest))
    with pytest.raises(SetupError, match=message):
        fetch_weights(str(folder))


def test_a_manifest_that_was_written_again_may_list_the_one_before(folder):
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["sha256"][MANIFEST] = hashes.sha256_of(folder / MANIFEST)
    (folder / MANIFEST).write_text(json.dumps(manifest))
    assert fetch_weights(str(folder)) == [folder / "model.safetensors"]


def test_a_large_file_is_read_again_only_once_it_is_touched(folder, monkeypatch):
    weights, reads, read = folder / "model.safetensors", [], hashes._hash_file
    monkeypatch.setattr(hashes, "MIN_CACHED_BYTES", weights.stat().st_size)
    monkeypatch.setattr(hashes, "_hash_file", lambda path: reads.append(path) or read(path))
    for _ in range(2):
        fetch_weights(str(folder))
        hashes._cached_sha256.cache_clear()  # As in another process.
    assert reads.count(weights) == 1

    before = weights.stat()
    weights.write_bytes(flipped(weights.read_bytes()))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SetupError, match="is damaged"):
        fetch_weights(str(folder))
