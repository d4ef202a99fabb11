"""Implements the routed experts of a mixture-of-experts layer, with tensor or expert parallelism."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from daybreak_core.architectures.layers import Moe
from daybreak_engine.distributed.expert_exchange import LocalExperts
from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.layers.parameters import TensorSlice, WeightScope
from quant.schemes import GROUP_SIZE

# Maps an expert's id to its gate, up and down matrices. A rank asks only for the experts that it holds.
ExpertSources = Callable[[int], Sequence[TensorSlice]]


class Experts:
    """Holds one rank's share of a layer's routed experts, and runs tokens through them.

    With tensor parallelism alone, each rank holds a slice of every expert. With expert parallelism, each
    holds some of the experts whole, and tokens may travel to the data parallel replicas that hold the others.
    """

    def __init__(self, scope: WeightScope, spec: Moe, sources: ExpertSources) -> None:
        self.ops, self.gating, placement = scope.ops, spec.gating, scope.placement
        whole = ShardedDimension(spec.experts, "experts", "experts", (1,))
        local = scope.shard(whole)
        channels = scope.shard(
            ShardedDimension(
                spec.size, "channels of an expert", "expert slices", (GROUP_SIZE, GROUP_SIZE // 2)
            )
        )
        own = list(map(sources, local))
        self.gate_up = scope.matrices(
            [[gate.cut(channels), up.cut(channels)] for gate, up, _ in own], gated=True
        )
        self.down = scope.matrices([[down.cut(columns=channels)] for _, _, down in own])

        self.own_ids = None
        if len(local) < spec.experts:
            ids = [expert - local.start if expert in local else -1 for expert in range(spec.experts)]
            self.own_ids = torch.tensor(ids, dtype=torch.int32, device=scope.ops.device)
        self.exchange = placement.exchange if scope.is_on_this_stage else None
        if self.exchange:
            tensor = placement.tensor
            by_replica = whole.shards(placement.shard_of("experts")[1])[tensor.rank_in_group :: tensor.size]
            self.number = self.exchange.add(
                LocalExperts(self._compute, self.gate_up.inputs, spec.routing.active, by_replica)
            )

    def start(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Callable[[], Tensor]:
        """Start running the tokens `x` through their experts, and return a function that gives the output.

        The output is this tensor parallel rank's partial sum, before the all-reduce. With expert parallelism
        across replicas, the tokens are in transit until the function is called, so the caller can do other
        work meanwhile. Otherwise nothing is computed until the function is called.
        """
        if self.exchange:
            return self.exchange.start(self.number, x, topk_weights, topk_ids)
        return lambda: self._compute(x, topk_weights, topk_ids)

    def _compute(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if self.own_ids is not None:
            topk_ids = self.ops.in_torch(self.own_ids.__getitem__, topk_ids)
        return self.ops.fused_experts(
            x, topk_weights, topk_ids, self.gate_up.value, self.down.value, self.gating
        )
