"""The gated delta rule: one kernel for a single token, and two for chunks of tokens.

The algebra is that of `daybreak_engine.backends.delta_rule`. All that a chunk needs but the state is computed
for every chunk at once, which leaves five small products for each in turn. The state stays in float32.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.triton.kernels.common import (
    Rows,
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
    decay_logits: Rows
    beta_logits: Rows
    a_log: Tensor
    dt_bias: Tensor


@dataclass(frozen=True)
class Form:
    group: int  # How many of the values' heads share a query and a key.
    decays: int  # For each head: its size, or 1.
    bound: float | None


class Chunks(NamedTuple):
    """Each is [rows, heads, size or CHUNK]."""

    queries: Tensor  # Decayed from the chunk's start.
    keys: Tensor  # Likewise.
    last_keys: Tensor  # Decayed to the chunk's end.
    decays: Tensor  # Over the whole chunk, in its first row.
    solvers: Tensor  # From the tokens' errors against the old state to what they write.
    overlaps: Tensor  # Of each query with the keys up to its own.


@triton.jit
def _load(x, row, head, channel, inside):
    return tl.load(x.data + row * x.row + head * x.head + channel, inside, 0.0)


@triton.jit
def _log_decay(gates, row, head, channel, inside, FORM: tl.constexpr):
    DECAYS: tl.constexpr = FORM.decays
    BOUND: tl.constexpr = FORM.bound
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
    """The addresses of this program's part of its sequence's state, and which of them exist."""
    slot = tl.load(step.slots + tl.program_id(0)).to(tl.int64)
    return state + slot * slot_size + (head * SIZE + key) * SIZE + value, (key < SIZE) & (value < SIZE)


@kernel
def _step(
    queries, keys, values, gates, state, slot_size, step, out,
    SIZE: tl.constexpr, FORM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key, value = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    key_head = head // FORM.group
    q, k = _load(queries, row, key_head, key, key < SIZE), _load(keys, row, key_head, key, key < SIZE)
    q *= tl.rsqrt(tl.sum(q * q, 0, keep_dims=True) + 1e-6) * SIZE**-0.5
    k *= tl.rsqrt(tl.sum(k * k, 0, keep_dims=True) + 1e-6)
    beta = 1 / (1 + tl.exp(-tl.load(gates.beta_logits.data + row * gates.beta_logits.row + head)))
    at, inside = _state_tile(state, slot_size, step, head, key, value, SIZE)
    memory = tl.load(at, inside, 0.0) * tl.exp(_log_decay(gates, row, head, key, key < SIZE, FORM))
    error = _load(values, row, head, value, value < SIZE) - tl.sum(k * memory, 0, keep_dims=True)
    memory += k * (beta * error)
    tl.store(at, memory, inside)
    result = tl.sum(q * memory, 0, keep_dims=True)
    tl.store(out + (row * tl.num_programs(1) + head) * SIZE + value, result, value < SIZE)


@kernel
def _prepare_chunks(
    queries, keys, gates, step, sequences, chunks,
    SIZE: tl.constexpr, FORM: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr,
):  # fmt: skip
    _, _, first_row, end = locate(step, sequences, tl.program_id(0), CHUNK)
    if first_row >= end:
        return
    late, early, head = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.program_id(1)
    row, whole = (first_row + late).to(tl.int64), tl.arange(0, KEYS)[None, :]
    vector, is_row = row * tl.num_programs(1) + head, row < end
    key_head = head // FORM.group
    whole_q = _load(queries, row, key_head, whole, is_row & (whole < SIZE))
    whole_k = _load(keys, row, key_head, whole, is_row & (whole < SIZE))
    q_scale = tl.rsqrt(tl.sum(whole_q * whole_q, 1, keep_dims=True) + 1e-6) * SIZE**-0.5
    k_scale = tl.rsqrt(tl.sum(whole_k * whole_k, 1, keep_dims=True) + 1e-6)

    key_overlaps, overlaps = tl.full((CHUNK, CHUNK), 0, tl.float32), tl.full((CHUNK, CHUNK), 0, tl.float32)
    for first in range(0, SIZE, SLICE):
        channel = first + tl.arange(0, SLICE)[None, :]
        inside, place = is_row & (channel < SIZE), vector * SIZE + channel
        q = _load(queries, row, key_head, channel, inside) * q_scale
        k = _load(keys, row, key_head, channel, inside) * k_scale
        total = tl.cumsum(_log_decay(gates, row, head, channel, inside, FORM), 0)
        last = tl.min(total, 0, keep_dims=True)
        # Only differences are exponentiated: a decay's inverse may overflow.
        earlier_keys = tl.exp(tl.minimum(total[:, None, :] - total[None, :, :], 0.0)) * k[None, :, :]
        key_overlaps += tl.sum(earlier_keys * k[:, None, :], 2)
        overlaps += tl.sum(earlier_keys * q[:, None, :], 2)
        tl.store(chunks.queries + place, q * tl.exp(total), inside)
        tl.store(chunks.keys + place, k * tl.exp(total), inside)
        tl.store(chunks.last_keys + place, k * tl.exp(last - total), inside)
        tl.store(chunks.decays + place, tl.exp(last), inside & (late == 0))

    beta = 1 / (1 + tl.exp(-_load(gates.beta_logits, row, 0, head, is_row)))
    lower = tl.where(early < late, beta * key_overlaps, 0.0)
    # The inverse of 1 + lower, over diagonal blocks that double. A power series would cancel badly.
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
    head, heads = tl.program_id(1), tl.num_programs(1)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    at, inside = _state_tile(state, slot_size, step, head, key[:, None], value, SIZE)
    memory, end = tl.load(at, inside, 0.0), tl.load(step.row_starts + tl.program_id(0) + 1)
    for first_row in range(tl.load(step.row_starts + tl.program_id(0)), end, CHUNK):
        row = (first_row + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
        vector, is_row = row * heads + head, row < end
        wide, is_wide = vector * SIZE + key[None, :], is_row & (key[None, :] < SIZE)
        square = vector * CHUNK + tl.arange(0, CHUNK)[None, :]
        errors = _load(values, row, head, value, is_row & (value < SIZE))
        errors -= dot(tl.load(chunks.keys + wide, is_wide, 0.0), memory)
        writes = dot(tl.load(chunks.solvers + square, is_row, 0.0), errors)
        result = dot(tl.load(chunks.queries + wide, is_wide, 0.0), memory)
        result += dot(tl.load(chunks.overlaps + square, is_row, 0.0), writes)
        tl.store(out + vector * SIZE + value, result, is_row & (value < SIZE))
        decay_at = chunks.decays + (tl.cast(first_row, tl.int64) * heads + head) * SIZE + key
        memory *= tl.load(decay_at, key < SIZE, 0.0)[:, None]
        memory += dot(tl.trans(tl.load(chunks.last_keys + wide, is_wide, 0.0)), writes)
    tl.store(at, memory, inside)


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
    form = Form(heads // keys.shape[1], gates.decay_logits.data.shape[2], bound)
    q, k, v, padded = as_rows(queries), as_rows(keys), as_rows(values), power_of_two(size, 16)
    out, width = empty(queries, rows, heads * size), min(padded, 32)
    grid = sequences, heads, cdiv(size, width)
    if rows == sequences:
        _step[grid](q, k, v, gates, state, state.stride(0), step, out, size, form, padded, width)
        return out
    chunks = Chunks(*(empty(out, rows, heads, n) for n in [size] * 4 + [CHUNK.value] * 2))
    _prepare_chunks[count_tiles(batch, CHUNK.value), heads](
        q, k, gates, step, sequences, chunks, size, form, padded, width
    )
    _run_chunks[grid](chunks, v, state, state.stride(0), step, out, size, padded, width, num_stages=2)
    return out
