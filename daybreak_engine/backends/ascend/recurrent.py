"""Implements the operators that carry per-sequence state between steps, in plain tensor code for the NPU.

These are the causal convolution, the pooling of indexer keys, and the gated delta rule. torch_npu has no
operators for the convolution, key pooling or KDA, and its operators for Gated DeltaNet keep the state in
bfloat16 rather than float32. No function here loops over tokens, and in a decode step none reads a sequence's
length on the host.
"""

from functools import cache
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.ascend.metadata import StepMetadata
from daybreak_engine.backends.ascend.tensors import concat, write_rows

CHUNK = 64  # The tokens in one chunk of the delta rule's prefill.


def causal_conv1d(x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: StepMetadata) -> Tensor:
    slots, past = metadata.batch.slots, len(conv_weight) - 1
    inputs = torch.cat([x, conv_state.index_select(0, slots).flatten(0, 1)])
    # For each filter tap and row, find the input to read: one of this step's rows, or one from `conv_state`.
    back = torch.arange(past, -1, -1, dtype=torch.int32, device=x.device)[:, None]
    in_conv_state = len(x) + (metadata.sequences + 1) * past + metadata.rows_before - back
    sources = torch.where(back <= metadata.rows_before, metadata.rows - back, in_conv_state)
    total = inputs.index_select(0, sources[0]) * conv_weight[0]
    for tap in range(1, len(conv_weight)):
        total = torch.addcmul(total, inputs.index_select(0, sources[tap]), conv_weight[tap])
    write_rows(
        conv_state, slots, inputs.index_select(0, sources[1:].index_select(1, metadata.last_rows).T.flatten())
    )
    return F.silu(total)


def pooled_keys(
    keys: Tensor, gates: Tensor, gate_bias: Tensor, open_pools: Tensor, metadata: StepMetadata
) -> Tensor:
    """Return, for each token, the gate-weighted mean of the indexer keys in its group of consecutive tokens.

    A group has `len(gate_bias)` tokens, as in `Backend.pool_and_cache`. The result is meaningless for a token
    whose group is still incomplete. The keys and gates of each sequence's incomplete group are saved in
    `open_pools` for the next step.
    """
    batch, pool = metadata.batch, len(gate_bias)
    kept = open_pools.index_select(0, batch.slots).transpose(1, 2).flatten(0, 1)
    tokens = torch.cat([torch.stack([keys, gates], dim=1), kept])
    pool_offsets = torch.arange(pool, dtype=torch.int32, device=keys.device)
    back = (batch.positions % pool)[:, None] - pool_offsets
    in_step = torch.minimum(
        metadata.rows[:, None] - back, metadata.last_rows.index_select(0, metadata.sequences)[:, None]
    )
    in_slot = len(keys) + metadata.sequences[:, None] * pool + pool_offsets
    sources = torch.where(back <= metadata.rows_before[:, None], in_step, in_slot)
    members = tokens.index_select(0, sources.flatten()).unflatten(0, (-1, pool))
    write_rows(open_pools, batch.slots, members.index_select(0, metadata.last_rows).transpose(1, 2))
    return torch.sum((members[:, :, 1] + gate_bias).softmax(1) * members[:, :, 0], 1)


def delta_rule(inputs: tuple[Tensor, ...], state: Tensor, metadata: StepMetadata) -> Tensor:
    """Return the gated delta rule's output, and update each sequence's recurrent `state`.

    `inputs` is (queries, keys, values, log decays, beta), from `daybreak_engine.backends.delta_rule.prepare`.
    Adjacent sequences with the same number of tokens in this step are computed as one batch.
    """
    outputs, first, row = [], 0, 0
    for tokens, same_size in groupby(
        stop - start for start, stop in pairwise(metadata.extents.row_starts.tolist())
    ):
        count = len(list(same_size))
        slots = metadata.batch.slots[first : first + count]
        parts = [x[row : row + count * tokens].unflatten(0, (count, tokens)).transpose(1, 2) for x in inputs]
        out, after = (_one_token if tokens == 1 else chunked)(state.index_select(0, slots), *parts)
        write_rows(state, slots, after)
        outputs.append(out.transpose(1, 2).reshape(count * tokens, -1))
        first, row = first + count, row + count * tokens
    return concat(outputs)


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp().mT
    state = torch.addcmul(state, k.mT, beta * (v - k @ state))
    return q @ state, state


def chunked(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule over a prefill in chunks of tokens, and return (outputs, new recurrent state).

    The inputs and outputs are [sequences, heads, tokens, ...]. `state` is [sequences, heads, key size, value
    size], and is not modified. The new state has its first two dimensions merged.

    The value that a token writes to the state depends linearly on the earlier tokens' writes. That linear
    system is solved for all chunks at once with matmuls, so only the state passes from chunk to chunk.
    Padding tokens write nothing and cause no decay.
    """
    tokens, (sequences, heads) = q.shape[2], state.shape[:2]
    size = min(CHUNK, 1 << (tokens - 1).bit_length())
    q, k, v, log_decay, beta = (
        F.pad(x, (0, 0, 0, -tokens % size)).reshape(sequences * heads, -1, size, x.shape[3]).transpose(0, 1)
        for x in (q, k, v, log_decay, beta)
    )
    total = log_decay.cumsum(2)
    query_overlaps, inverse = _within_chunks(q, k, total, beta)
    from_start, to_end = total.exp(), (total[:, :, -1:] - total).exp()
    own_writes, state_reads = inverse @ (beta * v), inverse @ (beta * k * from_start)
    q, k, outputs, state = q * from_start, (k * to_end).mT, [], state.flatten(0, 1)
    for chunk in range(len(q)):
        writes = own_writes[chunk] - state_reads[chunk] @ state
        outputs.append(q[chunk] @ state + query_overlaps[chunk] @ writes)
        state = from_start[chunk, :, -1, :, None] * state + k[chunk] @ writes
    return concat(outputs, 1)[:, :tokens].unflatten(0, (sequences, heads)), state


def _within_chunks(q: Tensor, k: Tensor, total: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the two [chunk size, chunk size] matrices that the chunked delta rule needs for each chunk.

    Return (the causal query-key products, the inverse of I + beta * the strictly causal key-key products).
    Each product includes the decay between its two tokens, which comes from the cumulative log decay `total`.

    Both matrices are built from diagonal blocks of 1, 2, 4... tokens. The decay between two tokens is split
    at the boundary between their blocks, so that both factors are at most 1. The inverse uses block
    substitution, because a power series would lose all precision on repeated tokens.
    """
    inverse, corners = _blocks(q.shape[2], q.device)
    query_overlaps = inverse * (q * k).sum(-1, keepdim=True)
    for level, corner in enumerate(corners):
        pairs = total.unflatten(2, (-1, 2 << level))
        to_middle = (-(pairs - pairs[:, :, :, (1 << level) - 1, None]).abs()).exp().flatten(2, 3)
        keys = k * to_middle
        query_overlaps = query_overlaps + (q * to_middle) @ keys.mT * corner
        inverse = inverse - inverse @ (beta * (keys @ keys.mT) * corner) @ inverse
    return query_overlaps, inverse


@cache
def _blocks(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return (identity, masks), the constants for inverting a [size, size] triangular matrix block by block.

    Mask i selects the lower left quarter of each diagonal block of side 2^(i + 1). The constants are made on
    the device, because a size may first occur during serving, where an upload would wait for the step in
    flight.
    """
    index, corners = torch.arange(size, dtype=torch.float32, device=device), []
    for level in range(size.bit_length() - 1):
        block, pair = (index / 2**level).floor(), (index / 2 ** (level + 1)).floor()
        corners.append((pair[:, None] == pair) & (block[:, None] > block))
    return (index[:, None] == index).float(), torch.stack(corners).float()
