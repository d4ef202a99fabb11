import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mesh.errors import SetupError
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
