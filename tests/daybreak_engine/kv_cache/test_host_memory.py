"""The weights and every default KV pool on a host fit its memory."""

import contextlib
import json
import subprocess
import sys

import pytest

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.kv_cache.capacity import plan_capacity

MIB, GIB = 2**20, 2**30


@pytest.fixture
def host(monkeypatch):
    """Return a function that sets the host's memory, and whether a cgroup limits it."""

    def set_memory(size, is_limited=False):
        monkeypatch.setattr("daybreak_engine.kv_cache.capacity.memory_limit", lambda: int(size))
        monkeypatch.setattr(
            "daybreak_engine.kv_cache.capacity.has_memory_limit", lambda: is_limited, raising=False
        )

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


# Prints the bytes of a worker's pool in a cgroup of 8 MiB, and holds it until its input closes.
WORKER = """
import pathlib, sys
from daybreak_engine.kv_cache import capacity
from daybreak_engine.runner.model_runner import load_runner
from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings

capacity.memory_limit, capacity.has_memory_limit = lambda: 8 << 20, lambda: True
settings = Settings(model=sys.argv[1], role="decode", device="cpu", cache_dir=pathlib.Path(sys.argv[2]))
runner = load_runner(settings, open_model(settings))
print(runner.num_pages * runner.block_bytes, flush=True)
sys.stdin.read()
"""


def test_workers_that_start_together_fit_and_a_killed_one_frees_its_room(checkpoint, tmp_path):
    with contextlib.ExitStack() as stack:

        def start():
            command = [sys.executable, "-c", WORKER, checkpoint("llama"), tmp_path]
            return stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )

        workers = [start() for _ in range(3)]
        pools = {int(worker.stdout.readline()): worker for worker in workers}
        spare = 8 * MIB - sum(path.stat().st_size for path in tmp_path.rglob("*.pack"))
        # Each worker takes half of what the others' pools and samplers leave. A sampler has 8 bytes for each
        # token of the vocabulary, in 64 rows and one for padding.
        sampler = 65 * 8 * json.loads((checkpoint("llama") / "config.json").read_text())["vocab_size"]
        expected = [0.1 * spare - 0.75 * sampler, 0.2 * spare - 0.5 * sampler, 0.4 * spare]
        assert sorted(pools) == pytest.approx(expected, rel=0.03)
        pools[max(pools)].kill()
        pools[max(pools)].wait()
        left = 0.8 * spare - sum(expected[:2]) - 2 * sampler
        assert int(start().stdout.readline()) == pytest.approx(left / 2, rel=0.03)


def test_the_claims_of_others_never_keep_a_worker_from_starting(host):
    host(8 * GIB)
    assert pool_gib(Settings(), claimed_by_others=100 * GIB) == 8 / 64
