"""Feed-forward layers, dense and routed."""

from collections.abc import Callable

from torch import Tensor

from engine.layers.basic import Linear, Projections, RmsNorm
from engine.parameters import Scope
from families.layers import Mlp, Moe
from quant.schemes import Precision

FeedForward = Callable[[Tensor], Tensor]
# What a checkpoint calls an expert's gate, up and down matrices.
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")


class GatedMlp:
    def __init__(self, scope: Scope, hidden: int, spec: Mlp, bias: bool = False) -> None:
        self.ops, self.gating = scope.ops, spec.gating
        self.gate_up = Projections(scope, hidden, {"gate_proj": spec.size, "up_proj": spec.size}, bias)
        self.down = Linear(scope / "down_proj", spec.size, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x)
        return self.down(self.ops.glu(gate, up, self.gating))


class MixtureOfExperts:
    def __init__(
        self, scope: Scope, hidden: int, spec: Moe, names: tuple[str, str, str] = EXPERT_NAMES
    ) -> None:
        self.ops, self.spec = scope.ops, spec
        self.router = Linear((scope / "gate").at(Precision.FLOAT), hidden, spec.experts)
        self.bias = (
            scope.array("gate.e_score_correction_bias", spec.experts) if spec.routing.sigmoid else None
        )

        width, (gate, up, down) = spec.latent_size or hidden, (f"{name}.weight" for name in names)
        experts = [scope / "experts" / number for number in range(spec.experts)]
        self.gate_up = scope.matrices(
            [[expert.source(name, spec.size, width) for name in (gate, up)] for expert in experts], gated=True
        )
        self.down = scope.matrices([[expert.source(down, width, spec.size)] for expert in experts])

        if spec.latent_size:
            self.narrow = Linear(scope / "routed_expert_down_proj", hidden, width)
            self.widen = Linear(scope / "routed_expert_up_proj", width, hidden)
        if spec.latent_norm_eps is not None:
            self.latent_norm = RmsNorm(scope / "routed_expert_norm", width, spec.latent_norm_eps)
        if spec.shared_size:
            self.shared = GatedMlp(scope / "shared_experts", hidden, Mlp(spec.shared_size, spec.gating))

    def __call__(self, x: Tensor) -> Tensor:
        ops, spec = self.ops, self.spec
        shares, chosen = ops.route(self.router(x), spec.routing, self.bias.value if self.bias else None)
        inputs = self.narrow(x) if spec.latent_size else x
        y = ops.experts(inputs, shares, chosen, self.gate_up.value, self.down.value, spec.gating)
        if spec.latent_size:
            y = self.widen(y if spec.latent_norm_eps is None else self.latent_norm(y))
        return ops.add(y, self.shared(x)) if spec.shared_size else y
