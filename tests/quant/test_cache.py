import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from daybreak_core.errors import SetupError
from quant.cache import WeightCache

TENSORS = {"odd": torch.arange(5, dtype=torch.int8), "large": torch.arange(1_500_000).view(3, -1).bfloat16()}


class Maker:
    calls = 0

    def __call__(self):
        self.calls += 1
        return TENSORS.items()


def assert_whole(tensors):
    assert tensors.keys() == TENSORS.keys()
    assert all(
        torch.equal(tensors[name], TENSORS[name]) and tensors[name].data_ptr() % 64 == 0 for name in TENSORS
    )


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))}


def test_packed_weights_are_private(tmp_path, open_umask):
    WeightCache(tmp_path / "new" / "cache").get("recipe", Maker())
    assert modes(tmp_path / "new") == {0o700, 0o600}


def test_weights_that_another_user_packed_are_refused_with_the_remedy():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        WeightCache(folder := Path(name) / "cache").get("recipe", Maker())
        if user == 0:
            os.seteuid(1000)
        else:
            folder.chmod(0)
        try:
            with pytest.raises(SetupError, match=rf"cache belongs to user {user}.*--prepare-only.*chown -R"):
                WeightCache(folder).get("recipe", Maker())
        finally:
            os.seteuid(user)
            folder.chmod(0o700)


@pytest.mark.parametrize("is_default", [True, False])
def test_a_cache_that_was_left_open_is_closed_and_used(tmp_path, monkeypatch, is_default):
    if is_default:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    WeightCache(folder := tmp_path / "daybreak").get("recipe", make := Maker())
    (progress := folder / "quantize" / "run").mkdir(parents=True)
    (progress / "notes.json").touch()
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert_whole(WeightCache(folder).get("recipe", make))
    assert make.calls == 1 and modes(folder / "weights") == modes(folder / "quantize") == {0o700, 0o600}
    assert folder.stat().st_mode & 0o777 == (0o700 if is_default else 0o755)


def test_workers_that_start_together_make_it_once(tmp_path):
    make = Maker()
    with ThreadPoolExecutor(4) as threads:
        for tensors in threads.map(lambda _: WeightCache(tmp_path).get("recipe", make), range(4)):
            assert_whole(tensors)
    assert make.calls == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:1000] + b"\xff" + data[1001:],
        lambda data: data[:-28] + struct.pack("<Q", 3) + data[-20:],
        lambda data: data[:-12] + struct.pack("<I", 99) + data[-8:],
    ],
    ids=["empty", "cut", "flipped", "index length", "another version"],
)
def test_a_bad_entry_is_made_again(tmp_path, damage):
    make = Maker()
    WeightCache(tmp_path).get("recipe", make)
    (path,) = tmp_path.rglob("*.pack")
    path.write_bytes(damage(path.read_bytes()))
    assert_whole(WeightCache(tmp_path).get("recipe", make))
    assert make.calls == 2


def test_a_cache_folder_that_cannot_be_made_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="--cache-dir"):
        WeightCache(tmp_path / "file").get("recipe", Maker())
