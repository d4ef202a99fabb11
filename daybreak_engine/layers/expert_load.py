"""Counts the tokens that each MoE layer's router sends to each expert, for the metrics.

The counts stay on the device. Every step ends by adding to them, inside its graph if it has one, and they are
copied to the host only when they are read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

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
    topk_ids: Tensor | None = None  # [rows, active]. The layer sets it, and `ExpertLoad` clears it.


class ExpertLoad:
    """Accumulates, for each MoE layer and expert, the number of tokens that were routed to it.

    A step calls `set_num_tokens` before its forward pass and `count` after it. Neither waits for the device.
    """

    def __init__(self, ops: Backend, routers: Sequence[RouterOutput], max_rows: int) -> None:
        self._ops, self._routers = ops, routers
        self.layers = np.array([router.layer for router in routers], np.int64)
        experts = max((router.experts for router in routers), default=0)
        self._counts = torch.zeros(len(routers), experts, dtype=torch.int64, device=ops.device)
        # 1 for each of the step's tokens, and 0 for the padding after them.
        self._is_token = torch.zeros(max_rows, dtype=torch.int32, device=ops.device)
        self._num_tokens = 0

    def set_num_tokens(self, num_tokens: int) -> None:
        """Say how many rows of the coming steps are real tokens. Call this outside any graph.

        Further rows are padding, and are not counted. The number starts at 0, which suits dummy steps.
        """
        if self._routers and num_tokens != self._num_tokens:
            low, high = sorted((num_tokens, self._num_tokens))
            self._is_token[low:high].fill_(int(num_tokens == high))
            self._num_tokens = num_tokens

    def count(self) -> None:
        """Add the routing decisions of the latest forward pass to the counts. A graph may capture this call.

        Each router's `topk_ids` is cleared, so a pass is counted once. The last layer may have routed fewer
        tokens than the others, or none, because its MLP runs only on the tokens that need logits.
        """
        topk_ids = [router.topk_ids for router in self._routers]
        first = 0
        for shape, group in groupby(topk_ids, lambda ids: None if ids is None else ids.shape):
            parts = list(group)
            if shape and shape[0]:
                counts = self._counts[first : first + len(parts)]
                self._ops.count_experts(
                    [ids for ids in parts if ids is not None], self._is_token[: shape[0]], counts
                )
            first += len(parts)
        for router in self._routers:
            router.topk_ids = None

    def read(self) -> NDArray[np.int64]:
        """Return the counts as [layers, experts]. Any thread may call this, and no step waits for it.

        Steps that the device has not finished may be missing, or partly counted.
        """
        if not self._routers:
            return np.zeros((0, 0), np.int64)
        with self._ops.staging.copying():
            download = self._ops.staging.download(self._counts)
        return download.result()[0].copy()
