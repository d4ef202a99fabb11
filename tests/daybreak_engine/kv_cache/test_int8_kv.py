"""An int8 KV cache is close to a float one, half its size, and as exact from run to run."""

import numpy as np
import pytest
import torch

from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.architectures.state import PagedState, StateLayout
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend
from daybreak_engine.kv_cache.pools import StatePools
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe import CASES, run_cases
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import all_logits, make_engine, make_runner, random_tokens

CPU, INT8 = torch.device("cpu"), {"kv_cache_dtype": "int8"}
EXACT = {"quantization": "none", "dtype": "float32"}
QUICK = ("granitemoe", "kimi_k31")
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in FAMILIES]


@pytest.mark.parametrize("is_key", [False, True])
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_a_value_is_within_half_a_step_of_its_own_token_and_head(instruction_set, is_key):
    torch.manual_seed(0)
    x = torch.randn(32, 3, 42) * 10.0 ** torch.randint(-20, 20, (32, 3, 1))
    # A row of zeros, and rounding ties.
    x[0], x[1] = 0, torch.arange(42) + 86.5 - 0.5 * (torch.arange(42) == 41)
    layout, rows = StateLayout((PagedState("x", 3, 42, is_key),)).in_int8(), torch.arange(33).int()
    stored = []
    for ops in (CpuBackend(2, instruction_set), Backend(CPU)):
        pools = StatePools(layout, torch.bfloat16, 1, 0)
        batch = ForwardBatch(
            rows[:32], rows[:32], rows[::32].clone(), rows[None, :1], rows[:1], pools.tensors
        )
        ops.reshape_and_cache(x.flatten(1), pages := batch.pages("x"), batch)
        errors = (pages.codes * pages.scales)[0].transpose(0, 1) - x
        assert (errors.abs() <= x.abs().amax(-1, keepdim=True) / 253).all()
        stored.append(pools.read_block(0, 0, 32))
    assert stored[0] == stored[1]


def test_the_probes_cases_pass_on_int8_pages():
    numerics = Numerics("none", torch.float32, torch.float32, int8_kv=True)
    names = (
        "hadamard",
        "reshape_and_cache",
        "paged_attention",
        "latent_attention",
        "indexed_attention",
        "pools",
    )
    results = run_cases(CpuBackend(1), numerics, [case for case in CASES if case.operator in names])
    assert not [(case.operator, result.fault) for case, _, result in results if result.fault]


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_logits_stay_close_to_those_of_a_float_cache(checkpoint, family):
    folder, tokens = checkpoint(family, real_heads=True), random_tokens(100)
    exact, rounded, reference = (
        all_logits(make_runner(folder, **EXACT, **options), tokens)
        for options in ({}, INT8, INT8 | {"backend": "reference"})
    )
    # A choice of experts or keys that flips moves a few rows far, so the median is judged.
    assert 0 < (error := (rounded - exact).abs().median()) < 0.03 * exact.std()
    assert (rounded - reference).abs().median() < error / 2


def test_one_large_channel_of_the_keys_leaves_the_others_their_codes(checkpoint, monkeypatch):
    """The outlier does not change the attention scores, because the same channel of the queries is zeroed."""
    rotate, tokens = CpuBackend.apply_rotary_emb, random_tokens(100)
    exact = make_runner(checkpoint("llama", real_heads=True), **EXACT)
    rounded = make_runner(checkpoint("llama", real_heads=True), **EXACT, **INT8)
    turn = iter([0, 40] * 100)  # Queries, then keys.

    def with_outlier(self, x, *arguments):
        rotate(self, x, *arguments)
        x[..., 0] = next(turn)

    monkeypatch.setattr(CpuBackend, "apply_rotary_emb", with_outlier)
    expected, mixed = all_logits(exact, tokens), all_logits(rounded, tokens)
    monkeypatch.setattr(CpuBackend, "hadamard", lambda self, x, block: x * block**0.5)
    unmixed = all_logits(rounded, tokens)
    assert (mixed - expected).abs().mean() < (unmixed - expected).abs().mean() / 3


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_reply_is_the_same_bits_however_it_is_computed(checkpoint, family, caplog):
    sampling = SamplingParams(24, temperature=1.0, seed=7, logprobs=3)
    request = EngineCoreRequest(random_tokens(130), sampling)
    others = [
        EngineCoreRequest(random_tokens(2 + 9 * n, seed=n + 1), SamplingParams(3 + n)) for n in range(5)
    ]

    def engine(**options):
        return make_engine(checkpoint(family, real_heads=True), **INT8, **options)

    first, speculating = engine(threads=2), engine(threads=1, speculative_config=Speculation(4, 1, 1))
    (cold,), (warm,) = first.generate([request]), first.generate([request])
    replies = [
        warm,
        engine(max_num_batched_tokens=7, threads=1).generate([*others, request])[-1],
        speculating.generate([request])[0],
    ]
    assert warm.cached_tokens == 128 and speculating.num_draft_tokens and "eagerly" not in caplog.text
    assert [reply.logprobs for reply in replies] == [cold.logprobs] * len(replies)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_partial_block_is_transferred_bit_for_bit(checkpoint, family):
    tokens, cut = random_tokens(64), 51
    source, target = (make_runner(checkpoint(family, real_heads=True), **INT8) for _ in range(2))
    expected = all_logits(source, tokens)[cut:]
    all_logits(source, tokens[:cut])
    for page, length in enumerate([cut % 32, 32]):
        target.kv.write_block(page, 0, source.kv.read_block(page, 0, length))
    if source.num_slots:
        target.kv.write_slot(1, source.kv.read_slot(1))
    assert torch.equal(all_logits(target, tokens, first=cut), expected)


def test_the_pool_holds_more_and_is_not_mistaken_for_a_float_one(checkpoint):
    wide, narrow = (
        make_runner(checkpoint("llama", real_heads=True), kv_cache_memory_bytes=1 << 26, **options)
        for options in ({}, INT8)
    )
    size = wide.kv.tensors["0.keys"].shape[3]
    assert narrow.block_bytes * 2 * size == wide.block_bytes * (size + 4)
    np.testing.assert_allclose(narrow.num_pages / wide.num_pages, 2 * size / (size + 4), rtol=0.01)
    assert narrow.fingerprint != wide.fingerprint
