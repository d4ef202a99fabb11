"""Counts the tokens that each MoE layer's router sends to each expert, for the metrics.

A graph replay runs none of the layers' Python code. A captured step therefore ends by copying every router's
top-k ids into one fixed buffer, and they are counted from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_engine.backends import Backend


@dataclass
class RouterOutput:
    """Holds one MoE layer's top-k expert ids from the latest forward pass, until they are counted."""

    layer: int
    experts: int
    active: int
    topk_ids: Tensor | None = None  # [rows, active]. The layer sets it, and `ExpertLoad` clears it.


class ExpertLoad:
    """Accumulates, for each MoE layer and expert, the number of tokens that were routed to it."""

    def __init__(self, ops: Backend, routers: Sequence[RouterOutput], max_graph_rows: int) -> None:
        self._ops, self._routers = ops, routers
        self.layers = np.array([router.layer for router in routers], np.int64)
        experts = max((router.experts for router in routers), default=0)
        # The counts, as [layers, experts]. Any thread may read them.
        self.tokens = np.zeros((len(routers), experts), np.int64)
        # The offset of each layer in the flattened `tokens`, and that offset for each column of the buffer.
        self._starts = experts * np.arange(len(routers))
        self._column_starts = self._starts.repeat([router.active for router in routers] or 0)
        self._buffer = torch.zeros(
            max_graph_rows, len(self._column_starts), dtype=torch.int32, device=ops.device
        )

    def count_pass(self) -> None:
        """Add the routing decisions of the latest eager forward pass to the per-expert token counts.

        Each router's `topk_ids` is cleared, so a pass is counted once. The last layer may have routed fewer
        tokens than the others, or none, because its MLP runs only on the tokens that need logits.
        """
        if topk_ids := self._take():
            experts = torch.cat([part.flatten() for part in topk_ids.values()]).cpu().numpy()
            starts = self._starts[list(topk_ids)].repeat([part.numel() for part in topk_ids.values()])
            self._count(experts, starts)

    def gather(self) -> None:
        """Copy every MoE layer's top-k expert ids into a persistent buffer, for `count_gathered` to read.

        The routers' own `topk_ids` are cleared. Call this at the end of a step during graph capture, so that
        each replay repeats the copy. Every layer must have routed every token of the batch.
        """
        if topk_ids := list(self._take().values()):
            target = self._buffer[: len(topk_ids[0])]
            self._ops.in_torch(lambda *parts: target.copy_(torch.cat(parts, dim=1))[:, :1], *topk_ids)

    def count_gathered(self, rows: int) -> None:
        """Add the routing decisions of the latest graph replay to the per-expert token counts.

        `rows` is the number of real tokens in the batch. The rest are padding, and are not counted.
        """
        if self._routers:
            self._count(self._buffer[:rows].cpu().numpy(), self._column_starts)

    def clear(self) -> None:
        """Reset the counts, and discard the expert ids that have not been counted yet."""
        self._take()
        self.tokens[:] = 0

    def _count(self, experts: NDArray[np.int32], starts: NDArray[np.int64]) -> None:
        """Add one to the token count for each expert id in `experts`.

        `starts` has the offset of each id's layer in the flattened counts. Ids are wrapped into range, so
        that a bad id cannot fail the step.
        """
        indices = starts + experts % self.tokens.shape[1]
        np.add.at(self.tokens.reshape(-1), indices.reshape(-1), 1)

    def _take(self) -> dict[int, Tensor]:
        """Remove and return the uncounted expert ids, keyed by the router's index."""
        taken = {}
        for index, router in enumerate(self._routers):
            if router.topk_ids is not None:
                taken[index], router.topk_ids = router.topk_ids, None
        return taken
