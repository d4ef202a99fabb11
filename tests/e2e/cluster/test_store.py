"""Tests the KV cache tiers and store nodes that `daybreak serve` starts."""

import subprocess
import sys

import pytest

from benchmarks.kv_cache import replicas, tiers
from testkit.mesh.processes import daybreak


@pytest.mark.long
@pytest.mark.parametrize("family", ["granitemoe", "kimi_linear"])
def test_every_tier_gives_the_same_tokens(checkpoint, cache, tmp_path, family):
    timings = tiers.measure(checkpoint(family), 700, tmp_path, *cache)
    assert len({(*timing.token_ids, *timing.logprobs) for timing in timings.values()}) == 1
    assert len(set(timings["Cold"].logprobs)) == 16


@pytest.mark.long
def test_a_hybrid_models_state_is_restored_from_host_memory_bit_for_bit(start_mesh, checkpoint):
    flags = ("--prefill", 0, "--max-model-len", 320, "--max-num-seqs", 1, "--kv-offloading-size", 0.5)
    with start_mesh(checkpoint("kimi_linear"), *flags) as mesh:
        prompts = [[(n + 1) * token % 250 for token in range(300)] for n in (*range(30), 0)]
        cold, *_, warm = [mesh.complete(prompt, temperature=0, logprobs=1) for prompt in prompts]
        assert cold["choices"] == warm["choices"]
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 288
        assert mesh.total("kv_hits_memory") == 9 + 1


@pytest.mark.long
def test_a_killed_node_loses_no_hit_and_a_new_one_takes_its_share(checkpoint, cache, tmp_path):
    result = replicas.measure(checkpoint("llama"), tmp_path, 30, *cache)
    assert (result.hits_after_kill, result.moved_between_old) == (result.blocks, 0)
    assert 0.19 < result.moved_share < 0.31  # Six standard deviations.


def test_a_store_node_imports_no_torch():
    check = "import sys, daybreak_cli.launcher.startup, kvstore.service; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--kv-disk-bytes 1G", "Add that"),
        ("--kv-store-memory-bytes 1G", "Add --kv-dir"),
        ("--kv-dir kv --kv-disk-bytes 64", "such as 64G"),
        ("--kv-offloading-size 500000", "Lower"),
    ],
)
def test_an_implausible_budget_is_refused(flags, remedy, tmp_path):
    result = daybreak("serve", *flags.split(), "--port", 0, "--grpc-port", 0, cwd=tmp_path)
    assert result.returncode and remedy in result.stderr
