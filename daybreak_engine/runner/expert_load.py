"""Counts the tokens that each layer's router sends to each expert.

A replayed step runs no Python of a layer's. So a recorded step ends by copying all its routers' choices to
one fixed buffer, and they are counted from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_engine.backends import Backend


@dataclass
class Choices:
    """One router's. The layer leaves each pass's here."""

    layer: int
    experts: int
    active: int
    topk_ids: Tensor | None = None  # [rows, active]


class ExpertLoad:
    def __init__(self, ops: Backend, routers: Sequence[Choices], max_graph_rows: int) -> None:
        self._ops, self._routers = ops, routers
        self.layers = np.array([router.layer for router in routers], np.int64)
        experts = max((router.experts for router in routers), default=0)
        # [layers, experts]. Any thread may read it.
        self.tokens = np.zeros((len(routers), experts), np.int64)
        # Where each layer begins in `tokens`, and the same for each column of the buffer.
        self._starts = experts * np.arange(len(routers))
        self._column_starts = self._starts.repeat([router.active for router in routers] or 0)
        self._buffer = torch.zeros(
            max_graph_rows, len(self._column_starts), dtype=torch.int32, device=ops.device
        )

    def count_pass(self) -> None:
        """After layers that ran eagerly. The last may have had fewer rows than the others, or none."""
        if topk_ids := self._take():
            experts = torch.cat([part.flatten() for part in topk_ids.values()]).cpu().numpy()
            starts = self._starts[list(topk_ids)].repeat([part.numel() for part in topk_ids.values()])
            self._count(experts, starts)

    def gather(self) -> None:
        """The last part of a step that is recorded, in which every layer has every row."""
        if topk_ids := list(self._take().values()):
            target = self._buffer[: len(topk_ids[0])]
            self._ops.in_torch(lambda *parts: target.copy_(torch.cat(parts, dim=1))[:, :1], *topk_ids)

    def count_gathered(self, rows: int) -> None:
        """Further rows are padding."""
        if self._routers:
            self._count(self._buffer[:rows].cpu().numpy(), self._column_starts)

    def clear(self) -> None:
        self._take()
        self.tokens[:] = 0

    def _count(self, experts: NDArray[np.int32], starts: NDArray[np.int64]) -> None:
        """Whatever a device gives, counting it must not fail the step."""
        places = starts + experts % self.tokens.shape[1]
        np.add.at(self.tokens.reshape(-1), places.reshape(-1), 1)

    def _take(self) -> dict[int, Tensor]:
        taken = {}
        for index, router in enumerate(self._routers):
            if router.topk_ids is not None:
                taken[index], router.topk_ids = router.topk_ids, None
        return taken
