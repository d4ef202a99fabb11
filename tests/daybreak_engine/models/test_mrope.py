"""Checks that M-RoPE positions are right however a sequence is chunked, transferred or resumed."""

import itertools
import logging
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Qwen3_5Model

from daybreak_core.architectures.mrope import ImageGrid, MRope
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import make_engine, random_tokens, request_with_images
from tests.daybreak_engine.runner.test_speculation import EAGER

# A strong bias towards three tokens makes draft tokens right often, but not always.
SAMPLING = SamplingParams(60, temperature=0.7, seed=3, logit_bias=dict.fromkeys([5, 6, 7], 20.0), logprobs=2)


@pytest.mark.parametrize("seed", range(20))
def test_any_span_has_the_positions_that_transformers_gives(seed):
    rng, kinds, images = random.Random(seed), [], []
    for _ in range(rng.randint(1, 4)):
        kinds += [0] * rng.randint(bool(kinds), 5)
        rows, columns = rng.randint(1, 5), rng.randint(1, 5)
        images.append(ImageGrid(len(kinds), (2 * rows, 2 * columns)))
        kinds += [1] * (rows * columns)
    kinds = torch.tensor([kinds + [0] * rng.randint(0, 5)])
    oracle = object.__new__(Qwen3_5Model)
    vars(oracle)["config"] = SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2))
    expected, _ = oracle.get_rope_index(kinds, kinds, torch.tensor([[1, *image.grid] for image in images]))
    for start, end in itertools.combinations(range(kinds.shape[1] + 1), 2):
        assert np.array_equal(MRope(2)(start, end, images), expected[:, 0, start:end].T)


def test_a_reply_about_images_is_the_same_bits_however_it_is_computed(checkpoint, caplog):
    folder = checkpoint("qwen3_5_moe")
    request, first = request_with_images(folder, SAMPLING), make_engine(folder)
    with caplog.at_level(logging.WARNING):
        (cold,) = first.generate([request])
    assert not caplog.records  # No warning, so the decode steps were replayed as graphs.

    # After a prefix cache hit, the embeddings of the images in the prefix are not fetched.
    (warm,) = first.generate([replace(request, images=[replace(i, rows=None) for i in request.images])])
    assert warm.cached_tokens > request.images[-1].positions[-1]
    speculating, preempting = make_engine(folder, speculative_config=EAGER), make_engine(folder, pages=7)
    text = EngineCoreRequest(random_tokens(31, seed=99), SamplingParams(90))
    replies = [
        warm,
        make_engine(folder, enforce_eager=True, max_num_batched_tokens=5).generate([request])[0],
        speculating.generate([text, request])[1],
        preempting.generate([text, request])[1],
    ]
    assert 0 < speculating.num_accepted_tokens < speculating.num_draft_tokens
    assert preempting.scheduler.preemptions > 0
    assert [reply.logprobs for reply in replies] == [cold.logprobs] * len(replies)

    tokens = [*request.token_ids, *cold.token_ids[:25]]
    failed_over = replace(request, token_ids=tokens, prompt_length=len(request.token_ids))
    assert make_engine(folder).generate([failed_over])[0].logprobs == cold.logprobs[25:]

    transposed = replace(request, images=[replace(i, grid=i.grid[::-1]) for i in request.images])
    assert make_engine(folder).generate([transposed])[0].logprobs[0] != cold.logprobs[0]
