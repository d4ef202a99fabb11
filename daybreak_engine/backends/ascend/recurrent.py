"""The operators that keep state in slots. torch_npu has none of them, so they are tensor code.

None loops over tokens, and in a decode step none reads a length on the host.
"""

from functools import cache
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.ascend.metadata import StepMetadata
from daybreak_engine.backends.ascend.tensors import joined, write_rows

CHUNK = 64


def causal_conv1d(x: Tensor, conv_weight: Tensor, conv_state: Tensor, metadata: StepMetadata) -> Tensor:
    slots, past = metadata.batch.slots, len(conv_weight) - 1
    inputs = torch.cat([x, conv_state.index_select(0, slots).flatten(0, 1)])
    # For each tap and row, the input that it reads: one of this step's, or else one from the history.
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
    """For each row, the key of the pool that it lies in. That of an unfinished pool is meaningless."""
    batch, pool = metadata.batch, len(gate_bias)
    kept = open_pools.index_select(0, batch.slots).transpose(1, 2).flatten(0, 1)
    tokens = torch.cat([torch.stack([keys, gates], dim=1), kept])
    places = torch.arange(pool, dtype=torch.int32, device=keys.device)
    back = (batch.positions % pool)[:, None] - places
    in_step = torch.minimum(
        metadata.rows[:, None] - back, metadata.last_rows.index_select(0, metadata.sequences)[:, None]
    )
    in_slot = len(keys) + metadata.sequences[:, None] * pool + places
    sources = torch.where(back <= metadata.rows_before[:, None], in_step, in_slot)
    members = tokens.index_select(0, sources.flatten()).unflatten(0, (-1, pool))
    write_rows(open_pools, batch.slots, members.index_select(0, metadata.last_rows).transpose(1, 2))
    return torch.sum((members[:, :, 1] + gate_bias).softmax(1) * members[:, :, 0], 1)


def delta_rule(inputs: tuple[Tensor, ...], state: Tensor, metadata: StepMetadata) -> Tensor:
    """`inputs` are those of `daybreak_engine.backends.delta_rule.prepare`. Sequences of equal rows go
    together.
    """
    outputs, first, row = [], 0, 0
    for tokens, alike in groupby(
        stop - start for start, stop in pairwise(metadata.extents.row_starts.tolist())
    ):
        count = len(list(alike))
        slots = metadata.batch.slots[first : first + count]
        parts = [x[row : row + count * tokens].unflatten(0, (count, tokens)).transpose(1, 2) for x in inputs]
        out, after = (_one_token if tokens == 1 else chunked)(state.index_select(0, slots), *parts)
        write_rows(state, slots, after)
        outputs.append(out.transpose(1, 2).reshape(count * tokens, -1))
        first, row = first + count, row + count * tokens
    return joined(outputs)


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp().mT
    state = torch.addcmul(state, k.mT, beta * (v - k @ state))
    return q @ state, state


def chunked(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """From [sequences, heads, tokens, ...] to the outputs and the new state, by matrix products alone.

    A token's write depends linearly on the writes before it. All chunks solve that at once, and only
    the state goes from chunk to chunk. Padding writes nothing and decays nothing.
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
    return joined(outputs, 1)[:, :tokens].unflatten(0, (sequences, heads)), state


def _within_chunks(q: Tensor, k: Tensor, total: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's overlap with the decayed keys up to it, and (1 + strength * the keys' overlaps)^-1.

    Both grow from blocks of 1, 2, 4... tokens. A pair's decay is split where its two blocks meet, so
    both factors are at most 1. The inverse is block substitution: a power series would lose all its
    digits on repeated tokens.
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
    """The identity, and for each level a mask of the lower left corners of its diagonal blocks."""
    later, earlier = torch.arange(size)[:, None], torch.arange(size)
    levels = torch.arange(size.bit_length() - 1)[:, None, None]
    corners = ((later ^ earlier) >> levels == 1) & (later > earlier)
    return torch.eye(size).to(device), corners.float().to(device)
