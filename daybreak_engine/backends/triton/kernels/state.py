"""Implements rotary embeddings, KV cache writes, the pooling of indexer keys, and the causal convolution.

Key pooling and the convolution save a sequence's last few tokens in its recurrent state slot for the next
step. Only the program with the sequence's first tile of tokens reads the slot, so that program also updates
the slot, after a barrier.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages, Pages
from daybreak_engine.backends.triton.kernels.common import (
    as_pages,
    as_rows,
    as_step,
    cdiv,
    count_tiles,
    downcast,
    empty,
    kernel,
    locate,
    power_of_two,
    row_tile,
    with_scales,
)
from kvstore.keys import BLOCK_TOKENS

TILE_TOKENS = 16
# Adding and then subtracting this rounds a float32 to an integer.
ROUNDING_OFFSET = tl.constexpr(1.5 * 2**23)


@kernel
def _apply_rotary_emb(
    x, cos_sin, vectors, heads, pairs, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    vector = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    pair, row = tl.arange(0, COLUMNS)[None, :], vector // heads
    inside = (vector < vectors) & (pair < pairs)
    cos = tl.load(cos_sin.data + row * cos_sin.row + pair, inside, 0.0)
    sin = tl.load(cos_sin.data + row * cos_sin.row + pairs + pair, inside, 0.0)
    first_at = x.data + row * x.row + vector % heads * x.head + pair * (2 if INTERLEAVED else 1)
    second_at = first_at + (1 if INTERLEAVED else pairs)
    first, second = tl.load(first_at, inside, 0.0), tl.load(second_at, inside, 0.0)
    tl.debug_barrier()  # Several threads may hold one value, and all must read before one writes.
    tl.store(first_at, first * cos - second * sin, inside)
    tl.store(second_at, second * cos + first * sin, inside)


def apply_rotary_emb(x: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    assert x.stride(2) == 1, "The rotation is in place, so it must not be applied to a copy."
    vectors, pairs = x.shape[:2].numel(), cos_sin.shape[1] // 2
    rows, columns, _ = row_tile(pairs, maximum=16)
    _apply_rotary_emb[(cdiv(vectors, rows),)](
        as_rows(x), as_rows(cos_sin), vectors, x.shape[1], pairs, interleaved, rows, columns
    )


@triton.jit
def _write(pages, step, sequence, entry, is_entry, head, channel, is_channel, x, limit, PAGE: tl.constexpr):
    """Store `x`, clamped to +/-`limit`, in the paged KV cache `pages`, using the page table of `sequence`.

    `entry` holds the indices within the sequence. `is_entry` and `is_channel` are the bounds masks.
    """
    page = tl.load(step.table + sequence * step.table_row + entry // PAGE, is_entry, 0).to(tl.int64)
    at = pages.data + page * pages.page + entry % PAGE * pages.entry + head * pages.head
    stored = downcast(tl.minimum(tl.maximum(x, -limit), limit), pages.data.dtype.element_ty)
    tl.store(at + channel * pages.channel, stored, is_entry & is_channel)


@kernel
def _reshape_and_cache(
    x, pages, step, sequences, limit, heads,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence, _, first_row, end = locate(step, sequences, tl.program_id(0), TOKENS)
    row = (first_row + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column = row < end, column < heads * WIDTH
    values = tl.load(x.data + row * x.row + column, is_row & is_column, 0.0)
    position = tl.load(step.positions + row, is_row, 0)
    _write(
        pages,
        step,
        sequence,
        position,
        is_row,
        column // WIDTH,
        column % WIDTH,
        is_column,
        values,
        limit,
        PAGE,
    )


@kernel
def _store_int8(
    x, codes, scales, step, sequences,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Quantize one KV head of a tile of tokens to int8, and write the values and scales to the KV cache."""
    sequence, _, first_row, end = locate(step, sequences, tl.program_id(0), TOKENS)
    row, head = (first_row + tl.arange(0, TOKENS)).to(tl.int64)[:, None], tl.program_id(1)
    channel = tl.arange(0, COLUMNS)[None, :]
    is_row, is_channel = row < end, channel < WIDTH
    values = tl.load(x.data + row * x.row + head * WIDTH + channel, is_row & is_channel, 0.0)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) * (1 / 127)
    rounded = (tl.div_rn(values, scale) + ROUNDING_OFFSET) - ROUNDING_OFFSET
    position = tl.load(step.positions + row, is_row, 0)
    _write(codes, step, sequence, position, is_row, head, channel, is_channel, rounded, 127.0, PAGE)
    _write(scales, step, sequence, position, is_row, head, 0, is_row, scale, float("inf"), PAGE)


def reshape_and_cache(x: Tensor, pages: Pages, batch: ForwardBatch) -> None:
    (_, heads, page, width), (tokens, columns) = pages.shape, _tile(x, batch)
    if isinstance(pages, Int8Pages):
        max_tokens, columns, _ = row_tile(width)
        tokens = min(tokens, max_tokens)
        _store_int8[count_tiles(batch, tokens), heads](
            as_rows(x), *with_scales(pages), as_step(batch), len(batch.slots), width, page, tokens, columns
        )
        return
    _reshape_and_cache[count_tiles(batch, tokens), cdiv(x.shape[1], columns)](
        as_rows(x), as_pages(pages), as_step(batch), len(batch.slots), torch.finfo(pages.dtype).max, heads,
        width, page, tokens, columns,
    )  # fmt: skip


def _tile(x: Tensor, batch: ForwardBatch) -> tuple[int, int]:
    """Return the (tokens, columns) tile size for the cache write and convolution kernels.

    A tile has one token in a decode step, and `TILE_TOKENS` tokens otherwise.
    """
    tokens, columns = (1, 1024) if len(x) == len(batch.slots) else (TILE_TOKENS, 128)
    return tokens, min(columns, power_of_two(x.shape[1]))


@kernel
def _pool_and_cache(
    keys, gates, gate_bias, open_pools, slot_size, pages, step, sequences, limit, width,
    POOL: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compress each complete group of `POOL` tokens' indexer keys into one key, and write it to `pages`.

    `Backend.pool_and_cache` defines the result. Each program handles the groups that end among its `TOKENS`
    tokens, as a [groups, POOL, channels] tile. The keys and gates of a sequence's last, incomplete group are
    saved in `open_pools` for the next step.
    """
    sequence, start, first_row, end = locate(step, sequences, tl.program_id(0), TOKENS)
    offset = tl.load(step.positions + start) - start  # A row plus this offset is its position.
    entry = (first_row + offset) // POOL + tl.arange(0, TOKENS // POOL)[:, None, None]
    member, channel = tl.arange(0, POOL)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    is_finished, is_channel = (entry + 1) * POOL - offset <= end, channel < width
    row = (entry * POOL + member - offset).to(tl.int64)
    is_new, is_kept = is_finished & is_channel & (row >= start), is_finished & is_channel & (row < start)
    kept = open_pools + tl.load(step.slots + sequence).to(tl.int64) * slot_size + member * width + channel
    kept_at = tl.broadcast_to(kept, is_kept.shape)
    k = tl.load(keys.data + row * keys.row + channel, is_new, 0.0) + tl.load(kept_at, is_kept, 0.0)
    g = tl.load(gates.data + row * gates.row + channel, is_new, 0.0) + tl.load(
        kept_at + POOL * width, is_kept, 0.0
    )
    g += tl.load(gate_bias + member * width + channel, is_channel, 0.0)
    weights = tl.exp(g - tl.max(g, 1, keep_dims=True))
    pooled = tl.sum(weights * k, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    _write(pages, step, sequence, entry, is_finished, 0, channel, is_channel, pooled, limit, PAGE)

    tl.debug_barrier()
    last = ((end + offset) // POOL * POOL + member - offset).to(tl.int64)
    is_open = (first_row == start) & (last >= start) & (last < end) & is_channel
    tl.store(kept, tl.load(keys.data + last * keys.row + channel, is_open), is_open)
    tl.store(kept + POOL * width, tl.load(gates.data + last * gates.row + channel, is_open), is_open)


def pool_and_cache(
    keys: Tensor, gates: Tensor, gate_bias: Tensor, open_pools: Tensor, pages: Tensor, batch: ForwardBatch
) -> None:
    pool, width = gate_bias.shape
    _pool_and_cache[(count_tiles(batch, BLOCK_TOKENS),)](
        as_rows(keys), as_rows(gates), gate_bias.contiguous(), open_pools, open_pools.stride(0),
        as_pages(pages), as_step(batch), len(batch.slots), torch.finfo(pages.dtype).max, width,
        pool, pages.shape[2], BLOCK_TOKENS, power_of_two(width),
    )  # fmt: skip


@triton.jit
def _load_conv_inputs(x, past, row, start, column, inside, width, PAST: tl.constexpr):
    """Load the causal convolution's inputs for the tokens at batch indices `row`.

    `start` is the index of the sequence's first token in this step. Inputs from `start` on are read from `x`.
    Earlier inputs are read from `past`, the `PAST` inputs that were saved by previous steps.
    """
    new = tl.load(x.data + row.to(tl.int64) * x.row + column, inside & (row >= start), 0.0)
    return new + tl.load(past + (row - start + PAST) * width + column, inside & (row < start), 0.0)


@kernel
def _causal_conv1d(
    x, conv_weight, conv_state, slot_size, step, sequences, out, width,
    PAST: tl.constexpr, PAST_ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence, start, first_row, end = locate(step, sequences, tl.program_id(0), TOKENS)
    row = first_row + tl.arange(0, TOKENS)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < end) & (column < width)
    past = conv_state + tl.load(step.slots + sequence).to(tl.int64) * slot_size
    total = tl.full((TOKENS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(PAST + 1):
        weights = tl.load(conv_weight.data + tap * conv_weight.row + column, column < width, 0.0)
        total += weights * _load_conv_inputs(x, past, row + tap - PAST, start, column, inside, width, PAST)
    tl.store(out + row.to(tl.int64) * width + column, total / (1 + tl.exp(-total)), inside)

    if first_row == start:
        age = tl.arange(0, PAST_ROWS)[:, None]
        is_kept = (age < PAST) & (column < width)
        latest = _load_conv_inputs(x, past, end - PAST + age, start, column, is_kept, width, PAST)
        tl.debug_barrier()
        tl.store(past + age * width + column, latest, is_kept)


def causal_conv1d(x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: ForwardBatch) -> Tensor:
    out, past, (tokens, columns) = empty(x, *x.shape), len(conv_weight) - 1, _tile(x, batch)
    tokens = tokens if tokens == 1 else power_of_two(past, tokens)
    _causal_conv1d[count_tiles(batch, tokens), cdiv(x.shape[1], columns)](
        as_rows(x), as_rows(conv_weight), conv_state, conv_state.stride(0), as_step(batch),
        len(batch.slots), out, x.shape[1], past, power_of_two(past), tokens, columns,
    )  # fmt: skip
    return out
