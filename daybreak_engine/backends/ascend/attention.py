"""Implements attention, and sparse attention's top-k token selection, with torch_npu's fused operators.

Inputs are float32, and attention outputs have the KV cache's dtype. Cache tensors arrive as [pages, heads,
tokens, width] views of memory that is laid out as [pages, tokens, heads, width].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_core.architectures.state import StateLayout
from daybreak_engine.backends.ascend.metadata import PAGE_TOKENS, StepMetadata
from daybreak_engine.backends.ascend.tensors import cast, causal_mask, concat, filled, npu

HALF_TYPES = (torch.bfloat16, torch.float16)
LATENT_RANK, ROPE_SIZE, INDEX_SIZE = 512, 64, 128
MAX_LATENT_QUERIES = 16  # The maximum number of queries per sequence in one call of the operator for MLA.
UNMASKED, CAUSAL = 0, 3  # Values of `sparse_mode`.


def head_fallback_cause(dtype: torch.dtype, heads: int, kv_heads: int, size: int) -> str | None:
    """Return why torch_npu's fused attention cannot run this dtype, head count or head `size`, or None."""
    if dtype not in HALF_TYPES:
        return "float32"
    if size % 16 or size > 512:
        return f"head size {size}"
    if heads > 256 or heads > 64 * kv_heads or heads * size >= 65535:
        return f"{heads} heads over {kv_heads}"
    return None


def latent_fallback_cause(queries: Tensor, latents: Tensor, k_pe: Tensor | None) -> str | None:
    """Return why torch_npu's fused MLA operators cannot run these shapes or dtypes, or None if they can."""
    _, heads, rank = queries.shape
    rope_size = ROPE_SIZE if k_pe is None else k_pe.shape[3]
    if latents.dtype not in HALF_TYPES:
        return "float32"
    if (rank, rope_size) != (LATENT_RANK, ROPE_SIZE):
        return f"rank {rank}" if rank != LATENT_RANK else f"rotary size {rope_size}"
    return f"{heads} heads" if heads > 128 else None


def indexer_fallback_cause(queries: Tensor, keys: Tensor, count: int) -> str | None:
    """Return why `npu_lightning_indexer` cannot select the top `count` of these keys, or None if it can."""
    _, heads, size = queries.shape
    if keys.dtype not in HALF_TYPES:
        return "float32"
    if size != INDEX_SIZE or heads > 64:
        return f"{heads} heads of size {size}"
    if keys.shape[2] % 16:
        return f"pools of {PAGE_TOKENS // keys.shape[2]}"
    return None if count <= 2048 or (count <= 8192 and count % 1024 == 0) else f"top {count}"


def paged(queries: Tensor, keys: Tensor, values: Tensor, metadata: StepMetadata, scale: float) -> Tensor:
    """Return causal grouped-query attention over the paged KV cache, from torch_npu's fused operator.

    The operator's packed layout (TND) takes any mix of query lengths, but only heads of size 128. Other head
    sizes use the BSH layout, which needs the same number of queries from every sequence in a call.

    vllm-ascend and CANN's manual both use TND with a paged cache, although torch_npu's older documentation
    disagrees. That documentation also limits decode attention to 262,144 keys, without saying whether the
    limit applies to a paged cache. This function does not split longer contexts.
    """
    pages, kv_heads, _, size = keys.shape
    q, is_packed, outputs = cast(queries, keys.dtype), size == 128, []
    for call in metadata.calls(pages, max_rows=len(q), rectangular=not is_packed):
        rows, sequences = q[call.rows], len(call.lengths)
        is_masked = is_packed or len(rows) > sequences
        out, _ = npu.npu_fused_infer_attention_score_v2(
            rows.view(len(rows), -1, size) if is_packed else rows.view(sequences, -1, q.shape[1]),
            keys.transpose(1, 2).flatten(2),
            values.transpose(1, 2).flatten(2),
            input_layout="TND" if is_packed else "BSH",
            num_query_heads=q.shape[1] // size,
            num_key_value_heads=kv_heads,
            softmax_scale=scale,
            atten_mask=causal_mask(q.device) if is_masked else None,
            sparse_mode=CAUSAL if is_masked else UNMASKED,
            actual_seq_qlen=call.row_ends if is_packed else None,
            actual_seq_kvlen=call.lengths,
            block_table=call.page_table,
            block_size=PAGE_TOKENS,
        )
        outputs.append(out.view(len(rows), -1))
    return concat(outputs)


def full(
    queries: Tensor, keys: Tensor, values: Tensor, size: int, scale: float, dtype: torch.dtype
) -> Tensor:
    """Return bidirectional attention with no KV cache, as in a vision encoder, computed in `dtype`.

    `size` is the head size. Heads are zero-padded to a multiple of 16 channels for the NPU's operator.
    """
    q, k, v = (
        cast(F.pad(x.unflatten(1, (-1, size)), (0, -size % 16))[None], dtype) for x in (queries, keys, values)
    )
    out: Tensor = npu.npu_fused_infer_attention_score_v2(
        q,
        k,
        v,
        input_layout="BSND",
        num_query_heads=q.shape[2],
        num_key_value_heads=k.shape[2],
        softmax_scale=scale,
    )[0]
    return out[0, :, :, :size].flatten(1)


def zero_k_pe_bytes(layout: StateLayout, dtype: torch.dtype) -> int:
    """Return the extra bytes per KV cache page that MLA layers with no rotary keys need on the NPU.

    The NPU's MLA operators always require a rotary key cache (`k_pe`), so such layers share one all-zero
    tensor in its place. The result is 0 if no layer needs that tensor.
    """
    names = {state.name for state in layout.paged}
    needs_zeros = any(
        state.name.endswith("latents")
        and state.dtype is None
        and state.width == LATENT_RANK
        and state.name.replace("latents", "k_pe") not in names
        for state in layout.paged
    )
    return PAGE_TOKENS * ROPE_SIZE * dtype.itemsize if needs_zeros and dtype in HALF_TYPES else 0


def latent(
    queries: Tensor,
    q_pe: Tensor | None,
    latents: Tensor,
    k_pe: Tensor | None,
    metadata: StepMetadata,
    topk_indices: Tensor | None,
    scale: float,
) -> Tensor:
    """Return MLA attention in its absorbed form: sparse if `topk_indices` is given, and otherwise dense.

    The result is [tokens, heads, latent size]. The operators need a power-of-two number of heads, and the
    rotary parts `q_pe` and `k_pe`. Missing heads and rotary parts are filled with zeros.
    """
    (rows, heads, _), dtype = queries.shape, latents.dtype
    if q_pe is None or k_pe is None:
        q_pe = queries.new_zeros(rows, heads, ROPE_SIZE)
        k_pe = filled((*latents.shape[:3], ROPE_SIZE), 0, dtype, latents.device)
    padding = (1 << (heads - 1).bit_length()) - heads
    q, q_rope = (cast(F.pad(x, (0, 0, 0, padding)) if padding else x, dtype) for x in (queries, q_pe))
    if topk_indices is None:
        return _dense_latent(q, q_rope, latents, k_pe, metadata, scale)[:, :heads]
    out: Tensor = npu.npu_sparse_flash_attention(
        q,
        latents.transpose(1, 2),
        latents.transpose(1, 2),
        topk_indices[:, None].contiguous(),
        scale,
        query_rope=q_rope,
        key_rope=k_pe.transpose(1, 2),
        block_table=metadata.batch.page_table,
        actual_seq_lengths_query=metadata.row_ends,
        actual_seq_lengths_kv=metadata.lengths,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_block_size=1,
        sparse_mode=CAUSAL,
        attention_mode=2,  # The absorbed form, which is the only supported mode but not the default.
    )[0]
    return out[:, :heads]


def _dense_latent(
    q: Tensor, q_rope: Tensor, latents: Tensor, k_pe: Tensor, metadata: StepMetadata, scale: float
) -> Tensor:
    """Return dense MLA attention, splitting each sequence's queries into pieces that the NPU accepts.

    The operator takes at most 16 queries per sequence (`MAX_LATENT_QUERIES`), which makes long prompts slow.
    Each piece reads the whole context before it, so a prefill chunk of 2,048 tokens reads the context 128
    times. With DeepSeek's head sizes, the absorbed form also takes 1,088 multiplications per head, query and
    key, against 320 for the expanded form.
    """
    outputs = []
    for call in metadata.calls(len(latents), MAX_LATENT_QUERIES):
        rows, rope_rows = q[call.rows], q_rope[call.rows]
        is_decode = len(rows) == len(call.lengths)
        out, _ = npu.npu_fused_infer_attention_score_v2(
            rows[:, :, None] if is_decode else rows,
            latents,
            latents,
            query_rope=rope_rows[:, :, None] if is_decode else rope_rows,
            key_rope=k_pe,
            input_layout="BNSD_NBSD" if is_decode else "TND_NTD",
            num_query_heads=q.shape[1],
            num_key_value_heads=1,
            softmax_scale=scale,
            atten_mask=None if is_decode else causal_mask(q.device),
            sparse_mode=UNMASKED if is_decode else CAUSAL,
            actual_seq_qlen=None if is_decode else call.row_ends,
            actual_seq_kvlen=call.lengths,
            block_table=call.page_table,
            block_size=PAGE_TOKENS,
        )
        outputs.append(out.view(q.shape[1], len(rows), -1).transpose(0, 1))
    return concat(outputs)


def indexer_topk(
    queries: Tensor, head_weights: Tensor, keys: Tensor, metadata: StepMetadata, count: int
) -> Tensor:
    """Return the positions that each token attends to in sparse attention, using `npu_lightning_indexer`.

    The result is that of `Backend.indexer_topk`, except that the `count` selected keys are ordered by
    descending score rather than by position.
    """

    def best(row_ends: Tensor, lengths: Tensor, page_table: Tensor, mode: int) -> Tensor:
        entries: Tensor = npu.npu_lightning_indexer(
            cast(queries, keys.dtype),
            keys.transpose(1, 2),
            cast(head_weights, keys.dtype),
            actual_seq_lengths_query=row_ends,
            actual_seq_lengths_key=lengths,
            block_table=page_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=count,
            sparse_mode=mode,
        )[0]
        return entries[:, 0]

    batch, pool = metadata.batch, PAGE_TOKENS // keys.shape[2]
    if pool == 1:
        return best(metadata.row_ends, metadata.lengths, batch.page_table, CAUSAL)

    # The operator's causal mask admits one more key for each row, but a pooled key covers several rows. So
    # each row is passed as a sequence of its own, with no mask.
    finished = (batch.positions + 1) // pool
    entries = best(metadata.rows + 1, finished.clamp_min(1), metadata.page_table_by_token, UNMASKED)
    columns = torch.arange((count + 1) * pool - 1, dtype=torch.int32, device=keys.device)
    chosen = F.pad((entries[..., None] * pool + columns[:pool]).flatten(1), (0, pool - 1))
    num_selected = (finished.clamp_max(count) * pool)[:, None]
    unfinished = (finished * pool)[:, None] + columns - num_selected
    unfinished = unfinished.masked_fill(unfinished > batch.positions[:, None], -1)
    return torch.where(columns < num_selected, chosen, unfinished)
