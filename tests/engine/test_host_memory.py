"""The weights and every default KV pool on a host fit its memory."""

import gc

import pytest

from engine.capacity import plan_capacity
from engine.runner import load_runner
from families.registry import open_model
from mesh.errors import SetupError
from mesh.settings import Settings

MIB, GIB = 2**20, 2**30


@pytest.fixture
def host(monkeypatch):
    """Sets the memory, and whether a cgroup is what limits it."""

    def set_memory(size, is_limited=False):
        monkeypatch.setattr("engine.capacity.memory_limit", lambda: int(size))
        monkeypatch.setattr("engine.capacity.has_memory_limit", lambda: is_limited, raising=False)

    return set_memory


def pool_gib(settings, **sizes):
    return plan_capacity(settings, None, MIB, 0, 1000, **sizes).pages / 1024


def test_the_three_workers_of_the_compose_example_fit_8_gib(host):
    host(8 * GIB)
    assert 3 * pool_gib(Settings(role="decode")) == pytest.approx(4.8, abs=0.01)


def test_pools_share_what_the_weights_and_tiers_leave(host, tmp_path):
    host(16 * GIB)
    weights = {"weight_bytes": 6 * GIB}
    assert pool_gib(Settings(), **weights) == 0.4 * 10 / 2
    assert pool_gib(Settings(kv_offloading_size=2, kv_dir=tmp_path), **weights) == 0.4 * (10 - 2 * 2 - 1) / 2
    assert pool_gib(Settings(tensor_parallel_size=2), weight_bytes=3 * GIB) == 0.4 * 10 / 4
    assert pool_gib(Settings(data_parallel_size=2), **weights) == 0.4 * 10 / 4
    host(16 * GIB, is_limited=True)
    assert pool_gib(Settings(role="decode"), **weights) == 0.4 * 10
    with pytest.raises(SetupError, match="No memory is left for the KV pool"):
        pool_gib(Settings(), weight_bytes=16 * GIB)


def test_workers_that_start_separately_fit_together_and_a_restart_gets_its_room_back(
    checkpoint, tmp_path, host
):
    settings = Settings(model=str(checkpoint("llama")), role="decode", device="cpu", cache_dir=tmp_path)
    model = open_model(settings)

    def start():
        return load_runner(settings, model)

    def pool_bytes(runner):
        return runner.num_pages * runner.block_bytes

    block = start().block_bytes
    gc.collect()
    weights = sum(path.stat().st_size for path in tmp_path.rglob("*.pack"))
    host(memory := weights + 400 * block, is_limited=True)
    runners = [start() for _ in range(5)]
    assert weights + sum(map(pool_bytes, runners)) < memory
    pages = [runner.num_pages for runner in runners]
    assert pages == pytest.approx([160, 80, 40, 20, 10], rel=0.1)
    runners.clear()
    gc.collect()
    assert start().num_pages == pages[0]
