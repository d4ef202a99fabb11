"""Implements the gated delta rule (the linear attention of Gated DeltaNet and KDA) in plain torch.

`recurrent` processes one token at a time, and `chunked` computes the same result with matmuls. In both,
queries, keys, values and log decays are [heads, tokens, size], and `beta` is [heads, tokens, 1]. The
recurrent state is [heads, key size, value size] and is updated in place. The output is [heads, tokens, size].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32


def prepare(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decay_logits: Tensor,
    beta_logits: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    decay_bound: float | None,
) -> tuple[Tensor, ...]:
    """Compute the gated delta rule's inputs from a layer's raw projections and gate parameters.

    Return (queries, keys, values, log decays, beta). Queries and keys are L2-normalized and repeated for each
    value head, and queries are scaled. The results are [tokens, heads, ...], so the caller must transpose
    them for `recurrent` or `chunked`.
    """
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
    if (group := values.shape[1] // keys.shape[1]) > 1:
        q, k = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (q, k))
    z, rates = decay_logits + dt_bias.view(decay_logits.shape[1:]), a_log.exp()[:, None]
    log_decay = -rates * F.softplus(z) if decay_bound is None else decay_bound * (rates * z).sigmoid()
    return q / q.shape[-1] ** 0.5, k, values, log_decay.expand_as(k), beta_logits.sigmoid()[..., None]


def recurrent(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Run the gated delta rule over one sequence token by token. Update `state`, and return the outputs."""
    outputs = []
    for t in (slice(token, token + 1) for token in range(q.shape[1])):
        state *= log_decay[:, t].exp().mT
        state += k[:, t].mT @ (beta[:, t] * (v[:, t] - k[:, t] @ state))
        outputs.append(q[:, t] @ state)
    return torch.cat(outputs, dim=1)


def chunked(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Run the gated delta rule over one sequence in chunks. Update `state`, and return the outputs.

    Each chunk of `CHUNK` tokens is computed with matmuls.
    """
    pieces = zip(*(x.split(CHUNK, dim=1) for x in (q, k, v, log_decay, beta)), strict=True)
    return torch.cat([_chunk(state, *piece) for piece in pieces], dim=1)


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Run the gated delta rule over one chunk of tokens. Update `state`, and return the outputs.

    Each token's update of the state depends linearly on the earlier updates, so one triangular solve gives
    all the updates.
    """
    total = log_decay.cumsum(1)
    # The decay from each token to each later one. Only differences of the cumulative sums are exponentiated,
    # because factoring them into two exponentials would overflow.
    between = (total[:, :, None] - total[:, None]).clamp_max(0).exp()
    earlier_keys = between * k[:, None]
    key_overlaps = (earlier_keys @ k[..., None])[..., 0].tril(-1)
    query_overlaps = (earlier_keys @ q[..., None])[..., 0].tril()
    from_start = total.exp()
    writes: Tensor = torch.linalg.solve_triangular(
        beta * key_overlaps, beta * (v - (k * from_start) @ state), upper=False, unitriangular=True
    )
    outputs = (q * from_start) @ state + query_overlaps @ writes
    state.copy_(from_start[:, -1, :, None] * state + earlier_keys[:, -1].mT @ writes)
    return outputs
