"""Defines stand-ins for attention and the indexer. They never read past a sequence's length."""

import math
from itertools import pairwise

import torch

from tests.daybreak_engine.backends.ascend.check.stand_in import HALF, require, stand_in

POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)
RANKS = {"BSH": 3, "BSND": 4, "TND": 3, "TND_NTD": 3, "BNSD_NBSD": 4}


def _require_one_type(*tensors):
    types = {tensor.dtype for tensor in tensors if tensor is not None}
    require(len(types) == 1 and types < set(HALF), "the inputs have one 16-bit type")


def _context(cache, table, length):
    """Gather a sequence's first `length` tokens from a [blocks, block size, ...] cache."""
    blocks = -(-length // cache.shape[1])
    require(0 < blocks <= len(table), "the block table covers the sequence")
    require(table[:blocks].min() >= 0 and table[:blocks].max() < len(cache), "the blocks exist")
    return cache[table[:blocks]].flatten(0, 1)[:length].float()


def _spans(row_ends, lengths, table, rows):
    """Validate the batch's metadata, and give each sequence's rows, length and block table."""
    require(table is None or table.dtype == torch.int32, "the block table is int32")
    require(table is None or (table.ndim, len(table)) == (2, len(lengths)), "each sequence has its blocks")
    require(len(row_ends) == len(lengths), "each sequence has its lengths")
    require(row_ends == sorted(set(row_ends)) and row_ends[-1] == rows, "query lengths are cumulative")
    rows = [slice(*bounds) for bounds in pairwise([0, *row_ends])]
    return list(zip(rows, lengths, [None] * len(rows) if table is None else table, strict=True))


def _device_spans(row_ends, lengths, table, rows):
    require(row_ends.dtype == lengths.dtype == torch.int32, "lengths are int32")
    require(table is not None, "pages have a block table")
    return _spans(row_ends.tolist(), lengths.tolist(), table, rows)


def _visible(rows, length, sparse_mode):
    require(sparse_mode == 0 or (sparse_mode == 3 and rows <= length), "the mode is 0 or 3")
    return torch.ones(rows, length, dtype=torch.bool).tril(length - rows if sparse_mode else length)


def _attend(q, k, v, visible, scale):
    """Return attention of [rows, heads, size] queries over [length, KV heads, size] keys and values."""
    scores = torch.einsum("rgnd,lgd->gnrl", q.float().unflatten(1, (k.shape[1], -1)), k) * scale
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1).to(q.dtype).float()
    return torch.einsum("gnrl,lgd->rgnd", weights, v).flatten(1, 2).to(q.dtype)


@stand_in
def npu_fused_infer_attention_score_v2(
    query, key, value, query_rope, key_rope, atten_mask, actual_seq_qlen, actual_seq_kvlen, block_table,
    num_query_heads, num_key_value_heads, softmax_scale, input_layout, sparse_mode, block_size,
):  # fmt: skip
    heads, kv_heads = num_query_heads, num_key_value_heads or num_query_heads
    _require_one_type(query, key, value, query_rope, key_rope)
    require(query.ndim == RANKS.get(input_layout), "the query's rank is the layout's")
    require(key.shape == value.shape and key.numel() < 2**31, "keys and values are alike, and addressable")
    require(heads % kv_heads == 0 and heads <= 256, "the KV heads divide the heads")
    if sparse_mode:
        require(atten_mask is not None and atten_mask.shape == (2048, 2048), "mode 3 has the fixed mask")
        corner = atten_mask[:4, :4]
        require(corner.itemsize == 1 and corner.equal(torch.ones_like(corner).triu(1)), "the mask hides by 1")
    else:
        require(atten_mask is None, "mode 0 has no mask")

    def by_rows(x):
        if input_layout == "BSH":
            return x.flatten(0, 1).unflatten(1, (heads, -1))
        return x if x.ndim == 3 else (x if input_layout == "BSND" else x.transpose(1, 2)).flatten(0, 1)

    q, is_packed = by_rows(query), input_layout.startswith("TND")
    require(q.shape[1] == heads, "the query has the stated heads")
    require(is_packed == bool(actual_seq_qlen), "only packed queries have lengths")
    row_ends = actual_seq_qlen or [len(q) // len(query) * (n + 1) for n in range(len(query))]
    spans = _spans(row_ends, actual_seq_kvlen or [key.shape[1]] * len(key), block_table, len(q))
    max_rows, size = max(rows.stop - rows.start for rows, *_ in spans), q.shape[2]
    require(len(spans) <= 4096, "there are at most 4096 sequences")

    if query_rope is not None or key_rope is not None:
        require(query_rope is not None and key_rope is not None, "both rope parts are given")
        require(key.shape[1:] == (1, block_size, 512) and block_size in (16, 128), "the latents' block size")
        require(
            key_rope.shape == (*key.shape[:3], 64) == (*key.shape[:3], query_rope.shape[-1]), "rope is 64"
        )
        require(heads in POWERS_OF_TWO and kv_heads == 1 and size == 512, "the heads are a power of two")
        require(max_rows <= 16 and bool(sparse_mode) == (max_rows > 1), "1 query unmasked, or up to 16")
        q, parts = torch.cat([q, by_rows(query_rope)], 2), [x.transpose(1, 2) for x in (value, key, key_rope)]
    else:
        require(heads <= 64 * kv_heads and input_layout in ("BSH", "BSND", "TND"), "at most 64 heads share")
        require(size in (128, 192) if is_packed else size % 16 == 0 and size <= 512, "the head size")
        require(max(kv_heads, 0 if is_packed else heads) * size < 65535, "a row is under 65535")
        parts = [x.view(*x.shape[:2], kv_heads, size) for x in (value, key)]
        if block_table is not None:
            step = 128 if max_rows > 1 else 16
            require(key.ndim == 3 and key.shape[1] == block_size <= 512, "the cache has the block size")
            require(block_size % step == 0, f"the block size is a multiple of {step}")
    if block_table is not None:
        require(actual_seq_kvlen, "pages have lengths")
        require(sum(-(-n // block_size) for n in actual_seq_kvlen) <= len(key), "no more blocks than exist")

    outputs = []
    for sequence, (rows, length, table) in enumerate(spans):
        v, *k = (x[sequence].float() if table is None else _context(x, table, length) for x in parts)
        visible = _visible(rows.stop - rows.start, length, sparse_mode)
        outputs.append(_attend(q[rows], torch.cat(k, 2), v, visible, softmax_scale))
    out = torch.cat(outputs)
    if input_layout in ("TND_NTD", "BNSD_NBSD"):
        out = out.transpose(0, 1).contiguous()
        return out if is_packed else out.unflatten(1, (len(query), -1)), torch.empty(0)
    return out.reshape(query.shape), torch.empty(0)


@stand_in
def npu_lightning_indexer(
    query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query,
    layout_key, sparse_count, sparse_mode,
):  # fmt: skip
    _require_one_type(query, key, weights)
    require((layout_query, layout_key) == ("TND", "PA_BSND"), "the layouts are packed and paged")
    require(query.shape[2] == 128 and key.shape[2:] == (1, 128), "the head size is 128")
    require(query.shape[1] <= 64 and weights.shape == query.shape[:2], "at most 64 heads, each with a weight")
    require(key.shape[1] % 16 == 0 and key.shape[1] <= 1024, "the block size is a multiple of 16")
    require(1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "the count is supported")
    out = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    spans = _device_spans(actual_seq_lengths_query, actual_seq_lengths_key, block_table, len(query))
    for rows, length, table in spans:
        overlaps = (query[rows].float() @ _context(key, table, length)[:, 0].T).relu()
        scores = (weights[rows, :, None].float() * overlaps).sum(1)
        scores = scores.masked_fill(~_visible(len(scores), length, sparse_mode), -math.inf)
        best, places = scores.topk(min(sparse_count, length))
        out[rows, 0, : places.shape[1]] = places.masked_fill(best == -math.inf, -1)
    return out, query.new_empty(0)


@stand_in
def npu_sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, block_table, actual_seq_lengths_query,
    actual_seq_lengths_kv, query_rope, key_rope, layout_query, layout_kv, sparse_mode, attention_mode,
):  # fmt: skip
    require((layout_query, layout_kv) == ("TND", "PA_BSND"), "the layouts are packed and paged")
    require(attention_mode == 2, "the attention mode is 2")
    require(query_rope is not None and key_rope is not None, "both rope parts are given")
    _require_one_type(query, key, value, query_rope, key_rope)
    require(query.shape[1] in POWERS_OF_TWO and query.shape[2] == 512, "the heads are a power of two")
    require(key.shape == value.shape and key.shape[2:] == (1, 512), "the latents have 512 channels")
    require(
        (query_rope.shape, key_rope.shape) == ((*query.shape[:2], 64), (*key.shape[:3], 64)), "rope is 64"
    )
    require(key.shape[1] % 16 == 0 and key.shape[1] <= 1024, "the block size is a multiple of 16")
    require(
        sparse_indices.dtype == torch.int32 and sparse_indices.shape[:2] == (len(query), 1), "int32 lists"
    )
    listed, outputs = sparse_indices[:, 0].long(), []
    require((listed >= 0).int().diff().le(0).all(), "the valid indices come first")
    spans = _device_spans(actual_seq_lengths_query, actual_seq_lengths_kv, block_table, len(query))
    for rows, length, table in spans:
        v, *k = (_context(x, table, length) for x in (value, key, key_rope))
        require(listed[rows].max() < length, "the indices lie in the sequence")
        places = listed[rows].masked_fill(listed[rows] < 0, length)
        times = torch.zeros(len(places), length + 1).scatter_add(1, places, torch.ones(places.shape))[:, :-1]
        require(times.max() == 1, "no index is listed twice")
        visible = times.bool() & _visible(len(places), length, sparse_mode)
        q = torch.cat([query[rows], query_rope[rows]], 2)
        outputs.append(_attend(q, torch.cat(k, 2), v, visible, scale_value))
    return torch.cat(outputs), torch.empty(0), torch.empty(0)
