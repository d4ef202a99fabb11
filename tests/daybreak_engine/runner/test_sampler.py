import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.runner.sampler import logprobs_of, sample, uniform

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
TOKENS = np.argsort(-LOGITS)[[0, 1, 1, 30]].astype(np.int32)


def frequencies(draws=3000, logits=LOGITS, prompt_length=4, **settings):
    drawn = [
        sample(logits, TOKENS, prompt_length, SamplingParams(9, seed=s, **settings)) for s in range(draws)
    ]
    return np.bincount(drawn, minlength=len(logits)) / draws


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 2.0, "top_k": 5}, [hf.TemperatureLogitsWarper(2.0), hf.TopKLogitsWarper(5)]),
        ({"temperature": 1.0, "top_k": 9, "top_p": 0.7}, [hf.TopKLogitsWarper(9), hf.TopPLogitsWarper(0.7)]),
        ({"temperature": 1.0, "min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        ({"temperature": 1.0, "repetition_penalty": 1.8}, [hf.RepetitionPenaltyLogitsProcessor(1.8)]),
    ],
)
def test_samples_follow_the_distribution_that_transformers_gives(settings, processors):
    scores = hf.LogitsProcessorList(processors)(torch.tensor(TOKENS[None]).long(), torch.tensor(LOGITS[None]))
    expected, actual = scores.softmax(-1)[0].numpy(), frequencies(**settings)
    assert not actual[expected == 0].any()
    np.testing.assert_allclose(actual, expected, atol=0.03)


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_is_the_one_that_a_full_sort_gives(seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, random.choice([0.1, 3, 30]), 2001).round(1).astype(np.float32)  # With ties.
    top_k, top_p, min_p = (
        random.choice([0, 1, 50, 9999]),
        random.choice([1, 0.5, 0.97]),
        random.choice([0, 0.013]),
    )
    weights = np.exp((logits - logits.max()).astype(float) / 0.8)
    order = np.argsort(-weights, kind="stable")[: (weights >= min_p).sum()][: top_k or None]
    kept = np.sort(order[: np.searchsorted(weights[order].cumsum(), top_p * weights[order].sum()) + 1])
    for choice in range(10):
        params = SamplingParams(9, 0, 0.8, top_p, int(top_k), min_p, seed=seed, choice=choice)
        point = uniform(seed, choice, len(TOKENS)) * weights[kept].sum()
        assert sample(logits, TOKENS, 4, params) == kept[np.searchsorted(weights[kept].cumsum(), point)]


def test_presence_and_frequency_penalties_count_only_the_reply():
    scores = LOGITS.copy()
    scores[TOKENS[[1, 3]]] -= [0.5 + 2 * 0.4, 0.5 + 0.4]
    actual = frequencies(prompt_length=1, temperature=1.0, presence_penalty=0.5, frequency_penalty=0.4)
    np.testing.assert_allclose(actual, torch.tensor(scores).softmax(0), atol=0.03)


def test_bias_and_min_tokens():
    best, second = TOKENS[:2].tolist()
    assert frequencies(1, logit_bias={3: 100})[3] == 1
    assert frequencies(1, min_tokens=1, stop_token_ids=frozenset([best]))[second] == 1
    assert frequencies(1, prompt_length=3, min_tokens=1, stop_token_ids=frozenset([best]))[best] == 1


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-6}, {"temperature": 5e-324}, {"temperature": 1.0, "top_p": 1e-9}]
)
def test_extreme_settings_are_greedy(settings):
    assert frequencies(20, **settings)[LOGITS.argmax()] == 1


def test_the_counter_is_fixed_for_ever():
    assert uniform(1, 2, 3) == 0.7069603535111167
    assert len({uniform(*counter) for counter in [(1, 2, 3), (-1, 2, 3), (1, 0, 3), (1, 2, 4)]}) == 4


def test_logprobs():
    expected = torch.tensor(LOGITS).log_softmax(0)
    actual = logprobs_of(LOGITS, 7, 3)
    assert actual.top_token_ids == tuple(expected.topk(3).indices.tolist())
    np.testing.assert_allclose(
        [actual.logprob, *actual.top_logprobs], [expected[7], *expected.topk(3).values], atol=1e-5
    )
