"""Tests that the sampling kernels give the reference's tokens, however the work is divided or fused."""

import numpy as np
import pytest
import torch

from daybreak_engine.backends import Backend
from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.reference import PackedMatrices
from daybreak_engine.backends.sampling_inputs import SamplingOptions
from daybreak_engine.runner.sampler import Sampler
from quant.rtn import quantize
from quant.schemes import Precision, format_for
from testkit.sampling import GivenLogits, make_batch, random_requests, sample_together

VOCAB = 20_011  # Several tasks for each position, and a partial last chunk.


@pytest.fixture(scope="module")
def requests_and_reference():
    requests = random_requests(120, VOCAB)
    return requests, *sample_together(Backend(torch.device("cpu")), requests)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_every_instruction_set_and_thread_count_gives_the_reference_tokens(
    requests_and_reference, instruction_set
):
    requests, expected_tokens, expected_logprobs = requests_and_reference
    tokens, logprobs = sample_together(CpuBackend(1, instruction_set), requests)
    assert tokens == expected_tokens
    torch.testing.assert_close(logprobs, expected_logprobs, atol=2e-5, rtol=0)
    threaded = CpuBackend(3, instruction_set)
    for part in (slice(None), slice(7, 8), slice(50, 55)):
        part_tokens, part_logprobs = sample_together(threaded, requests[part], SamplingOptions.ALL)
        assert part_tokens == tokens[part] and torch.equal(part_logprobs, logprobs[part])


class FusedHead(GivenLogits):
    def __init__(self, ops, vocab_size, weight, scale):
        super().__init__(ops, vocab_size)
        self.weight, self.scale = weight, scale

    def sample(self, x, batch, state, *out):
        self.ops.lm_head_sample(x, self.weight, self.scale, batch, state, self.shard, *out)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize(
    ("scheme", "rows", "vocab_size", "scale"),
    [("w8a8", 170, 1001, 1.0), ("w8a8", 1, 1088, 1.0), ("w4a16", 13, 515, 0.125), ("none", 9, 512, 1.0)],
)
def test_the_replayed_fusion_gives_the_bits_of_its_parts(instruction_set, scheme, rows, vocab_size, scale):
    ops, generator = CpuBackend(2, instruction_set), torch.Generator().manual_seed(0)
    matrix, format = (
        torch.randn(vocab_size, 64, generator=generator) / 3,
        format_for(scheme, Precision.HIGH, 64),
    )
    packed = ops.pack(quantize(matrix, format) if format else matrix, False)
    weight = ops.bind(PackedMatrices({name: t[None] for name, t in packed.items()}, format, vocab_size, 64))
    requests = random_requests(rows, vocab_size)
    heads = FusedHead(ops, vocab_size, weight, scale), GivenLogits(ops, vocab_size)
    fused, unfused = samplers = [Sampler(ops, head, rows, rows) for head in heads]
    for sampler in samplers:
        for row, request in enumerate(requests):
            sampler.set_row(row, request.params, request.tokens, request.prompt_length)
    allowed, hidden = [each.allowed for each in requests], torch.randn(rows, 64, generator=generator)
    batch, outputs = make_batch(ops, range(rows), np.full(rows, 12), SamplingOptions.ALL, allowed), []
    wants_logprobs = [each.params.logprobs is not None for each in requests]

    replay = ops.capture_graph(lambda: outputs.append(fused.sample(hidden, batch)))
    for _ in range(3):
        expected = unfused.sample(ops.scale(ops.linear(hidden, weight), scale), batch)
        assert torch.equal(outputs[0].token_ids, expected.token_ids)
        assert torch.equal(outputs[0].logprobs[wants_logprobs], expected.logprobs[wants_logprobs])
        hidden.normal_(generator=generator)
        batch.positions.add_(1)
        replay()
    assert len(outputs) == 1  # The replays ran no Python.


def test_a_bitmask_that_is_too_short_is_refused():
    ops = CpuBackend(1)
    batch = make_batch(ops, [0], [1], SamplingOptions.ALL, [np.ones(32, bool)])
    with pytest.raises(ValueError, match="bitmasks"):
        Sampler(ops, GivenLogits(ops, 33), 1, 1).sample(torch.zeros(1, 33), batch)
