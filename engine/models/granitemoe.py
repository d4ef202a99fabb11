"""Granite MoE."""

from torch import Tensor

from engine.batch import Batch
from engine.layers.basic import Linear
from engine.layers.feed_forward import FeedForward
from engine.models.llama import Llama
from engine.parameters import Scope
from families import granitemoe
from families.layers import SWIGLU, Routing
from quant.schemes import Precision


class Moe:
    def __init__(self, scope: Scope, spec: granitemoe.GraniteMoe) -> None:
        self.ops, self.routing = scope.ops, Routing(spec.active_experts)
        count, hidden, size = spec.experts, spec.hidden_size, spec.mlp_size
        self.router = Linear((scope / "router.layer").at(Precision.FLOAT), hidden, count)
        gate_up = [
            [scope.source("input_linear.weight", count, 2 * size, hidden, index=e)] for e in range(count)
        ]
        down = [[scope.source("output_linear.weight", count, hidden, size, index=e)] for e in range(count)]
        self.gate_up, self.down = scope.matrices(gate_up, gated=True), scope.matrices(down)

    def __call__(self, x: Tensor) -> Tensor:
        shares, chosen = self.ops.route(self.router(x), self.routing)
        return self.ops.experts(x, shares, chosen, self.gate_up.value, self.down.value, SWIGLU)


class GraniteMoe(Llama):
    spec: granitemoe.GraniteMoe

    def __init__(self, root: Scope, spec: granitemoe.GraniteMoe) -> None:
        super().__init__(root, spec)
        self.residual_scale = spec.residual_scale

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        return Moe(scope / "block_sparse_moe", self.spec)

    def embed(self, batch: Batch) -> Tensor:
        return self.ops.scale(super().embed(batch), self.spec.embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.scale(super().logits(hidden), 1 / self.spec.logits_divisor)
