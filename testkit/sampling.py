"""Checks any backend's sampling against a float64 definition that shares no code with the operators."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingOptions, VocabShard
from daybreak_engine.runner.sampler import Sampler

# A correct sampler fails a chi-squared test this often. The seeds are fixed, so no result varies.
SIGNIFICANCE = 1e-4
MIN_EXPECTED = 8  # Rarer tokens are pooled into cells that expect at least this many draws.


class GivenLogits:
    """Stands in for an `LmHead`, and takes its input as the logits over the whole vocabulary."""

    def __init__(self, ops, vocab_size, shard=None):
        self.ops, self.vocab_size, self.shard = ops, vocab_size, shard or VocabShard(range(vocab_size))

    def shard_logits(self, x):
        return x[:, self.shard.token_ids.start : self.shard.token_ids.stop]

    def sample(self, x, batch, state, token_ids, logprobs):
        self.ops.sample(self.shard_logits(x), batch, state, self.shard, token_ids)
        if batch.options & SamplingOptions.LOGPROBS:
            self.ops.logprobs(self.shard_logits(x), token_ids, self.shard, logprobs)


@dataclass(frozen=True)
class Request:
    """Holds all that one token depends on: the logits, the parameters, the earlier tokens and a grammar."""

    logits: np.ndarray
    params: SamplingParams
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int32))
    prompt_length: int = 1
    allowed: np.ndarray | None = None  # Whether the grammar allows each token.

    def with_params(self, **changes):
        return replace(self, params=replace(self.params, **changes))

    def followed_by(self, token):
        return replace(self, tokens=np.append(self.tokens, np.int32(token)))


def probabilities(request):
    """Return the probability with which each token must be sampled, in float64."""
    params, scores = request.params, request.logits.astype(np.float64)
    output = request.tokens[request.prompt_length :].tolist()
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    for token in set(request.tokens.tolist()):
        scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token in set(output):
        scores[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    if len(output) < params.min_tokens:
        scores[list(params.stop_token_ids)] = -np.inf
    if request.allowed is not None:
        scores[~request.allowed] = -np.inf
    if params.temperature == 0 or params.top_k == 1:
        return (np.arange(len(scores)) == scores.argmax()).astype(np.float64)

    weights = np.exp((scores - scores.max()) / params.temperature)
    weights[weights < params.min_p] = 0
    order = np.argsort(-scores)
    num_higher = np.searchsorted(-scores[order], -scores)
    if params.top_k > 0:
        weights[num_higher >= params.top_k] = 0
    if params.top_p < 1:
        mass_higher = np.append(0, weights[order].cumsum())[num_higher]
        weights[(mass_higher >= params.top_p * weights.sum()) & (num_higher > 0)] = 0
    return weights / weights.sum()


def make_batch(ops, rows, positions, options, allowed=(), drafts=None):
    """Return a `SamplingBatch` on the backend's device. `allowed` has a mask or None for each position."""

    def ints(values):
        return torch.tensor(np.asarray(values), dtype=torch.int32, device=ops.device)

    batch = SamplingBatch(ints(rows), ints(positions), options, None if drafts is None else ints(drafts))
    masks = {id(mask): mask for mask in allowed if mask is not None}
    if not masks:
        return batch
    indices = [-1 if mask is None else list(masks).index(id(mask)) for mask in allowed]
    bitmasks = torch.tensor(np.packbits(list(masks.values()), axis=1, bitorder="little"), device=ops.device)
    return replace(batch, bitmasks=bitmasks, bitmask_indices=ints(indices))


def sample_together(ops, requests, options=None, shard=None):
    """Sample one token for each request in one batch, and return the ids as a list, and the logprobs.

    `options` is the batch's. By default it has only those that the requests use.
    """
    count, used = len(requests), SamplingOptions.GREEDY
    sampler = Sampler(ops, GivenLogits(ops, len(requests[0].logits), shard), count, count)
    rows = np.arange(count)[::-1].copy()
    for row, request in zip(rows, requests, strict=True):
        used |= sampler.set_row(int(row), request.params, request.tokens, request.prompt_length)
    positions, allowed = [len(each.tokens) for each in requests], [each.allowed for each in requests]
    logits = torch.tensor(np.stack([each.logits for each in requests]), device=ops.device)
    out = sampler.sample(logits, make_batch(ops, rows, positions, options or used, allowed))
    return out.token_ids.tolist(), out.logprobs.cpu().clone()


def draw_many(ops, request, draws, batch_size=512):
    """Return `draws` tokens, sampled for `request` at consecutive positions, each after the same tokens."""
    sampler, drawn = Sampler(ops, GivenLogits(ops, len(request.logits)), 1, batch_size), []
    logits = torch.tensor(request.logits, device=ops.device).repeat(min(draws, batch_size), 1)
    for first in range(0, draws, batch_size):
        positions = len(request.tokens) + np.arange(first, min(draws, first + batch_size))
        options = sampler.set_row(0, request.params, request.tokens, request.prompt_length)
        batch = make_batch(ops, 0 * positions, positions, options, [request.allowed] * len(positions))
        drawn += sampler.sample(logits[: len(positions)], batch).token_ids.tolist()
    return np.array(drawn)


def assert_distributed_as(drawn, expected):
    """Assert that the outcomes `drawn` pass a chi-squared test against the probabilities `expected`."""
    observed = np.bincount(drawn, minlength=len(expected))
    assert not observed[expected == 0].any(), f"impossible: {np.flatnonzero(observed * (expected == 0))}"
    cells = [[0, 0.0]]  # The observed and expected draws of each, starting from the rarest outcome.
    for outcome in np.argsort(expected):
        if cells[-1][1] >= MIN_EXPECTED:
            cells.append([0, 0.0])
        cells[-1][0] += observed[outcome]
        cells[-1][1] += expected[outcome] * len(drawn)
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    halves = torch.tensor([max(len(cells) - 1, 1) / 2, statistic / 2], dtype=torch.float64)
    p_value = float(torch.special.gammaincc(*halves))
    assert p_value > SIGNIFICANCE, (
        f"chi-squared is {statistic:.1f} over {len(cells)} cells: p = {p_value:.2g}"
    )


def _distribution_cases(vocab_size=301):
    random = np.random.default_rng(0)
    logits = random.normal(-3.5, 2, vocab_size).astype(np.float32)  # Likely tokens have both signs.
    ranked = np.argsort(-logits).astype(np.int32)
    params = SamplingParams(9, temperature=1.0, seed=7)
    plain = Request(logits, params, ranked[[0, 20, 1, 1, 1, 3, 25, 25]], prompt_length=2)
    tied, allowed = replace(plain, logits=logits.round()), random.random(vocab_size) < 0.5
    bias = {int(ranked[0]): -1.5, int(ranked[1]): 0.75, int(ranked[-1]): 11.0, int(ranked[2]): -100.0}
    penalties = {"repetition_penalty": 1.6, "presence_penalty": 0.4, "frequency_penalty": -0.3}
    ban = {"min_tokens": 2**30, "stop_token_ids": frozenset(ranked[[1, 4]].tolist())}
    filters = {"temperature": 1.7, "top_k": 60, "top_p": 0.85, "min_p": 0.02}
    return {
        "plain": plain,
        "greedy": plain.with_params(temperature=0.0),
        "cold": plain.with_params(temperature=0.4),
        "hot": plain.with_params(temperature=5.0),
        "top_k": plain.with_params(temperature=2.0, top_k=7),
        "top_p": plain.with_params(top_p=0.8),
        "small top_p": plain.with_params(temperature=4.0, top_p=0.05),
        "min_p": plain.with_params(temperature=1.5, min_p=0.2),
        "top_k then top_p": plain.with_params(temperature=2.0, top_k=12, top_p=0.7),
        "min_p then top_p": plain.with_params(temperature=2.0, min_p=0.25, top_p=0.6),
        "top_k with ties": tied.with_params(temperature=2.0, top_k=9),
        "top_p with ties": tied.with_params(top_p=0.6),
        "bias": plain.with_params(logit_bias=bias),
        "repetition_penalty": plain.with_params(repetition_penalty=2.5),
        "presence_penalty": plain.with_params(presence_penalty=1.2),
        "frequency_penalty": plain.with_params(frequency_penalty=0.6),
        "min_tokens": plain.with_params(**ban),
        "grammar": replace(plain, allowed=allowed),
        "bias then penalties": plain.with_params(logit_bias=bias, **penalties),
        "everything": replace(plain, allowed=allowed).with_params(
            logit_bias=bias, **penalties, **ban, **filters
        ),
    }


# A request for each option and for some combinations, by name.
DISTRIBUTION_CASES = _distribution_cases()


def check_distribution(ops, name, draws=4096):
    """Assert that the backend samples the case `name` of `DISTRIBUTION_CASES` with the right frequencies."""
    request = DISTRIBUTION_CASES[name]
    assert_distributed_as(draw_many(ops, request, draws), probabilities(request))


def random_requests(count, vocab_size, seed=0):
    """Return requests with random logits, earlier tokens and options. A third have many equal logits."""
    random, requests = np.random.default_rng(seed), []

    def one_of(*values):
        return values[random.integers(len(values))]

    for number in range(count):
        logits = random.normal(one_of(-9, 0), one_of(0.2, 2, 9), vocab_size).round(one_of(0, 7, 7))
        likely = np.argsort(-logits)[:12].astype(np.int32)
        params = SamplingParams(
            99,
            min_tokens=one_of(0, 0, 3, 50),
            temperature=one_of(0.0, 0.3, 1.0, 1.0, 30.0),
            top_p=one_of(1.0, 1.0, 0.02, 0.55, 0.93),
            top_k=one_of(0, 0, 0, 2, 5, 40, vocab_size // 2, 2**31 - 1),
            min_p=one_of(0.0, 0.0, 0.013, 0.3),
            presence_penalty=one_of(0.0, 0.0, 0.0, 1.5),
            frequency_penalty=one_of(0.0, 0.0, 0.0, -0.25),
            repetition_penalty=one_of(1.0, 1.0, 1.0, 1.25),
            logit_bias=one_of({}, {}, {int(likely[0]): -3.0, vocab_size - 1: 5.5}),
            seed=seed,
            choice=number,
            stop_token_ids=frozenset(likely[:2].tolist()),
            logprobs=one_of(None, 20),
        )
        allowed = one_of(None, None, random.random(vocab_size) < 0.6)
        tokens = random.choice(likely, random.integers(3, 12))
        requests.append(Request(logits.astype(np.float32), params, tokens, 3, allowed))
    return requests
