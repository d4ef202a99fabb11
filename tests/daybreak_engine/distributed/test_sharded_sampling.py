"""Tests sampling from shards of the vocabulary over gloo. The ranks are threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from daybreak_engine.backends import Backend
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.sampling_inputs import NO_TOKEN, SamplingOptions, VocabShard
from daybreak_engine.distributed.collectives import GroupCoordinator
from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.runner.sampler import Sampler
from testkit.parallel import gloo_group
from testkit.sampling import GivenLogits, make_batch, random_requests, sample_together

BACKENDS = {"reference": lambda: Backend(torch.device("cpu")), "cpu": lambda: CpuBackend(1)}


def on_shards(backend, vocab_size, ranks, work):
    """Return `work(ops, shard)` of every rank."""
    store, shards = dist.HashStore(), ShardedDimension(vocab_size, "tokens", units=(1,)).shards(ranks)

    def run(rank):
        group = GroupCoordinator(ranks, rank, gloo_group(store, rank, ranks))
        return work(BACKENDS[backend](), VocabShard(shards[rank], group))

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("vocab_size", "ranks"), [(3001, 2), (3001, 3), (43, 4)])
def test_every_rank_gets_the_tokens_and_logprobs_of_one_rank(backend, vocab_size, ranks):
    requests = random_requests(90, vocab_size, seed=ranks)
    requests[0].logits[-1] = np.nan
    requests[1].logits[: -vocab_size // 5] = -np.inf  # Only the last rank has possible tokens.
    expected, logprobs = sample_together(BACKENDS[backend](), requests)
    assert expected[0] == NO_TOKEN and NO_TOKEN not in expected[1:]
    results = on_shards(
        backend, vocab_size, ranks, lambda ops, shard: sample_together(ops, requests, None, shard)
    )
    for rank_tokens, rank_logprobs in results:
        assert rank_tokens == expected and torch.equal(rank_logprobs[1:], results[0][1][1:])
        torch.testing.assert_close(rank_logprobs[1:], logprobs[1:], atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_replays_count_tokens_on_the_rank_that_has_them_and_exchange_no_logits(backend, monkeypatch, caplog):
    vocab_size, sent = 30_000, []
    request = random_requests(1, vocab_size)[0].with_params(
        temperature=0.7, top_k=20_000, top_p=0.3, min_p=0.0, frequency_penalty=2.0, logprobs=20
    )
    request = replace(request, logits=np.random.default_rng(0).normal(0, 6, vocab_size).astype(np.float32))
    for name in ("all_gather", "all_reduce"):
        collective = getattr(GroupCoordinator, name)
        monkeypatch.setattr(
            GroupCoordinator, name, lambda g, x, call=collective: sent.append(x.nbytes) or call(g, x)
        )

    def generate(ops, shard=None):
        sampler, logits = (
            Sampler(ops, GivenLogits(ops, vocab_size, shard), 1, 1),
            torch.tensor(request.logits),
        )
        sampler.set_row(0, request.params, request.tokens, request.prompt_length)
        batch, outputs, tokens = make_batch(ops, [0], [len(request.tokens)], SamplingOptions.ALL), [], []
        replay = ops.capture_graph(lambda: outputs.append(sampler.sample(logits[None], batch)))
        for _ in range(8):
            tokens.append(int(outputs[0].token_ids))
            batch.positions.add_(1)
            replay()
        return tokens

    expected = generate(BACKENDS[backend]())
    assert on_shards(backend, vocab_size, 2, generate) == [expected] * 2 and len(set(expected)) > 2
    assert max(sent) <= 256 * 8 and "eagerly" not in caplog.text
