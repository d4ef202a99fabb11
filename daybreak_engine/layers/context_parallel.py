"""Attention over a context whose pages are dealt out among some tensor ranks in turn.

The scheduler's page is one page of each rank, under the same number. Every rank attends to its own
tokens for the whole group's heads, and the parts are merged by their softmax totals.
"""

from dataclasses import replace
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends import Backend
from daybreak_engine.backends.forward_batch import Batch, Pages
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.distributed.collectives import Group


def split_batch(ops: Backend, ranks: Group, batch: Batch) -> tuple[Batch, Batch]:
    """The batch for writing, in which other ranks' tokens go to a spare page, and the one for reading."""
    tokens = ops.page_tokens
    spare = len(next(iter(batch.state.values()))) - 1  # Paged states come first.

    def every_page(table: Tensor) -> Tensor:
        pages = table.new_full((*table.shape, ranks.size), spare)
        pages[..., ranks.index] = table
        return pages.flatten(1)

    def last_local(positions: Tensor) -> Tensor:
        turns, rest = (positions + 1) // (ranks.size * tokens), (positions + 1) % (ranks.size * tokens)
        return (turns * tokens + (rest - ranks.index * tokens).clamp(0, tokens) - 1)[None]

    return (
        replace(batch, page_table=ops.in_torch(every_page, batch.page_table)),
        replace(batch, positions=ops.in_torch(last_local, batch.positions)[0], extents=None),
    )


class ContextParallelAttention:
    """The backend's attention operators, for a batch from `split_batch`. Selections stay on their rank."""

    def __init__(self, ops: Backend, ranks: Group) -> None:
        self._ops, self._ranks = ops, ranks

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: Batch, scale: float
    ) -> Tensor:
        parts = self._ops.partial_attention(self._all_heads(queries), keys, values, batch, scale)
        return self._ops.in_torch(self._merge, *parts)

    def latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: Batch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> Tensor:
        own = [queries] if q_pe is None else [queries, q_pe]
        both = self._all_heads(*own).unflatten(1, (self._ranks.size * queries.shape[1], -1))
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
        batch: Batch,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        pool = self._ops.page_tokens // index.keys.shape[2]
        topk_indices = self._ops.in_torch(
            partial(self._keep_best, pool), *self._ops.indexer_topk_with_scores(index, batch)
        )
        mixed = self.latent_attention(queries, q_pe, latents, k_pe, batch, topk_indices, scale)
        return mixed, topk_indices

    def _all_heads(self, *parts: Tensor) -> Tensor:
        def gather(*parts: Tensor) -> Tensor:
            return self._ranks.gather(torch.cat(parts, dim=-1)).transpose(0, 1).flatten(1)

        return self._ops.in_torch(gather, *parts)

    def _merge(self, mixed: Tensor, lse: Tensor) -> Tensor:
        """Each rank gets its own heads back."""
        rows, heads = lse.shape
        both = torch.cat([mixed.view(rows, heads, -1), lse[..., None]], dim=2)
        parts = self._ranks.swap(both.unflatten(1, (self._ranks.size, -1)).transpose(0, 1))
        # In float64, so that a vector's ragged end, which torch computes by other means, does not show.
        weights = (parts[..., -1:] - parts[..., -1:].amax(0)).double().exp().float()
        terms = parts[..., :-1] * weights
        return (reduce(torch.add, terms.unbind()) / reduce(torch.add, weights.unbind())).flatten(1)

    def _keep_best(self, pool: int, topk_indices: Tensor, scores: Tensor) -> Tensor:
        """Of this rank's best entries, those that are among the best of all ranks'."""
        count, tokens, ranks = scores.shape[1], self._ops.page_tokens, self._ranks
        local = topk_indices[:, ::pool][:, :count].long()
        positions = (local // tokens * ranks.size + ranks.index) * tokens + local % tokens
        # One integer orders by score, and then by the lower position.
        bits = (scores + 0.0).view(torch.int32).long()
        order = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**32 + (2**31 - positions)
        worst = ranks.gather(order).transpose(0, 1).flatten(1).topk(count).values[:, -1:]
        # Where there is no score, the list has the unfinished pool or its padding.
        kept = ((order >= worst) | (scores == -torch.inf)).repeat_interleave(pool, dim=1)
        kept = F.pad(kept, (0, pool - 1), value=True) & (topk_indices >= 0)
        last = torch.iinfo(torch.int32).max
        listed = torch.where(kept, topk_indices, last).sort(dim=1).values
        return torch.where(listed < last, listed, -1)
