"""Whole models: right against transformers, and the same bits however they are run."""

import logging

import numpy as np
import pytest
import torch
import transformers

from engine.sequence import Request
from engine.step import ImageEmbeddings, SamplingParams
from engine.vision import load_encoder
from families.registry import open_model
from mesh.settings import Settings
from tests.checkpoints import TILE, TOKEN_ID
from tests.engine.helpers import all_logits, make_engine, make_runner, random_tokens

EXACT = dict(quantization="none", dtype="float32")
SCHEMES = ["none", "w8a8", "w4a16", "w4a8"]
LLAMA3_ROPE = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=128,
)


def oracle(folder, kind=transformers.AutoModelForCausalLM, **overrides):
    config = transformers.AutoConfig.from_pretrained(folder)
    if overrides:
        config = type(config)(
            **config.to_dict() | {"rope_parameters": None, "rope_theta": 50000.0} | overrides
        )
    network, report = kind.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return network.requires_grad_(False)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("llama", {"rope_scaling": LLAMA3_ROPE}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("granitemoe", {}),
    ],
)
def test_logits_match_transformers(checkpoint, family, overrides, backend):
    folder, tokens = checkpoint(family), random_tokens(300)
    actual = all_logits(make_runner(folder, backend=backend, hf_overrides=overrides, **EXACT), tokens, 70)
    expected = oracle(folder, **overrides)(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_image_logits_match_transformers(checkpoint, backend):
    folder, image_id = checkpoint("idefics3"), TOKEN_ID["<image>"]
    pixels = np.random.default_rng(0).uniform(-1, 1, (3, 3, TILE, TILE)).astype(np.float32)
    tokens = [*random_tokens(5), *([image_id] * 4 + [10]) * 3, *random_tokens(9)]
    settings = Settings(model=str(folder), cache_dir=folder.parent / "cache", backend=backend, **EXACT)
    encoder, runner = (
        load_encoder(settings, open_model(settings)),
        make_runner(folder, backend=backend, **EXACT),
    )
    image = ImageEmbeddings(
        np.flatnonzero(np.array(tokens) == image_id), np.concatenate([*encoder.encode(pixels)])
    )
    network = oracle(folder, transformers.AutoModelForImageTextToText)
    expected = network(torch.tensor([tokens]), pixel_values=torch.tensor(pixels[None])).logits[0]
    for chunk_size in (1, 7, 512):
        torch.testing.assert_close(
            all_logits(runner, tokens, chunk_size, [image]), expected, atol=1e-4, rtol=0
        )
    assert encoder.fingerprint == runner.fingerprint


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_back_ends_agree_in_every_scheme(checkpoint, scheme):
    tokens = random_tokens(100)
    cpu, reference = (
        all_logits(make_runner(checkpoint("llama"), quantization=scheme, backend=backend), tokens)
        for backend in ("cpu", "reference")
    )
    assert (cpu - reference).abs().mean() < 0.01 * reference.std()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_reply_is_the_same_bits_however_it_is_computed(checkpoint, family, scheme, caplog):
    sampling = SamplingParams(48, temperature=1.0, top_p=0.95, seed=7, repetition_penalty=1.1, logprobs=3)
    request = Request(random_tokens(290), sampling)
    others = [Request(random_tokens(5 + 13 * n, seed=n + 1), SamplingParams(10 + 3 * n)) for n in range(16)]

    def engine(**options):
        return make_engine(checkpoint(family), quantization=scheme, **options)

    first = engine(threads=2)
    with caplog.at_level(logging.WARNING):
        (cold,), (warm,) = first.generate([request]), first.generate([request])
    assert not caplog.records  # So the steps were replayed.
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 288)
    cramped = engine(kv_cache_memory_bytes=12 * first.runner.block_bytes)
    replies = [
        warm,
        engine(enforce_eager=True, threads=1).generate([request])[0],
        engine(max_num_batched_tokens=3, threads=3).generate([request])[0],
        engine(max_num_batched_tokens=100).generate([*others, request])[-1],
        cramped.generate([Request(random_tokens(31, seed=99), SamplingParams(99)), request])[1],
    ]
    assert cramped.scheduler.preemptions > 0
    assert [reply.logprobs for reply in replies] == [cold.logprobs] * len(replies)


def test_stored_blocks_carry_a_sequence_to_another_back_end(checkpoint):
    tokens = random_tokens(51)
    source, target = (
        make_runner(checkpoint("llama"), backend=name, **EXACT) for name in ("cpu", "reference")
    )
    expected = all_logits(source, tokens)[-1]
    full, partial = source.read_block(1, 0, 32), source.read_block(0, 0, 18)
    assert (len(full), len(partial)) == (source.block_bytes, source.block_bytes * 18 // 32)
    target.write_block(1, 0, full)
    target.write_block(0, 0, memoryview(partial))
    torch.testing.assert_close(all_logits(target, tokens, first=50)[0], expected, atol=1e-4, rtol=0)
