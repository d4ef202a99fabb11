"""Implements the gated delta rule, with one kernel for decode and two for prefill in chunks of tokens.

`daybreak_engine.backends.delta_rule` explains the algebra. In prefill, the first kernel computes everything
that does not depend on the recurrent state, for all chunks in parallel. The second visits each sequence's
chunks in order, with five small matmuls for each. The state stays in float32.

flash-linear-attention is not used, for two reasons. Its kernels autotune on the device, so version 0.6.2
cannot run in Triton's interpreter, where the tests check these kernels. It also takes the states as one
gathered tensor, whereas these kernels update each state slot in place.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.triton.kernels.common import (
    StridedRows,
    as_rows,
    as_step,
    cdiv,
    count_tiles,
    dot,
    empty,
    kernel,
    locate,
    power_of_two,
)

CHUNK = tl.constexpr(16)


class Gates(NamedTuple):
    """Holds the tensors from which the delta rule computes each token's decay and update rate (beta)."""

    decay_logits: StridedRows
    beta_logits: StridedRows
    a_log: Tensor
    dt_bias: Tensor


@dataclass(frozen=True)
class RuleConfig:
    """Holds the compile-time options of the delta rule's kernels."""

    group: int  # The number of value heads that share one query and key head.
    decays: int  # The number of decay values per head: the head size, or 1.
    bound: float | None  # The lower bound of the log decay, or None for the unbounded softplus form.


class Chunks(NamedTuple):
    """Holds the intermediate tensors that the gated delta rule's first prefill kernel passes to the second.

    `_prepare_chunks` writes them, and `_run_chunks` reads them. The first four tensors are
    [tokens, heads, head size], and the last two are [tokens, heads, CHUNK].
    """

    queries: Tensor  # The queries, times the decay since the chunk's start.
    keys: Tensor  # The keys, times the decay since the chunk's start.
    last_keys: Tensor  # The keys, times the decay until the chunk's end.
    decays: Tensor  # The decay over the whole chunk, stored in the chunk's first row.
    # The matrix that maps the tokens' errors against the chunk's initial state to the values that they write.
    solvers: Tensor
    overlaps: Tensor  # The decayed dot products of each query with the chunk's keys up to its own.


@triton.jit
def _load(x, row, head, channel, inside):
    return tl.load(x.data + row * x.row + head * x.head + channel, inside, 0.0)


@triton.jit
def _log_decay(gates, row, head, channel, inside, CONFIG: tl.constexpr):
    DECAYS: tl.constexpr = CONFIG.decays
    BOUND: tl.constexpr = CONFIG.bound
    if DECAYS == 1:
        channel = channel * 0
    z = _load(gates.decay_logits, row, head, channel, inside)
    z += tl.load(gates.dt_bias + head * DECAYS + channel, channel < DECAYS, 0.0)
    rate = tl.exp(tl.load(gates.a_log + head))
    if BOUND is None:
        log_decay = -rate * (tl.maximum(z, 0.0) + tl.log(1 + tl.exp(-tl.abs(z))))
    else:
        log_decay = BOUND / (1 + tl.exp(-rate * z))
    return tl.where(inside, log_decay, 0.0)


@triton.jit
def _state_tile(state, slot_size, step, head, key, value, SIZE: tl.constexpr):
    """Return (pointers, bounds mask) for the `key` by `value` tile of one head's recurrent state matrix.

    The state is that of sequence number `program_id(0)` in the batch `step`.
    """
    slot = tl.load(step.slots + tl.program_id(0)).to(tl.int64)
    return state + slot * slot_size + (head * SIZE + key) * SIZE + value, (key < SIZE) & (value < SIZE)


@kernel
def _step(
    queries, keys, values, gates, state, slot_size, step, out,
    SIZE: tl.constexpr, CONFIG: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Run one decode step of the gated delta rule: update each sequence's `state`, and write its output."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key, value = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    key_head = head // CONFIG.group
    q, k = _load(queries, row, key_head, key, key < SIZE), _load(keys, row, key_head, key, key < SIZE)
    q *= tl.rsqrt(tl.sum(q * q, 0, keep_dims=True) + 1e-6) * SIZE**-0.5
    k *= tl.rsqrt(tl.sum(k * k, 0, keep_dims=True) + 1e-6)
    beta = 1 / (1 + tl.exp(-tl.load(gates.beta_logits.data + row * gates.beta_logits.row + head)))
    at, inside = _state_tile(state, slot_size, step, head, key, value, SIZE)
    recurrent = tl.load(at, inside, 0.0) * tl.exp(_log_decay(gates, row, head, key, key < SIZE, CONFIG))
    error = _load(values, row, head, value, value < SIZE) - tl.sum(k * recurrent, 0, keep_dims=True)
    recurrent += k * (beta * error)
    tl.store(at, recurrent, inside)
    result = tl.sum(q * recurrent, 0, keep_dims=True)
    tl.store(out + (row * tl.num_programs(1) + head) * SIZE + value, result, value < SIZE)


@kernel
def _prepare_chunks(
    queries, keys, gates, step, sequences, chunks,
    SIZE: tl.constexpr, CONFIG: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr,
):  # fmt: skip
    """Compute the terms of the chunked gated delta rule that do not depend on the recurrent state.

    Each program handles one chunk of tokens and one head, and writes to `chunks` for `_run_chunks` to read.
    """
    _, _, first_row, end = locate(step, sequences, tl.program_id(0), CHUNK)
    if first_row >= end:
        return
    late, early, head = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.program_id(1)
    row, all_channels = (first_row + late).to(tl.int64), tl.arange(0, KEYS)[None, :]
    vector, is_row = row * tl.num_programs(1) + head, row < end
    key_head = head // CONFIG.group
    full_q = _load(queries, row, key_head, all_channels, is_row & (all_channels < SIZE))
    full_k = _load(keys, row, key_head, all_channels, is_row & (all_channels < SIZE))
    q_scale = tl.rsqrt(tl.sum(full_q * full_q, 1, keep_dims=True) + 1e-6) * SIZE**-0.5
    k_scale = tl.rsqrt(tl.sum(full_k * full_k, 1, keep_dims=True) + 1e-6)

    key_overlaps, overlaps = tl.full((CHUNK, CHUNK), 0, tl.float32), tl.full((CHUNK, CHUNK), 0, tl.float32)
    for first in range(0, SIZE, SLICE):
        channel = first + tl.arange(0, SLICE)[None, :]
        inside, offset = is_row & (channel < SIZE), vector * SIZE + channel
        q = _load(queries, row, key_head, channel, inside) * q_scale
        k = _load(keys, row, key_head, channel, inside) * k_scale
        total = tl.cumsum(_log_decay(gates, row, head, channel, inside, CONFIG), 0)
        last = tl.min(total, 0, keep_dims=True)
        # Only differences of log decays are exponentiated, because a decay's inverse may overflow.
        earlier_keys = tl.exp(tl.minimum(total[:, None, :] - total[None, :, :], 0.0)) * k[None, :, :]
        key_overlaps += tl.sum(earlier_keys * k[:, None, :], 2)
        overlaps += tl.sum(earlier_keys * q[:, None, :], 2)
        tl.store(chunks.queries + offset, q * tl.exp(total), inside)
        tl.store(chunks.keys + offset, k * tl.exp(total), inside)
        tl.store(chunks.last_keys + offset, k * tl.exp(last - total), inside)
        tl.store(chunks.decays + offset, tl.exp(last), inside & (late == 0))

    beta = 1 / (1 + tl.exp(-_load(gates.beta_logits, row, 0, head, is_row)))
    lower = tl.where(early < late, beta * key_overlaps, 0.0)
    # Invert I + lower over diagonal blocks that double in size. A power series would lose precision to
    # cancellation.
    inverse = (early == late).to(tl.float32) - tl.where(early ^ late == 1, lower, 0.0)
    for level in range(1, 4):
        corners = tl.where((early ^ late) >> level == 1, lower, 0.0)
        inverse -= dot(dot(inverse, corners), inverse)
    tl.store(chunks.solvers + vector * CHUNK + early, inverse * tl.trans(beta), is_row)
    tl.store(chunks.overlaps + vector * CHUNK + early, tl.where(early <= late, overlaps, 0.0), is_row)


@kernel
def _run_chunks(
    chunks, values, state, slot_size, step, out, SIZE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
):
    """Finish the gated delta rule's prefill: step through a sequence's chunks in order, updating `state`.

    `chunks` holds the terms from `_prepare_chunks`. Each token's output is written to `out`.
    """
    head, heads = tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    at, inside = _state_tile(state, slot_size, step, head, key[:, None], value, SIZE)
    recurrent, end = tl.load(at, inside, 0.0), tl.load(step.row_starts + tl.program_id(0) + 1)
    for first_row in range(tl.load(step.row_starts + tl.program_id(0)), end, CHUNK):
        row = (first_row + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
        vector, is_row = row * heads + head, row < end
        wide, is_wide = vector * SIZE + key[None, :], is_row & (key[None, :] < SIZE)
        square = vector * CHUNK + tl.arange(0, CHUNK)[None, :]
        errors = _load(values, row, head, value, is_row & (value < SIZE))
        errors -= dot(tl.load(chunks.keys + wide, is_wide, 0.0), recurrent)
        writes = dot(tl.load(chunks.solvers + square, is_row, 0.0), errors)
        result = dot(tl.load(chunks.queries + wide, is_wide, 0.0), recurrent)
        result += dot(tl.load(chunks.overlaps + square, is_row, 0.0), writes)
        tl.store(out + vector * SIZE + value, result, is_row & (value < SIZE))
        decay_at = chunks.decays + (tl.cast(first_row, tl.int64) * heads + head) * SIZE + key
        recurrent *= tl.load(decay_at, key < SIZE, 0.0)[:, None]
        recurrent += dot(tl.trans(tl.load(chunks.last_keys + wide, is_wide, 0.0)), writes)
    tl.store(at, recurrent, inside)


def delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: Gates,
    bound: float | None,
    state: Tensor,
    batch: ForwardBatch,
) -> Tensor:
    (rows, heads, size), sequences, step = values.shape, len(batch.slots), as_step(batch)
    config = RuleConfig(heads // keys.shape[1], gates.decay_logits.data.shape[2], bound)
    q, k, v, padded = as_rows(queries), as_rows(keys), as_rows(values), power_of_two(size, 16)
    out, width = empty(queries, rows, heads * size), min(padded, 32)
    grid = sequences, heads, cdiv(size, width)
    if rows == sequences:
        _step[grid](q, k, v, gates, state, state.stride(0), step, out, size, config, padded, width)
        return out
    chunks = Chunks(*(empty(out, rows, heads, n) for n in [size] * 4 + [CHUNK.value] * 2))
    _prepare_chunks[count_tiles(batch, CHUNK.value), heads](
        q, k, gates, step, sequences, chunks, size, config, padded, width
    )
    _run_chunks[grid](chunks, v, state, state.stride(0), step, out, size, padded, width, num_stages=2)
    return out
