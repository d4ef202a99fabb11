"""Tests what the sampler draws, on the reference and cpu backends, from logits that the test gives it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.backends import Backend
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.sampling_inputs import NO_TOKEN, TOP_LOGPROBS, TOP_TOKEN_IDS, SamplingOptions
from daybreak_engine.runner.sampler import PROMPT_LOGPROB_POSITIONS, Sampler
from testkit.sampling import (
    DISTRIBUTION_CASES,
    GivenLogits,
    Request,
    assert_distributed_as,
    check_distribution,
    draw_many,
    make_batch,
    probabilities,
    random_requests,
    sample_together,
)

PLAIN = DISTRIBUTION_CASES["plain"]
VOCAB = len(PLAIN.logits)
BEST, SECOND = np.argsort(-PLAIN.logits)[:2].tolist()


@pytest.fixture(scope="module")
def cpu():
    return CpuBackend(2)


@pytest.fixture(params=["reference", "cpu"])
def ops(request, cpu):
    return cpu if request.param == "cpu" else Backend(torch.device("cpu"))


def token_of(ops, request):
    return sample_together(ops, [request])[0][0]


@pytest.mark.parametrize("name", DISTRIBUTION_CASES)
def test_samples_follow_the_float64_definition(ops, name):
    check_distribution(ops, name, 20_000 if ops.name == "cpu" else 2048)


def test_the_chi_squared_test_notices_a_slightly_wrong_temperature(cpu):
    with pytest.raises(AssertionError, match="chi-squared"):
        assert_distributed_as(
            draw_many(cpu, PLAIN.with_params(temperature=1.07), 20_000), probabilities(PLAIN)
        )


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 2.0, "top_k": 5}, [hf.TemperatureLogitsWarper(2.0), hf.TopKLogitsWarper(5)]),
        ({"top_k": 9, "top_p": 0.7}, [hf.TopKLogitsWarper(9), hf.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        ({"repetition_penalty": 1.8}, [hf.RepetitionPenaltyLogitsProcessor(1.8)]),
    ],
)
def test_samples_follow_the_distribution_that_transformers_gives(ops, settings, processors):
    tokens, logits = torch.tensor(PLAIN.tokens[None]).long(), torch.tensor(PLAIN.logits[None])
    expected = hf.LogitsProcessorList(processors)(tokens, logits).double().softmax(-1)[0].numpy()
    assert_distributed_as(draw_many(ops, PLAIN.with_params(**settings), 2048), expected)


@pytest.mark.parametrize("draws", [4096, pytest.param(400_000, marks=pytest.mark.long)])
def test_the_rare_tokens_of_a_large_vocabulary_get_their_share(cpu, draws):
    # Five classes of tokens hold a fifth of the probability each. The last has 120,000 tokens.
    sizes = np.array([1, 35, 1900, 30_000, 120_000])
    classes = np.random.default_rng(0).permutation(np.repeat(np.arange(5), sizes))
    request = Request(-np.log(sizes[classes]).astype(np.float32), PLAIN.params)
    drawn = draw_many(cpu, request, draws, 32)
    assert_distributed_as(classes[drawn], np.full(5, 0.2))
    assert_distributed_as(drawn % 64, np.bincount(np.arange(len(classes)) % 64, probabilities(request)))


@pytest.mark.parametrize("neighbour", ["seed", "choice", "position"])
def test_neighbouring_seeds_choices_and_positions_draw_independently(cpu, neighbour):
    flat = Request(np.zeros(8, np.float32), PLAIN.params)
    if neighbour == "position":
        first, second = draw_many(cpu, flat, 40_000).reshape(-1, 2).T
    else:
        first, second = (draw_many(cpu, flat.with_params(**{neighbour: n}), 20_000) for n in (0, 1))
    assert_distributed_as(8 * first + second, np.full(64, 1 / 64))


def test_seeded_draws_are_fixed_for_ever(ops):
    flat = Request(np.zeros(5000, np.float32), PLAIN.params).with_params(seed=-(2**63), choice=2)
    assert draw_many(ops, flat, 4).tolist() == [3446, 2086, 1799, 1418]


@pytest.mark.parametrize("vocab_size", [37, 2001])
def test_a_filtered_token_is_the_unfiltered_draw_among_the_tokens_that_a_full_sort_keeps(ops, vocab_size):
    requests = random_requests(200, vocab_size)
    masked = [
        replace(each, allowed=probabilities(each) > 0).with_params(top_k=0, top_p=1.0, min_p=0.0)
        for each in requests
    ]
    assert sample_together(ops, requests)[0] == sample_together(ops, masked)[0]


def test_a_token_depends_neither_on_the_batch_nor_on_the_variant(ops):
    requests = random_requests(40, 700, seed=1)
    alone = [token_of(ops, request) for request in requests]
    assert sample_together(ops, requests, SamplingOptions.ALL)[0] == alone


def test_the_variant_of_a_batch_has_all_its_options(ops):
    sampler = Sampler(ops, GivenLogits(ops, VOCAB), 1, 1)
    variants = [sampler.variant(options) for options in range(SamplingOptions.ALL + 1)]
    assert all(options & ~variant == 0 for options, variant in enumerate(variants))
    assert set(variants) == set(ops.sampling_variants)


def test_bias_and_min_tokens(ops):
    greedy = PLAIN.with_params(temperature=0.0, stop_token_ids=frozenset([BEST]))
    num_output = len(PLAIN.tokens) - PLAIN.prompt_length
    assert token_of(ops, greedy.with_params(logit_bias={3: 100})) == 3
    assert token_of(ops, greedy.with_params(min_tokens=num_output + 1)) == SECOND
    assert token_of(ops, greedy.with_params(min_tokens=num_output)) == BEST
    assert token_of(ops, greedy.with_params(min_tokens=2**31 - 1)) == SECOND
    assert token_of(ops, greedy.with_params(min_tokens=99, stop_token_ids=frozenset(range(VOCAB)))) == BEST


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": temperature} for temperature in (1e-6, 2e-38, 1e-42, 5e-324)),
        {"temperature": 2e-38, "top_p": 0.5, "top_k": 3, "min_p": 1e-300},
        *({"top_p": top_p, "temperature": 100.0} for top_p in (0.0, 1e-9)),
        {"top_k": 1},
        {"min_p": 1.0},
    ],
)
def test_extreme_settings_are_greedy(ops, settings):
    assert set(draw_many(ops, PLAIN.with_params(**settings), 20)) == {BEST}


@pytest.mark.parametrize(
    "settings",
    [{"top_k": -1}, {"top_k": VOCAB}, {"top_k": 2**31 - 1}, {"top_p": 1 - 1e-12}, {"min_p": 1e-300}],
)
def test_filters_that_keep_everything_change_no_token(ops, settings):
    assert (draw_many(ops, PLAIN.with_params(**settings), 200) == draw_many(ops, PLAIN, 200)).all()


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"top_k": 1}])
def test_a_greedy_tie_goes_to_the_lower_id(ops, settings):
    logits = np.full(9000, -1, np.float32)
    logits[[300, 301, 8999]] = -0.0, 0.0, 0.0
    assert token_of(ops, Request(logits, PLAIN.params).with_params(**settings)) == 300


@pytest.mark.parametrize("name", ["greedy", "plain", "everything"])
def test_bad_logits_or_an_empty_grammar_give_no_token_and_harm_no_other_request(ops, name):
    good = DISTRIBUTION_CASES[name]
    forbidden = np.flatnonzero(~DISTRIBUTION_CASES["everything"].allowed)[-1]

    def with_logit(value, where):
        logits = good.logits.copy()
        logits[where] = value
        return replace(good, logits=logits)

    bad = [with_logit(value, where) for value in (np.nan, np.inf) for where in (0, forbidden, slice(None))]
    bad += [with_logit(-np.inf, slice(None)), replace(good, allowed=np.zeros(VOCAB, bool))]
    assert sample_together(ops, [*bad, good])[0] == [*len(bad) * [NO_TOKEN], token_of(ops, good)]


def test_tokens_at_minus_infinity_are_never_drawn(ops):
    logits = np.full(777, -np.inf, np.float32)
    logits[[5, 600, 776]] = -1e4
    request = Request(logits, PLAIN.params, np.array([4], np.int32))
    request = request.with_params(temperature=100.0, top_k=50, top_p=0.99, repetition_penalty=0.01)
    assert set(draw_many(ops, request, 60)) == {5, 600, 776}


@pytest.mark.parametrize("seed", range(3))
def test_steps_with_drafts_and_a_reused_row_give_the_tokens_of_fresh_requests(ops, seed):
    random, sampler = np.random.default_rng(seed), Sampler(ops, GivenLogits(ops, 40), 1, 7)
    for number, request in enumerate(random_requests(3, 40, seed)):
        request = request.with_params(frequency_penalty=0.7 * (number != 1), temperature=0.5, min_tokens=14)
        expected, fresh = [], request
        for _ in range(16):
            expected.append(token_of(ops, fresh))
            fresh = fresh.followed_by(expected[-1])

        options, reply = sampler.set_row(0, request.params, request.tokens, request.prompt_length), []
        while len(reply) < 12:
            right = expected[len(reply) :][: random.integers(5)]
            drafts = [token if random.random() < 0.7 else (token + 1) % 40 for token in right]
            count, first = len(drafts) + 1, len(request.tokens) + len(reply)
            batch = make_batch(
                ops,
                [0] * count + [sampler.padding_row] * 2,
                [*range(first, first + count), 0, 0],
                options,
                [request.allowed] * count + [None] * 2,
                [*drafts, *3 * [NO_TOKEN]],
            )
            tokens = sampler.sample(
                torch.tensor(request.logits).repeat(count + 2, 1), batch
            ).token_ids.tolist()
            accepted = next((n for n, draft in enumerate(drafts) if draft != right[n]), len(drafts)) + 1
            assert tokens[:count] == expected[len(reply) :][:accepted] + [NO_TOKEN] * (count - accepted)
            reply += tokens[:accepted]


@pytest.mark.parametrize("vocab_size", [7, 21, 9001])
def test_logprobs_come_from_the_raw_logits(ops, vocab_size):
    requests = [each.with_params(logprobs=20) for each in random_requests(12, vocab_size)]
    tokens, logprobs = sample_together(ops, requests)
    for request, token, values in zip(requests, tokens, logprobs.numpy(), strict=True):
        expected = torch.tensor(request.logits).double().log_softmax(0).numpy()
        top = np.argsort(-expected, kind="stable")[:20]
        assert values[TOP_TOKEN_IDS].tolist() == [*top, *(20 - len(top)) * [NO_TOKEN]]
        actual = [values[0], *values[TOP_LOGPROBS][: len(top)]]
        np.testing.assert_allclose(actual, expected[[token, *top]], atol=1e-5)


def test_prompt_logprobs(ops):
    count = PROMPT_LOGPROB_POSITIONS + 3
    logits = torch.randn(count, VOCAB, generator=torch.Generator().manual_seed(0)) * 4
    targets = torch.arange(count, dtype=torch.int32) * 4
    actual = Sampler(ops, GivenLogits(ops, VOCAB), 1, 1).prompt_logprobs(logits, targets)
    torch.testing.assert_close(actual[:, 0], logits.log_softmax(1)[range(count), targets])


def test_a_request_without_penalties_needs_no_earlier_tokens(ops):
    params = SamplingParams(9, min_tokens=2, stop_token_ids=frozenset([BEST]))
    assert not params.has_penalties
    sampler = Sampler(ops, GivenLogits(ops, VOCAB), 1, 1)
    options = sampler.set_row(0, params, np.empty(0, np.int32), 100)
    logits = torch.tensor(PLAIN.logits[None])
    tokens = [int(sampler.sample(logits, make_batch(ops, [0], [n], options)).token_ids) for n in (101, 102)]
    assert tokens == [SECOND, BEST]
