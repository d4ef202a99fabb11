"""Checks an accelerator backend's sampling, on one rank and on several. Each backend inherits the tests."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.backends.reference import Backend
from daybreak_engine.backends.sampling_inputs import NO_TOKEN, SamplingOptions, VocabShard
from daybreak_engine.runner.sampler import Sampler
from testkit.sampling import (
    DISTRIBUTION_CASES,
    GivenLogits,
    Request,
    check_distribution,
    make_batch,
    random_requests,
    sample_together,
)

REFERENCE = Backend(torch.device("cpu"))


class ThreadGroup:
    """Stands in for a process group, whose ranks are threads, and counts the bytes that they send.

    Only one rank runs at a time, because Triton's interpreter is not thread-safe.
    """

    def __init__(self, size):
        self.size, self.sent_bytes = size, 0
        self._turn, self._barrier, self._rank = threading.Lock(), threading.Barrier(size), threading.local()
        self._parts = [None] * size

    def run(self, function):
        """Return `function(rank)` for each rank."""

        def as_rank(rank):
            self._rank.number = rank
            try:
                with self._turn:
                    return function(rank)
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(self.size) as threads:
            return list(threads.map(as_rank, range(self.size)))

    def all_gather(self, x):
        self._parts[self._rank.number], self.sent_bytes = x, self.sent_bytes + x.nbytes
        self._turn.release()
        try:
            self._barrier.wait()
            gathered = torch.stack(self._parts)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return gathered

    def all_reduce(self, x):
        return self.all_gather(x).sum(0, dtype=x.dtype)


def sample_on_ranks(ops, requests, bounds):
    """Sample with the vocabulary cut at `bounds`. Return each rank's results, and the bytes sent."""
    shards, group = [range(*each) for each in pairwise(bounds)], ThreadGroup(len(bounds) - 1)
    results = group.run(
        lambda rank: sample_together(ops, requests, SamplingOptions.ALL, VocabShard(shards[rank], group))
    )
    return results, group.sent_bytes


def assert_agree(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], atol=2e-5, rtol=1e-6)


class SamplingTests:
    """Tests the backend that a subclass's `ops` fixture gives."""

    draws = 4096
    quick_cases = tuple(DISTRIBUTION_CASES)

    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            cases = [
                pytest.param(name, marks=() if name in self.quick_cases else pytest.mark.long)
                for name in DISTRIBUTION_CASES
            ]
            metafunc.parametrize("case", cases)

    def test_tokens_follow_the_float64_definition(self, ops, case):
        check_distribution(ops, case, self.draws)

    @pytest.mark.parametrize(("count", "vocab_size"), [(96, 61), (7, 4500)])
    def test_tokens_and_logprobs_are_the_references(self, ops, count, vocab_size):
        requests = random_requests(count, vocab_size)
        assert_agree(*(sample_together(each, requests, SamplingOptions.ALL) for each in (ops, REFERENCE)))

    def test_a_token_depends_neither_on_the_batch_nor_on_its_options(self, ops):
        requests = random_requests(10, 130, seed=1)
        token_ids, logprobs = sample_together(ops, requests, SamplingOptions.ALL)
        for request, token_id, row in zip(requests, token_ids, logprobs, strict=True):
            alone = sample_together(ops, [request])
            assert alone[0] == [token_id]
            assert request.params.logprobs is None or torch.equal(alone[1][0], row)

    def test_unlikely_tokens_win_as_in_the_reference(self, ops):
        """With equal logits, the winner has the smallest of many uniform numbers, where precision matters."""
        flat = np.zeros(40_000, np.float32)
        requests = [Request(flat, SamplingParams(1, temperature=1.0, seed=seed)) for seed in range(4)]
        assert sample_together(ops, requests)[0] == sample_together(REFERENCE, requests)[0]

    @pytest.mark.parametrize(
        "options", [SamplingOptions.RANDOM, SamplingOptions.ALL & ~SamplingOptions.LOGPROBS]
    )
    def test_a_position_with_no_valid_token_harms_no_other(self, ops, options):
        filters = {"top_k": 5, "top_p": 0.9, "min_p": 0.01} if options & SamplingOptions.FILTERS else {}
        params, logits = (
            SamplingParams(1, temperature=1.0, seed=3, **filters),
            np.linspace(-2, 2, 50, dtype="f"),
        )
        faults = [np.where(np.arange(50) == 9, value, logits).astype("f") for value in (np.nan, np.inf)]
        requests = [Request(each, params) for each in (*faults, logits - np.inf, logits)]
        requests.append(Request(logits, params, allowed=np.zeros(50, bool)))
        [token_id], _ = sample_together(REFERENCE, requests[3:4])
        assert sample_together(ops, requests, options)[0] == [*[NO_TOKEN] * 3, token_id, NO_TOKEN]

    def test_draft_tokens_count_towards_penalties_until_one_is_rejected(self, ops):
        """Each token is penalized once it has been seen, so the greedy reply is 0, 1, 2 and so on."""
        params = SamplingParams(9, temperature=0.0, presence_penalty=2.0)
        sampler, logits = (
            Sampler(ops, GivenLogits(ops, 16), 2, 7),
            -0.1 * torch.arange(16.0, device=ops.device),
        )
        for row in (0, 1):
            options = sampler.set_row(row, params, np.array([9], np.int32), 1)

        def sample(rows, positions, drafts=None):
            batch = make_batch(ops, rows, positions, options, drafts=drafts)
            return sampler.sample(logits.repeat(len(rows), 1), batch).token_ids.tolist()

        drafts = [0, 1, NO_TOKEN, 0, 7, 2, NO_TOKEN]
        assert sample([1] * 3 + [0] * 4, [1, 2, 3, 1, 2, 3, 4], drafts) == [0, 1, 2, 0, 1, NO_TOKEN, NO_TOKEN]
        assert sample([0, 1], [3, 4]) == [2, 3]

    def test_tensor_ranks_agree_and_exchange_no_more_for_a_larger_vocabulary(self, ops):
        sent = set()
        for count, bounds in ((24, (0, 13, 37, 61)), (4, (0, 3, 64, 4170))):
            requests = random_requests(count, bounds[-1], seed=2)
            results, sent_bytes = sample_on_ranks(ops, requests, bounds)
            for result in results:
                assert_agree(result, sample_together(REFERENCE, requests, SamplingOptions.ALL))
            sent.add(sent_bytes / count)
        assert len(sent) == 1
