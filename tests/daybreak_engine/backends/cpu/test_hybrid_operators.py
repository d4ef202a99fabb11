"""Tests that latent attention, the indexer and linear attention do not depend on how prompts are chunked."""

import numpy as np
import pytest
import torch

from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_engine.backends import delta_rule
from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend, IndexerInputs
from daybreak_engine.kv_cache.pools import StatePools

REFERENCE = Backend(torch.device("cpu"))
PAGES = 160  # For each of two sequences.


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    return request.param


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def in_steps(ops, layout, compute, inputs, steps, dtype=torch.bfloat16):
    """Run `compute` over two sequences in several steps, and return its rows in the order of `inputs`.

    Each input holds the two sequences end to end. Each step gives the number of new tokens of each sequence.
    """
    state = StatePools(layout, dtype, 2 * PAGES, 3).tensors
    for paged in layout.paged:
        # Stale page contents must not reach the results.
        state[paged.name][:] = -128 if paged.dtype == "int8" else torch.nan
    table = ints(np.random.default_rng(0).permutation(2 * PAGES).reshape(2, PAGES))
    done, offset, results = [0, 0], sum(first for first, _ in steps), [[], []]
    for counts in steps:
        first, second = (range(done[s], done[s] + counts[s]) for s in range(2))
        rows, positions = [*first, *(offset + row for row in second)], ints([*first, *second])
        batch = ForwardBatch(
            positions, positions, ints([0, counts[0], sum(counts)]), table, ints([2, 0]), state
        )
        for s, part in enumerate(compute(ops, batch, *(x[rows] for x in inputs)).split(counts)):
            results[s].append(part.clone())
            done[s] += counts[s]
    return torch.cat(results[0] + results[1])


def check(instruction_set, layout, compute, inputs, tolerance):
    """Assert that chunking and threads change no bit and that the reference agrees. Return the result."""
    length = len(inputs[0]) - 37
    whole, chunked = [(length, 37)], [(1, 30), (2, 1), (length - 74, 1), (1, 1), (1, 1), (66, 2), (3, 1)]
    expected = in_steps(CpuBackend(1, instruction_set), layout, compute, inputs, whole)
    assert torch.equal(in_steps(CpuBackend(3, instruction_set), layout, compute, inputs, chunked), expected)
    torch.testing.assert_close(
        in_steps(REFERENCE, layout, compute, inputs, chunked), expected, atol=tolerance, rtol=0
    )
    return expected


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_convolution_and_delta_rule(instruction_set, bound):
    layout = StateLayout(
        (PagedState("unused", 1, 8),), (SlotState("S", (2, 64, 64)), SlotState("past", (3, 384)))
    )
    conv_weight, rates, bias = torch.randn(4, 384), torch.randn(2), 4 * torch.randn(128) - 2

    def compute(ops, batch, x, decay, beta):
        q, k, v = (
            ops.causal_conv1d(x, conv_weight, batch.state["past"], batch).unflatten(1, (3, 2, 64)).unbind(1)
        )
        return ops.delta_rule(q, k, v, decay, beta, rates, bias, bound, batch.state["S"], batch)

    check(
        instruction_set,
        layout,
        compute,
        [torch.randn(200, 384), torch.randn(200, 2, 64), torch.randn(200, 2)],
        2e-5,
    )


def test_delta_rule_with_shared_keys_and_one_decay_per_head(instruction_set):
    layout = StateLayout((PagedState("unused", 1, 8),), (SlotState("S", (6, 32, 32)),))
    rates, bias = torch.randn(6), 4 * torch.randn(6) - 2
    q, k, v, decay, beta = *torch.randn(2, 200, 2, 32), torch.randn(200, 6, 32), *torch.randn(2, 200, 6)

    def grouped(ops, batch, q, k, v, decay, beta):
        return ops.delta_rule(q, k, v, decay[..., None], beta, rates, bias, None, batch.state["S"], batch)

    def written_out(ops, batch, q, k, v, decay, beta):
        q, k, decay = q.repeat_interleave(3, 1), k.repeat_interleave(3, 1), decay[..., None].repeat(1, 1, 32)
        gates = decay, beta, rates, bias.repeat_interleave(32), None
        return ops.delta_rule(q, k, v, *gates, batch.state["S"], batch)

    inputs = [q, k, v, decay, beta]
    assert torch.equal(*(check(instruction_set, layout, f, inputs, 2e-5) for f in (grouped, written_out)))


def test_the_chunked_delta_rule_survives_decays_whose_sum_would_overflow():
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 2, 100, 32), dim=-1)
    inputs = q, k, v, -30 * torch.rand(2, 100, 32) ** 8, torch.rand(2, 100, 1)
    states = torch.randn(2, 32, 32).repeat(2, 1, 1, 1)
    torch.testing.assert_close(
        delta_rule.chunked(states[0], *inputs), delta_rule.recurrent(states[1], *inputs)
    )
    torch.testing.assert_close(states[0], states[1])


@pytest.mark.parametrize(
    ("pool", "heads", "count", "length"), [(1, 2, 20, 4500), (1, 7, 64, 300), (4, 3, 5, 400), (16, 3, 2, 400)]
)
def test_indexer_topk_takes_the_best_and_breaks_ties_towards_the_lower_position(
    instruction_set, pool, heads, count, length
):
    """The inputs are small integers, so every score is exact and many scores tie."""
    layout = StateLayout((PagedState("keys", 1, 16, True, pool),), (SlotState("open", (2, pool, 16)),))
    q, k, weights = (
        torch.randint(-2, 3, (length, *shape)).float() for shape in ((heads, 16), (16,), (heads,))
    )
    gates = (
        200.0
        * (torch.arange(length)[:, None] % 3 == torch.arange(16) % 3)
        * (torch.arange(length)[:, None] % 32 + 1)
    )

    def compute(ops, batch, q, k, weights, gates):
        if pool > 1:
            ops.pool_and_cache(
                k, gates, torch.zeros(pool, 16), batch.state["open"], batch.state["keys"], batch
            )
        else:
            ops.reshape_and_cache(k, batch.state["keys"], batch)
        return ops.indexer_topk(q, weights, batch.state["keys"], batch, count)

    selected = check(instruction_set, layout, compute, [q, k, weights, gates], 0)
    if pool == 1:
        last = length - 38
        scores = (weights[last] @ (q[last] @ k[: last + 1].T).relu()).tolist()
        assert selected[last].tolist() == sorted(sorted(range(last + 1), key=lambda s: -scores[s])[:count])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("heads", "rank", "extra"), [(4, 64, 16), (53, 42, 0)])
def test_latent_attention(instruction_set, heads, rank, extra, sparse, int8):
    layout = StateLayout(
        (PagedState("latents", 1, rank), PagedState("extra", 1, extra or 8, stays_float=True))
    )
    layout = layout.in_int8() if int8 else layout
    positions = [*range(263), *range(37)]
    chosen = [sorted(torch.randperm(position + 1)[:70].tolist()) for position in positions]
    topk_indices = ints([row + [-1] * (70 - len(row)) for row in chosen])

    def compute(ops, batch, q, k, topk_indices):
        latents, k_pe = batch.pages("latents"), batch.state["extra"] if extra else None
        ops.reshape_and_cache(k[:, :rank], latents, batch)
        if extra:
            ops.reshape_and_cache(k[:, rank:], k_pe, batch)
        q_pe = q[..., rank:] if extra else None
        return ops.latent_attention(
            q[..., :rank], q_pe, latents, k_pe, batch, topk_indices if sparse else None, 0.2
        )

    check(
        instruction_set,
        layout,
        compute,
        [torch.randn(300, heads, rank + extra), torch.randn(300, rank + extra), topk_indices],
        2e-5,
    )


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize(("first", "rows"), [(0, 400), (4000, 3), (4999, 1)])
def test_indexed_attention_is_bit_identical_to_the_unfused_operators(instruction_set, threads, first, rows):
    ops = CpuBackend(threads, instruction_set)
    layout = StateLayout((PagedState("index", 1, 16, True), PagedState("latents", 1, 40)))
    state = StatePools(layout, torch.bfloat16, PAGES, 0).tensors
    for pages in state.values():
        pages.normal_()
    positions = ints([*range(first, first + rows), 7, 2500])
    table = ints(np.random.default_rng(0).integers(PAGES, size=(3, PAGES)))
    batch = ForwardBatch(
        positions, positions, ints([0, rows, rows + 1, rows + 2]), table, ints([0] * 3), state
    )
    index = IndexerInputs(torch.randn(rows + 2, 3, 16), torch.randn(rows + 2, 3), state["index"], 50)
    arguments = index, torch.randn(rows + 2, 53, 40), None, state["latents"], None, batch, 0.2
    assert all(
        map(torch.equal, ops.indexed_attention(*arguments), Backend.indexed_attention(ops, *arguments))
    )
