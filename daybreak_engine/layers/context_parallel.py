"""Implements decode context parallelism: attention over a KV cache that is divided among ranks by token.

A sequence's tokens go to the ranks of a group in round-robin order, one KV cache page at a time. When the
scheduler allocates page N, it therefore allocates page N on every rank of the group. Each rank attends to its
own tokens with the query heads of the whole group. The partial results are then merged using their
log-sum-exp (LSE).
"""

from dataclasses import replace
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends import Backend
from daybreak_engine.backends.forward_batch import ForwardBatch, Pages
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.distributed.collectives import GroupCoordinator


def split_batch(
    ops: Backend, ranks: GroupCoordinator, batch: ForwardBatch
) -> tuple[ForwardBatch, ForwardBatch]:
    """Return two views of `batch` for this decode context parallel rank: (for KV writes, for attention).

    In the view for KV writes, the page table directs the tokens that other ranks store to a scratch page. In
    the view for attention, positions count only the tokens that this rank stores: a query's position is the
    index of the last local token that it may attend to, or -1 if there is none.
    """
    tokens = ops.page_tokens
    assert batch.write_page_table is not None

    def last_local_position(positions: Tensor) -> Tensor:
        full_pages, rest = (positions + 1) // (ranks.size * tokens), (positions + 1) % (ranks.size * tokens)
        return (full_pages * tokens + (rest - ranks.rank_in_group * tokens).clamp(0, tokens) - 1)[None]

    return (
        replace(batch, page_table=batch.write_page_table),
        replace(batch, positions=ops.in_torch(last_local_position, batch.positions)[0], extents=None),
    )


class ContextParallelAttention:
    """Runs attention over a KV cache whose tokens are divided among decode context parallel ranks.

    The methods have the signatures of the attention operators of `Backend`, and take the second batch that
    `split_batch` returns. The sparse attention top-k indices that they take and return are positions among
    this rank's tokens, not in the whole sequence.
    """

    def __init__(self, ops: Backend, ranks: GroupCoordinator) -> None:
        self._ops, self._ranks = ops, ranks

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> Tensor:
        parts = self._ops.partial_attention(self._all_gather_heads(queries), keys, values, batch, scale)
        return self._ops.in_torch(self._merge, *parts)

    def latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> Tensor:
        own = [queries] if q_pe is None else [queries, q_pe]
        both = self._all_gather_heads(*own).unflatten(1, (self._ranks.size * queries.shape[1], -1))
        rank = queries.shape[2]
        extras = None if q_pe is None else both[..., rank:]
        parts = self._ops.partial_latent_attention(
            both[..., :rank], extras, latents, k_pe, batch, topk_indices, scale
        )
        return self._ops.in_torch(self._merge, *parts)

    def indexed_attention(
        self,
        index: IndexerInputs,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        pool = self._ops.page_tokens // index.keys.shape[2]
        topk_indices = self._ops.in_torch(
            partial(self._keep_global_topk, pool), *self._ops.indexer_topk_with_scores(index, batch)
        )
        attended = self.latent_attention(queries, q_pe, latents, k_pe, batch, topk_indices, scale)
        return attended, topk_indices

    def _all_gather_heads(self, *parts: Tensor) -> Tensor:
        """All-gather the queries, so that each token has the query heads of every rank in the group.

        Several `parts`, such as MLA's latent and rotary queries, are first concatenated along the last
        dimension.
        """

        def gather(*parts: Tensor) -> Tensor:
            return self._ranks.all_gather(torch.cat(parts, dim=-1)).transpose(0, 1).flatten(1)

        return self._ops.in_torch(gather, *parts)

    def _merge(self, attended: Tensor, lse: Tensor) -> Tensor:
        """Return the attention output for this rank's own heads, merged from every rank's partial result."""
        rows, heads = lse.shape
        both = torch.cat([attended.view(rows, heads, -1), lse[..., None]], dim=2)
        parts = self._ranks.all_to_all(both.unflatten(1, (self._ranks.size, -1)).transpose(0, 1))
        # torch computes `exp` differently at the tail of a vector. float64 hides that difference, which would
        # make a row's result depend on its place in the batch.
        weights = (parts[..., -1:] - parts[..., -1:].amax(0)).double().exp().float()
        terms = parts[..., :-1] * weights
        return (reduce(torch.add, terms.unbind()) / reduce(torch.add, weights.unbind())).flatten(1)

    def _keep_global_topk(self, pool: int, topk_indices: Tensor, scores: Tensor) -> Tensor:
        """Reduce this rank's sparse attention top-k indices to those that are in the top k across all ranks.

        Each of `scores` covers `pool` consecutive tokens. The result is sorted, and padded with -1.
        """
        count, tokens, ranks = scores.shape[1], self._ops.page_tokens, self._ranks
        local = topk_indices[:, ::pool][:, :count].long()
        positions = (local // tokens * ranks.size + ranks.rank_in_group) * tokens + local % tokens
        # Pack each entry into one integer that sorts by score, and on a tie prefers the lower position.
        bits = (scores + 0.0).view(torch.int32).long()
        order = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**32 + (2**31 - positions)
        worst = ranks.all_gather(order).transpose(0, 1).flatten(1).topk(count).values[:, -1:]
        # An entry without a score is padding, or is in the last, incomplete group of `pool` tokens. Such
        # an entry is not ranked.
        kept = ((order >= worst) | (scores == -torch.inf)).repeat_interleave(pool, dim=1)
        kept = F.pad(kept, (0, pool - 1), value=True) & (topk_indices >= 0)
        last = torch.iinfo(torch.int32).max
        listed = torch.where(kept, topk_indices, last).sort(dim=1).values
        return torch.where(listed < last, listed, -1)
