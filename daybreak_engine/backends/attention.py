"""Implements attention, and sparse attention's top-k token selection, in plain torch for the reference.

Query tokens are processed a few at a time, which bounds the size of the score matrix.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch, Pages
from daybreak_engine.backends.paging import gather, row_tiles
from quant.rtn import rotate


def indexer_topk(
    queries: Tensor, head_weights: Tensor, keys: Tensor, batch: ForwardBatch, count: int, page_tokens: int
) -> tuple[Tensor, Tensor]:
    """Select the `count` highest-scoring cached keys for each query token, for sparse attention.

    Return the selected token positions and the selected keys' scores, as `Backend.indexer_topk_with_scores`
    defines them. `page_tokens` is the number of tokens in a KV cache page.
    """
    pool = page_tokens // keys.shape[2]
    out, best_scores = batch.positions.new_full((len(queries), (count + 1) * pool - 1), -1), []
    for sequence, rows in row_tiles(batch):
        positions = batch.positions[rows, None]
        length, finished = int(positions[-1]) + 1, (positions + 1) // pool
        everything = torch.arange(length, device=keys.device)
        (k,) = gather(keys, batch.page_table[sequence], length // pool)
        scores = (head_weights[rows, None] @ (queries[rows] @ k.T).relu())[:, 0]
        scores.masked_fill_(everything[: len(k)] >= finished, -torch.inf)
        best = scores.sort(dim=1, descending=True, stable=True).indices[:, :count]
        chosen = scores.new_zeros(len(scores), len(k) + 1, dtype=torch.bool).scatter_(1, best, True)
        seen = (chosen[:, everything // pool] | (everything // pool >= finished)) & (everything <= positions)
        listed = torch.where(seen, everything, length).sort(dim=1).values[:, : out.shape[1]]
        out[rows, : listed.shape[1]] = torch.where(listed < length, listed, -1).int()
        in_order = scores.gather(1, best.sort(dim=1).values)
        best_scores.append(F.pad(in_order, (0, count - best.shape[1]), value=-torch.inf))
    return out, torch.cat(best_scores)


def latent(
    queries: Tensor,
    q_pe: Tensor | None,
    latents: Pages,
    k_pe: Tensor | None,
    batch: ForwardBatch,
    topk_indices: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Compute MLA attention over the paged latent cache, as `Backend.latent_attention` defines it.

    Return the attention output, and the log-sum-exp of the attention scores as [tokens, heads].
    """
    outputs, lse = [], []
    for sequence, rows in row_tiles(batch):
        positions, table = batch.positions[rows], batch.page_table[sequence]
        length = int(positions[-1]) + 1
        (values,) = gather(latents, table, length)
        scores = queries[rows] @ values.T
        if q_pe is not None and k_pe is not None:
            scores += q_pe[rows] @ gather(k_pe, table, length)[0].T
        seen = torch.arange(length + 1, device=queries.device) <= positions[:, None]
        if topk_indices is not None:  # The padding, -1, lands in the spare last column.
            seen = torch.zeros_like(seen).scatter_(1, topk_indices[rows].long() % (length + 1), True)
        weights, tile_lse = _softmax(scores * scale, seen[:, None, :length])
        outputs.append(weights @ values)
        lse.append(tile_lse)
    return torch.cat(outputs).flatten(1), torch.cat(lse)


def partial(
    queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
) -> tuple[Tensor, Tensor]:
    """Compute causal attention over the paged KV cache, in a form that can be merged across ranks.

    Return the same output as `Backend.paged_attention`, and the log-sum-exp of the attention scores as
    [tokens, heads]. Decode context parallelism needs the log-sum-exp for the merge.
    """
    outputs, lse = [], []
    for sequence, rows in row_tiles(batch):
        positions = batch.positions[rows]
        length = int(positions[-1]) + 1
        k, v = (gather(pages, batch.page_table[sequence], length) for pages in (keys, values))
        q = queries[rows].unflatten(1, (len(k), -1, k.shape[2]))  # [rows, KV heads, group, width]
        seen = torch.arange(length, device=queries.device) <= positions[:, None, None, None]
        weights, tile_lse = _softmax(torch.einsum("rhgw,htw->rhgt", q, k) * scale, seen)
        outputs.append(torch.einsum("rhgt,htw->rhgw", weights, v))
        lse.append(tile_lse)
    return torch.cat(outputs).flatten(1), torch.cat(lse).flatten(1)


@cache
def hadamard_signs(size: int, device: torch.device) -> Tensor:
    """Return the unnormalized [size, size] Hadamard matrix, whose entries are 1 and -1."""
    return rotate(torch.eye(size), size).sign().to(device)


def _softmax(scores: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the masked softmax of `scores` and their log-sum-exp. `seen` is false where a score is masked.

    A fully masked row gets weights of zero rather than NaN.
    """
    scores = scores.masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).masked_fill(~seen, 0), scores.logsumexp(-1)
