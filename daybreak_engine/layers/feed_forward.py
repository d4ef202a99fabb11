"""Implements the feed-forward sublayers: dense MLPs and the mixture of experts (MoE)."""

from typing import Protocol

from torch import Tensor

from daybreak_core.architectures.layers import Activation, Mlp, Moe
from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.layers.basic import Linear, MergedLinear, RmsNorm
from daybreak_engine.layers.expert_load import RouterOutput
from daybreak_engine.layers.experts import Experts, ExpertSources
from daybreak_engine.layers.parameters import Matrix, WeightScope
from quant.schemes import GROUP_SIZE, Precision

# The usual names of an expert's gate, up and down matrices in a checkpoint.
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")


class FeedForward(Protocol):
    """Describes what a decoder layer needs from its MLP or mixture of experts."""

    consumer_weight: Matrix  # The largest matrix that the input is multiplied by. See `RmsNorm`.

    def __call__(self, x: Tensor) -> Tensor: ...


class GatedMlp:
    """Implements a gated MLP such as SwiGLU. Tensor parallelism divides its intermediate channels."""

    def __init__(self, scope: WeightScope, hidden: int, spec: Mlp) -> None:
        self.scope, self.gating, names = scope, spec.gating, ("gate_proj", "up_proj")
        local = scope.shard(
            ShardedDimension(spec.size, "channels of a feed-forward layer", units=(GROUP_SIZE, 1))
        )
        self.gate_up = MergedLinear(
            scope, hidden, dict.fromkeys(names, spec.size), spec.bias, dict.fromkeys(names, local)
        )
        self.down = Linear(scope / "down_proj", spec.size, hidden, spec.bias, columns=local)
        self.consumer_weight = self.gate_up.weight

    def partial_output(self, x: Tensor) -> Tensor:
        """Return this tensor parallel rank's partial sum of the output, before the all-reduce."""
        gate, up = self.gate_up(x)
        return self.down(self.scope.ops.glu(gate, up, self.gating))

    def __call__(self, x: Tensor) -> Tensor:
        return self.scope.all_reduce(self.partial_output(x))


class PlainMlp:
    """Implements an ungated MLP: two linear layers with an activation between them.

    `names` are the two layers' names in the checkpoint, and `sizes` the input, intermediate and output
    widths.
    """

    def __init__(
        self,
        scope: WeightScope,
        names: tuple[str, str],
        sizes: tuple[int, int, int],
        activation: Activation,
        bias: bool = False,
    ) -> None:
        self.ops, self.activation = scope.ops, activation
        self.up = Linear(scope / names[0], sizes[0], sizes[1], bias)
        self.down = Linear(scope / names[1], sizes[1], sizes[2], bias)
        self.consumer_weight = self.up.weight

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.ops.activate(self.up(x), self.activation))


def separate_experts(
    scope: WeightScope, hidden: int, spec: Moe, names: tuple[str, str, str] = EXPERT_NAMES
) -> ExpertSources:
    """Return a function that maps an expert's id to its gate, up and down tensors in the checkpoint.

    This is for checkpoints that store each expert separately, as `experts.<id>.<name>.weight`. `names` are
    the names of the three projections.
    """
    width = spec.latent_size or hidden
    shapes = dict(zip(names, [(spec.size, width), (spec.size, width), (width, spec.size)], strict=True))
    return lambda number: [
        scope.source(f"experts.{number}.{name}.weight", *shape) for name, shape in shapes.items()
    ]


class MixtureOfExperts:
    """Implements an MoE layer: a router, the routed experts and, if the model has one, a shared expert.

    `router` and `shared` are those modules' names in the checkpoint. `experts` locates the routed experts'
    matrices, and None means `separate_experts` with its default names.

    Each call also leaves the chosen expert ids in `router_output`, for the expert load metrics.
    """

    def __init__(
        self,
        scope: WeightScope,
        hidden: int,
        spec: Moe,
        experts: ExpertSources | None = None,
        router: str = "gate",
        shared: str = "shared_experts",
    ) -> None:
        self.scope, self.spec = scope, spec
        self.router = Linear((scope / router).with_precision(Precision.FLOAT), hidden, spec.experts)
        self.bias = (
            scope.array(f"{router}.e_score_correction_bias", spec.experts) if spec.routing.sigmoid else None
        )
        self.experts = Experts(scope, spec, experts or separate_experts(scope, hidden, spec))
        self.consumer_weight = self.experts.gate_up
        self.router_output = RouterOutput(scope.layer_index or 0, spec.experts)
        if scope.is_on_this_stage:
            scope.routers.append(self.router_output)

        if width := spec.latent_size:
            self.to_latent = Linear(scope / "routed_expert_down_proj", hidden, width)
            self.from_latent = Linear(scope / "routed_expert_up_proj", width, hidden)
            self.consumer_weight = self.to_latent.weight
            if spec.latent_norm_eps is not None:
                self.latent_norm = RmsNorm(scope / "routed_expert_norm", width, spec.latent_norm_eps)
        if spec.shared_size:
            self.shared = GatedMlp(scope / shared, hidden, Mlp(spec.shared_size, spec.gating))
        if spec.shared_gate:
            self.shared_gate = Linear((scope / f"{shared}_gate").with_precision(Precision.FLOAT), hidden, 1)

    def __call__(self, x: Tensor) -> Tensor:
        scope, ops, spec = self.scope, self.scope.ops, self.spec
        topk_weights, topk_ids = ops.select_experts(
            self.router(x), spec.routing, self.bias.value if self.bias else None
        )
        self.router_output.topk_ids = topk_ids
        # Across replicas, the shared expert is computed while the rows travel. One all-reduce covers both.
        routed = self.experts.start(self.to_latent(x) if spec.latent_size else x, topk_weights, topk_ids)
        shared = [self.shared.partial_output(x)] if spec.shared_size else []
        if spec.shared_gate:
            shared = [ops.weighted_sum(shared, ops.activate(self.shared_gate(x), "sigmoid"))]
        if not spec.latent_size:
            return scope.all_reduce(ops.add(routed(), shared[0]) if shared else routed())
        y, *shared = scope.all_reduce_many(routed(), *shared)
        y = self.from_latent(y if spec.latent_norm_eps is None else self.latent_norm(y))
        return ops.add(y, shared[0]) if shared else y
