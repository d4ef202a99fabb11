"""Tests serving weights that were packed ahead on another host, from a read-only folder."""

import os
import shutil

import pytest

from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.weights.loader import load_model
from daybreak_engine.weights.prepack import prepare_weights
from quant.checkpoint import Checkpoint
from tests.manifests import flipped, write_manifest


@pytest.fixture
def load(checkpoint, tmp_path, monkeypatch):
    write_manifest(folder := shutil.copytree(checkpoint("idefics3"), tmp_path / "there" / "model"))
    settings = Settings(model=str(folder), cache_dir=tmp_path / "there" / "packed")
    prepare_weights(settings, open_model(settings))
    shutil.copytree(tmp_path / "there", tmp_path / "here")
    # Root may write whatever the permissions are.
    monkeypatch.setattr(os, "access", lambda _, mode, **__: mode != os.W_OK)

    def load(part="text", **flags):
        settings = Settings(model=str(tmp_path / "here/model"), cache_dir=tmp_path / "here/packed", **flags)
        return load_model(settings, open_model(settings), part)

    return load


def test_a_start_reads_no_tensor_of_the_checkpoint(load, monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda _, name, *__: pytest.fail(f"{name} was read."))
    assert load("text").fingerprint == load("vision").fingerprint


def test_without_a_manifest_the_checkpoint_is_known_by_its_content(load, tmp_path):
    expected = load().fingerprint
    (tmp_path / "here/model/daybreak-manifest.json").unlink()
    assert load().fingerprint == expected


def test_what_is_missing_or_damaged_is_refused_by_name(load, tmp_path):
    with pytest.raises(SetupError, match=r"\.pack is missing.*--prepare-only"):
        load(quantization="w4a16")
    largest = max((tmp_path / "here/packed").rglob("*.pack"), key=os.path.getsize)
    data = largest.read_bytes()
    largest.write_bytes(flipped(data[:1000]) + data[1000:])
    with pytest.raises(SetupError, match=f"{largest.name} is damaged"):
        load("text"), load("vision")
