"""Implements paged attention. One kernel serves grouped-query attention, dense MLA and sparse MLA.

A query tile covers several tokens and the query heads that share a KV head, so each key is loaded once for
the whole tile. MLA uses its absorbed form, in prefill too. If there are too few tiles to fill the GPU, as in
decode, each tile's context is also split among programs (split-KV), and a second kernel merges the results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages, Pages
from daybreak_engine.backends.triton.kernels.common import (
    TILE_VALUES,
    GpuProperties,
    as_pages,
    as_rows,
    as_step,
    cdiv,
    count_tiles,
    dot,
    downcast,
    empty,
    kernel,
    locate,
    power_of_two,
    with_scales,
)

# The minimum number of keys in a split. It is a multiple of every tile's number of keys.
MIN_SPLIT = tl.constexpr(128)
MAX_SPLITS = 64
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# The running maximum of a row that has seen no key. With -inf, the softmax would give NaN.
EMPTY_MAX = tl.constexpr(-1e30)


@triton.jit
def load_queries(x, row, head, is_row, DTYPE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    channel = tl.arange(0, COLUMNS)[None, :]
    at = x.data + (row * x.row + head * x.head)[:, None] + channel
    return downcast(tl.load(at, is_row[:, None] & (channel < WIDTH), 0.0), DTYPE)


@triton.jit
def load_entries(pages, page, head, entry, is_entry, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    channel = tl.arange(0, COLUMNS)[None, :]
    at = pages.data + (page * pages.page + head * pages.head + entry * pages.entry)[:, None]
    return tl.load(at + channel * pages.channel, is_entry[:, None] & (channel < WIDTH), 0.0)


@triton.jit
def load_scales(scales, page, head, entry, is_entry):
    at = scales.data + page * scales.page + head * scales.head + entry * scales.entry
    return tl.load(at, is_entry, 0.0)[None, :]


@triton.jit
def upcast(x, DTYPE: tl.constexpr):
    """Convert `x` to `DTYPE` if `x` is int8, which is exact even in bfloat16. Leave other dtypes as is."""
    if x.dtype == tl.int8:
        x = x.to(tl.float32).to(DTYPE)
    return x


@kernel
def _attend(
    queries, q_pe, keys, key_scales, values, value_scales, k_pe, topk_indices, top_k,
    step, sequences, out, lse, scale, splits, heads,
    DTYPE: tl.constexpr,
    GROUP: tl.constexpr, PAGE: tl.constexpr, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Compute paged attention for one tile of queries over one split-KV part of the context (online softmax).

    `WIDTHS` holds the widths of a key, a value and `k_pe`, and `COLUMNS` holds those widths padded to powers
    of two. With an int8 cache, the dot products use the raw int8 values. A token's key scale is then applied
    to its score, and its value scale to its softmax weight.
    """
    sequence, _, first_row, end = locate(step, sequences, tl.program_id(0), TOKENS)
    if first_row >= end:
        return
    BLOCKS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    key_head, split = (tl.program_id(1) // BLOCKS).to(tl.int64), tl.program_id(2)
    token = tl.arange(0, ROWS) // HEADS
    member = tl.program_id(1) % BLOCKS * HEADS + tl.arange(0, ROWS) % HEADS
    row, head = (first_row + token).to(tl.int64), key_head * GROUP + member
    is_row = (token < TOKENS) & (row < end) & (member < GROUP)
    q = load_queries(queries, row, head, is_row, DTYPE, WIDTHS[0], COLUMNS[0])
    if k_pe is not None:
        K_PE_DTYPE: tl.constexpr = k_pe.data.dtype.element_ty
        q_rope = load_queries(q_pe, row, head, is_row, K_PE_DTYPE, WIDTHS[2], COLUMNS[2])

    first_position = tl.load(step.positions + first_row)
    length = first_position + tl.minimum(end - first_row, TOKENS)
    if topk_indices is not None:
        length = tl.minimum(length, top_k)
    span = (length + splits * MIN_SPLIT - 1) // (splits * MIN_SPLIT) * MIN_SPLIT
    max_score, total = tl.full((ROWS,), EMPTY_MAX, tl.float32), tl.full((ROWS,), 0, tl.float32)
    acc = tl.full((ROWS, COLUMNS[1]), 0, tl.float32)
    for first in range(split * span, tl.minimum((split + 1) * span, length), KEYS):
        position = first + tl.arange(0, KEYS)
        is_key = position < length
        if topk_indices is not None:
            position = tl.load(topk_indices + first_row.to(tl.int64) * top_k + position, is_key, -1)
            is_key = position >= 0
        page = tl.load(step.table + sequence * step.table_row + position // PAGE, is_key, 0).to(tl.int64)
        entry = position % PAGE
        k = upcast(load_entries(keys, page, key_head, entry, is_key, WIDTHS[0], COLUMNS[0]), DTYPE)
        scores = dot(q, tl.trans(k))
        if key_scales is not None:
            factors = load_scales(key_scales, page, key_head, entry, is_key)
            scores *= factors
        if k_pe is not None:
            k_rope = load_entries(k_pe, page, 0, entry, is_key, WIDTHS[2], COLUMNS[2])
            scores = dot(q_rope, tl.trans(k_rope), scores)
        is_visible = is_key[None, :] & (position[None, :] <= first_position + token[:, None])
        scores = tl.where(is_visible, scores * scale, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        if values is None:
            v = k
        else:
            v = upcast(load_entries(values, page, key_head, entry, is_key, WIDTHS[1], COLUMNS[1]), DTYPE)
        if value_scales is not None:
            factors = load_scales(value_scales, page, key_head, entry, is_key)
        scaled = weights if key_scales is None else weights * factors
        acc = dot(downcast(scaled, DTYPE), v, acc * rescale[:, None])
        max_score, total = new_max, total * rescale + tl.sum(weights, 1)

    part, channel = (row * heads + head) * splits + split, tl.arange(0, COLUMNS[1])[None, :]
    total = tl.maximum(total, 1.0)  # The best key has weight 1, so this changes only an empty sum.
    if lse is not None:
        tl.store(lse + part, max_score + tl.log2(total), is_row)
        is_row &= max_score != EMPTY_MAX
    inside = is_row[:, None] & (channel < WIDTHS[1])
    tl.store(out + part[:, None] * WIDTHS[1] + channel, acc / total[:, None], inside)


@kernel
def _merge(
    parts, lse, out, vectors, splits, width,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Merge the partial outputs `parts` of split-KV attention into `out`, weighted by their base-2 `lse`."""
    vector = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    split = tl.arange(0, SPLITS)[None, :, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    logs = tl.load(lse + vector * splits + split, (vector < vectors) & (split < splits), EMPTY_MAX)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    values = tl.load(
        parts + (vector * splits + split) * width + column, (logs != EMPTY_MAX) & (column < width), 0.0
    )
    acc = tl.sum(weights * values, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + vector * width + column, acc, (vector < vectors) & (column < width))


def attend(
    queries: Tensor, q_pe: Tensor | None, keys: Pages, values: Pages | None,
    k_pe: Tensor | None, batch: ForwardBatch, topk_indices: Tensor | None, scale: float,
    kv_dtype: torch.dtype, gpu: GpuProperties,
) -> Tensor:  # fmt: skip
    """Return causal attention of [tokens, heads, width] queries over the paged KV cache.

    For MLA, `values` is None and `keys` holds the latents, which serve as both keys and values. If
    `topk_indices` is given, each token attends only to the positions in its row of `topk_indices`.

    The result is float32 [tokens, heads * value width]. The dot products run in the dtype of `keys`.
    `kv_dtype` matters only for an int8 cache, which is multiplied in float32 if `kv_dtype` is float32, and
    otherwise in bfloat16.
    """
    if isinstance(keys, Int8Pages):  # A softmax weight times a scale could underflow in float16.
        dtype = torch.float32 if kv_dtype == torch.float32 else torch.bfloat16
    else:
        dtype = keys.dtype
    (rows, heads, width), (_, key_heads, page, _), sequences = queries.shape, keys.shape, len(batch.slots)
    widths = (
        width,
        width if values is None else values.shape[3],
        0 if k_pe is None else k_pe.shape[3],
    )
    columns, group = tuple(power_of_two(width, 16) for width in widths), heads // key_heads

    # The accumulator is [tile rows, value width], and must fit in registers.
    is_wide, is_float32 = columns[1] > 256, dtype == torch.float32
    max_rows = (16 if columns[1] > 128 else 32) if is_float32 else (32 if is_wide else 64)
    tile_heads = min(power_of_two(group), max_rows)
    tokens = 1 if topk_indices is not None or rows == sequences else max_rows // tile_heads
    tile_rows, tile_keys = max(16, tokens * tile_heads), (64 if columns[1] <= 128 else 32) // (1 + is_float32)
    key_bytes = dtype.itemsize * (columns[0] + (widths[2] if values is None else columns[1]))
    # Triton divides its pipeline stages among dependent loads: the top-k index if any, the page id, and the
    # key.
    buffers = gpu.stages(tile_keys * key_bytes, (2 * tile_rows + tile_keys) * key_bytes, maximum=2)
    stages = 1 + buffers * (2 if topk_indices is None else 3)

    tiles, blocks = count_tiles(batch, tokens), key_heads * cdiv(group, tile_heads)
    max_keys = batch.page_table.shape[1] * page if topk_indices is None else topk_indices.shape[1]
    splits = gpu.splits(tiles * blocks, min(MAX_SPLITS, cdiv(max_keys, MIN_SPLIT.value)))
    out, vectors = empty(queries, rows, heads * widths[1]), rows * heads
    parts, lse = out, None
    if splits > 1:
        parts, lse = empty(out, vectors, splits, widths[1]), empty(out, vectors, splits)
    _attend[tiles, blocks, splits](
        as_rows(queries), None if q_pe is None else as_rows(q_pe), *with_scales(keys),
        *((None, None) if values is None else with_scales(values)),
        None if k_pe is None else as_pages(k_pe),
        None if topk_indices is None else topk_indices.contiguous(), 0 if topk_indices is None else max_keys,
        as_step(batch), sequences, parts, lse, scale * math.log2(math.e), splits, heads,
        DTYPES[dtype], group, page, widths, columns, tile_rows, tokens, tile_heads, tile_keys,
        num_warps=8 if is_wide else 4, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        padded, tile_columns = (8 if splits <= 8 else MAX_SPLITS), min(columns[1], 64)
        tile_vectors = max(1, TILE_VALUES // (padded * tile_columns))
        grid = cdiv(vectors, tile_vectors), cdiv(widths[1], tile_columns)
        _merge[grid](parts, lse, out, vectors, splits, widths[1], tile_vectors, padded, tile_columns)
    return out
