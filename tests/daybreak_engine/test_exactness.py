"""Tests batch invariance: the same bits under any batching, chunking, thread count or preemption."""

import logging

import pytest
import torch

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import all_logits, families_and_schemes, make_engine, make_runner, random_tokens

SCHEMES = ["none", "w8a8", "w4a16", "w4a8"]
SAMPLING = SamplingParams(48, temperature=1.0, top_p=0.95, seed=7, repetition_penalty=1.1, logprobs=3)


@pytest.mark.parametrize(("family", "scheme"), list(families_and_schemes()))
def test_a_reply_is_the_same_bits_however_it_is_computed(checkpoint, family, scheme, caplog):
    options = {"mxfp4": True} if family == "kimi_k31" else {}  # K3 has the same experts in float.
    request = EngineCoreRequest(random_tokens(130), SAMPLING)
    others = [
        EngineCoreRequest(random_tokens(2 + 5 * n, seed=n + 1), SamplingParams(3 + n)) for n in range(16)
    ]

    def engine(**settings):
        return make_engine(checkpoint(family, **options), quantization=scheme, **settings)

    first = engine(threads=2, max_num_batched_tokens=1000)
    with caplog.at_level(logging.WARNING):
        (cold,), (warm,) = first.generate([request]), first.generate([request])
    assert not caplog.records  # No warning means that graph capture worked, so the steps were replayed.
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 128)
    cramped = engine(pages=7)
    replies = [
        warm,
        engine(enforce_eager=True, threads=1, max_num_batched_tokens=64).generate([request])[0],
        engine(max_num_batched_tokens=1, threads=1).generate([request])[0],
        engine(max_num_batched_tokens=3, threads=3).generate([request])[0],
        engine(max_num_batched_tokens=100).generate([*others, request])[-1],
        cramped.generate([EngineCoreRequest(random_tokens(31, seed=99), SamplingParams(60)), request])[1],
    ]
    assert cramped.scheduler.preemptions > 0
    assert [reply.logprobs for reply in replies] == [cold.logprobs] * len(replies)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "kimi_k31"])
def test_the_backends_agree_in_every_scheme(checkpoint, family, scheme):
    tokens = random_tokens(60)
    cpu, reference = (
        all_logits(make_runner(checkpoint(family), quantization=scheme, backend=backend), tokens)
        for backend in ("cpu", "reference")
    )
    # One activation that rounds the other way soon causes as much error as quantization itself.
    assert (cpu - reference).abs().median() < (0.01 if family == "llama" else 0.05) * reference.std()


@pytest.mark.parametrize("backends", [("cpu", "reference"), ("reference", "cpu")], ids="-".join)
@pytest.mark.parametrize("family", ["llama", "kimi_k31", "glm5_next"])
def test_stored_state_carries_a_sequence_to_another_backend(checkpoint, family, backends):
    """The transfer happens inside a block, and inside a group of pooled indexer keys."""
    tokens, cut = random_tokens(128), 114
    source, target = (
        make_runner(checkpoint(family), backend=name, quantization="none", dtype="float32")
        for name in backends
    )
    expected = all_logits(source, tokens)[cut:]
    all_logits(source, tokens[:cut])
    for page, length in enumerate([cut % 32, 32, 32, 32]):
        block = source.kv.read_block(page, 0, length)
        assert len(block) == source.block_bytes * length // 32
        target.kv.write_block(page, 0, memoryview(block))
    if source.num_slots:
        assert (all_logits(target, tokens, first=cut) - expected).abs().max() > 0.5  # Without the slot.
        target.kv.write_slot(1, source.kv.read_slot(1))
    torch.testing.assert_close(all_logits(target, tokens, first=cut), expected, atol=1e-4, rtol=0)
