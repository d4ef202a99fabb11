"""Tests --latent-pool-dir: outputs are unchanged, steps read little, and no file is left behind."""

import errno
import mmap
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.numpy import load_file, save_file

from daybreak_core.architectures.state import PagedState, StateLayout
from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_engine.kv_cache.capacity import plan_capacity
from daybreak_engine.kv_cache.mapped_pools import MappedPools
from daybreak_engine.kv_cache.pools import StatePools
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import all_logits, make_engine, make_runner, random_tokens
from testkit.page_cache import MappedFile

GIB, SMALL = 1 << 30, {"kv_cache_memory_bytes": 32 << 20}
ONE_DENSE_LAYER = {"hf_overrides": {"text_config": {"dsa_config": {"dsa_layers": [4, 9]}}}}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("kimi_k31", {}),
        ("kimi_k31", {"kv_cache_dtype": "int8"}),
        pytest.param("glm5_next", {}, marks=pytest.mark.long),
        pytest.param("deepseek_v32", {"dtype": "float32"}, marks=pytest.mark.long),
    ],
)
def test_replies_and_blocks_are_the_same_bits(checkpoint, tmp_path, family, options):
    request = EngineCoreRequest(random_tokens(150), SamplingParams(12, temperature=1.0, logprobs=2))
    plain, mapped = (
        make_engine(checkpoint(family), **SMALL, **options, latent_pool_dir=folder)
        for folder in (None, tmp_path)
    )
    (expected,), (cold,) = plain.generate([request]), mapped.generate([request])
    MappedFile(tmp_path).evict()
    (warm,) = mapped.generate([request])
    assert warm.cached_tokens and cold.logprobs == warm.logprobs == expected.logprobs
    assert mapped.runner.fingerprint == plain.runner.fingerprint
    assert mapped.runner.kv.read_block(1, 0, 32) == plain.runner.kv.read_block(1, 0, 32)


@pytest.mark.parametrize("int8", [False, True])
def test_any_part_of_a_block_goes_through_the_file_unchanged(tmp_path, int8):
    layout = StateLayout(
        (
            PagedState("0.latents", 1, 21, is_selected=True),
            PagedState("0.extra_keys", 1, 6, stays_float=True, is_selected=True),
            PagedState("0.index_keys", 1, 8, is_key=True, stays_float=True),
            PagedState("1.latents", 1, 21),
            PagedState("2.latents", 1, 21, is_selected=True),
        )
    )
    layout = layout.in_int8() if int8 else layout
    plain = StatePools(layout, torch.bfloat16, 1, 0)
    mapped = MappedPools(layout, torch.bfloat16, 2, 0, tmp_path)
    for values in plain.tensors.values():
        values.random_(100)
    for tokens in range(1, 33):
        mapped.write_block(1, 0, data := plain.read_block(0, 0, tokens))
        assert mapped.read_block(1, 0, tokens) == data
    assert all(torch.equal(mapped.tensors[name][1], values[0]) for name, values in plain.tensors.items())
    assert not any(mapped.read_block(0, 0, 32))


def test_a_dense_layer_stays_in_memory_and_the_file_is_reserved_but_unnamed(checkpoint, tmp_path):
    model, folder = shutil.copytree(checkpoint("kimi_k31"), tmp_path / "model"), tmp_path / "latents"
    tensors = load_file(model / "model.safetensors")
    kept = {name: x for name, x in tensors.items() if "layers.7.self_attn.indexer" not in name}
    save_file(kept, model / "model.safetensors")
    plain, mapped = (
        make_runner(model, **SMALL, **ONE_DENSE_LAYER, latent_pool_dir=f) for f in (None, folder)
    )
    assert torch.equal(all_logits(mapped, random_tokens(80)), all_logits(plain, random_tokens(80)))
    file, two_layers = MappedFile(folder), mapped.num_pages * 32 * 2 * (256 + 64) * 2
    assert two_layers <= min(file.size, file.reserved_bytes) < two_layers + mmap.PAGESIZE
    assert not list(folder.iterdir())


def test_a_decode_step_reads_only_the_pages_of_its_selected_rows(checkpoint, tmp_path):
    runner = make_runner(checkpoint("kimi_k31", long=True), **SMALL, latent_pool_dir=tmp_path, threads=1)
    tokens, file = random_tokens(2048), MappedFile(tmp_path)
    expected = all_logits(runner, tokens)[-1]
    all_logits(runner, tokens[:-1])
    file.evict()
    if file.resident_bytes():
        pytest.skip("This file system keeps its files in memory.")
    assert torch.equal(all_logits(runner, tokens, first=len(tokens) - 1)[0], expected)
    # The 64 selected rows and the new one, of which a sixth lie across two pages. The context has 320.
    assert 0 < file.resident_bytes() <= 90 * mmap.PAGESIZE


def test_only_what_stays_in_memory_is_bounded_by_it(monkeypatch, tmp_path):
    def pool_gib(disk_gib, longest_gib=100, **options):
        """A tenth of each page stays in memory."""
        monkeypatch.setattr("daybreak_engine.kv_cache.capacity.free_bytes", lambda _: disk_gib * GIB)
        settings = Settings(role="decode", latent_pool_dir=tmp_path, **options)
        return plan_capacity(settings, None, 10 << 20, 0, longest_gib * 1024 // 10, 9 << 20).pages * 10 / 1024

    monkeypatch.setattr("daybreak_engine.kv_cache.capacity.memory_limit", lambda: 50 * GIB)
    monkeypatch.setattr("daybreak_engine.kv_cache.capacity.has_memory_limit", lambda: True)
    assert pool_gib(1000) == 100  # The longest context.
    assert pool_gib(1000, longest_gib=500) == 200  # 40% of the memory.
    assert pool_gib(90) == 50  # Half of the disk.
    assert pool_gib(1000, kv_cache_memory_bytes=400 * GIB) == 400
    with pytest.raises(SetupError, match="besides the latent file"):
        pool_gib(1000, kv_cache_memory_bytes=600 * GIB)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("kimi_k3", {}, "is for models with sparse attention"),
        ("llama", {}, "is for models with sparse attention"),
        ("kimi_k31", {"backend": "reference"}, "not for the reference backend"),
        ("kimi_k31", {"device": "cuda"}, "not for --device cuda"),
        ("kimi_k31", {"device": "npu"}, "not for --device npu"),
    ],
)
def test_it_is_refused_where_it_would_not_help(checkpoint, tmp_path, family, options, message):
    with pytest.raises(SetupError, match=f"--latent-pool-dir .*{message}"):
        make_runner(checkpoint(family), latent_pool_dir=tmp_path, **options)


def fill_up(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("name", "stand_in", "message"),
    [
        ("shutil.disk_usage", lambda _: SimpleNamespace(free=1000), "which has 1000 free"),
        ("os.posix_fallocate", fill_up, "No space left on device"),
        (
            "psutil.disk_partitions",
            lambda all: [SimpleNamespace(mountpoint="/", fstype="btrfs")],
            "is on btrfs",
        ),
    ],
)
def test_a_disk_that_could_fail_a_write_is_refused_at_the_start(
    checkpoint, tmp_path, monkeypatch, name, stand_in, message
):
    monkeypatch.setattr(name, stand_in)
    with pytest.raises(SetupError, match=message):
        make_runner(checkpoint("kimi_k31"), **SMALL, latent_pool_dir=tmp_path)
