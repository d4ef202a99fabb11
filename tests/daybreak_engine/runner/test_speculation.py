"""Speculative decoding changes how many steps an output takes, and nothing else."""

import random

import numpy as np
import pytest

from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler import step_builder
from daybreak_engine.scheduler.ngram_proposer import (
    MAX_INDEXED_MATCHES,
    MAX_LOOKBACK_TOKENS,
    MAX_UNINDEXED_TOKENS,
    NgramIndex,
    propose_drafts,
)
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import make_engine, random_tokens
from testkit.toy_runner import VOCAB, ToyRunner, expected_reply

EAGER = Speculation(7, 1, 3)


@pytest.mark.parametrize(
    ("tokens", "bounds", "expected"),
    [
        ("abcXbcYabc", (2, 3), "XbcY"),  # The longest match wins.
        ("abcXbcYabc", (2, 2), "Yabc"),  # Then the latest.
        ("abcXzbc", (3, 5), ""),
        ("xababab", (2, 4), "abab"),
        ("aa", (1, 9), "aaaa"),
        ("a", (1, 1), ""),
    ],
)
def test_a_draft_is_what_followed_the_best_match(tokens, bounds, expected):
    drafted = propose_drafts(
        np.array(list(tokens.encode()), np.int32), NgramIndex(), Speculation(4, *bounds), 4
    )
    assert bytes(drafted.tolist()).decode() == expected


def test_a_long_contexts_index_finds_the_latest_occurrences():
    tokens, index = np.random.default_rng(0).zipf(1.5, 80_000).clip(max=999).astype(np.int32), NgramIndex()
    for length in (*range(100, 80_000, 797), 80_000):
        expected = np.flatnonzero(tokens[: length - 1] == tokens[length - 1])
        found = index.occurrences(tokens[:length])
        assert found.tolist() == expected[len(expected) - len(found) :].tolist()
        within_reach = (expected >= length - 1 - MAX_LOOKBACK_TOKENS).sum()
        assert min(within_reach, MAX_INDEXED_MATCHES) <= len(found)
        assert len(found) <= MAX_INDEXED_MATCHES + MAX_UNINDEXED_TOKENS


def drafts_from(replies, wrong_share, draw):
    """Return a draft proposer that knows the right tokens, and corrupts about `wrong_share` of them."""

    def proposer(tokens, index, settings, max_drafts):
        whole = next(reply for reply in replies if reply[: len(tokens)] == tokens.tolist())
        known = (whole[len(tokens) :] + [0] * max_drafts)[:max_drafts]
        return np.array([(token + (draw.random() < wrong_share)) % VOCAB for token in known], np.int32)

    return proposer


@pytest.mark.parametrize("seed", range(30))
def test_any_drafts_under_any_pressure_give_the_undisturbed_tokens(seed, monkeypatch):
    draw = random.Random(seed)
    slots, page_tokens = draw.choice([0, 3, 12]), draw.choice([32, 128])
    prompts = [[n, *draw.choices(range(VOCAB), k=draw.randrange(90))] for n in range(5)]
    replies = [expected_reply(prompt, draw.randrange(1, 120), slots=slots) for prompt in prompts]
    wholes = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    monkeypatch.setattr(step_builder, "propose_drafts", drafts_from(wholes, draw.choice([0, 0.15]), draw))
    runner = ToyRunner(page_tokens=page_tokens, num_slots=slots, pool_tokens=draw.choice([384, 4096]))
    budget, runner.depth = draw.choice([9, 64]), draw.choice([1, 1, 3])
    speculating = EngineCore(
        runner, max_model_len=999, max_num_seqs=4, max_num_batched_tokens=budget, speculation=EAGER
    )
    stops = frozenset(draw.sample(range(VOCAB), 2))
    requests = [
        EngineCoreRequest(p, SamplingParams(len(r), stop_token_ids=stops, logprobs=0))
        for p, r in zip(prompts, replies, strict=True)
    ]

    for _ in range(2):  # The second time from whatever the first left in the cache.
        for reply, expected in zip(speculating.generate(requests), replies, strict=True):
            end = next((place + 1 for place, token in enumerate(expected) if token in stops), None)
            assert reply.token_ids == [entry.token_id for entry in reply.logprobs] == expected[:end]
    assert max(sum(end - start for start, end in step) for step in runner.steps) <= budget
    assert speculating.num_accepted_tokens > 0


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k31", "glm5_next"])
def test_real_models_give_the_same_bits_in_fewer_steps(checkpoint, family):
    """A strong bias towards three tokens gets drafts accepted often, but not always."""
    bias = dict.fromkeys([5, 6, 7], 20.0)
    sampling = SamplingParams(120, temperature=0.7, seed=3, presence_penalty=0.2, logit_bias=bias, logprobs=2)
    requests = [EngineCoreRequest(random_tokens(70 + n, seed=n), sampling) for n in range(2)]
    plain, speculating = (
        make_engine(checkpoint(family)),
        make_engine(checkpoint(family), speculative_config=EAGER),
    )
    assert speculating.generate(requests) == plain.generate(requests)
    assert 20 < speculating.num_accepted_tokens < speculating.num_draft_tokens
