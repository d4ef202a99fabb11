"""Implements residual connections with learned weights. They work per token, so they cache nothing."""

from collections.abc import Callable, Sequence

from torch import Tensor

from daybreak_core.architectures.families.glm5_next import HyperConnections
from daybreak_engine.layers.parameters import WeightScope
from quant.schemes import Precision


class AttentionResidual:
    """Implements Kimi K3's attention residual, which replaces the plain residual sum as a sublayer's input.

    The input is a weighted mean of the embedding and of the summed outputs of each block of layers so far.
    The weights are a softmax over scores from a learned query.
    """

    def __init__(self, scope: WeightScope, name: str, hidden: int, eps: float) -> None:
        self.ops, self.eps = scope.ops, eps
        self.norm = scope.array(f"{name}_res_norm.weight", hidden)
        self.query = scope.array(f"{name}_res_proj.weight", 1, hidden)

    def __call__(self, sums: Sequence[Tensor]) -> Tensor:
        return self.ops.weighted_sum(
            sums, self.ops.attention_residual_weights(sums, self.norm.value, self.query.value[0], self.eps)
        )


class HyperConnection:
    """Wraps a sublayer in a hyper-connection, which mixes several parallel residual streams (GLM)."""

    def __init__(
        self, scope: WeightScope, name: str, hidden: int, spec: HyperConnections, norm_eps: float
    ) -> None:
        self.ops, self.spec, self.norm_eps = scope.ops, spec, norm_eps
        count = spec.streams * (spec.streams + 2)
        self.logits = scope.with_precision(Precision.FLOAT).matrix(
            scope.source(f"{name}_fn", count, spec.streams * hidden)
        )
        self.scales, self.bias = scope.array(f"{name}_scale", 3), scope.array(f"{name}_base", count)

    def __call__(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """Run `sublayer` on a weighted sum of the streams in `x`, and return the new streams.

        Each new stream is a weighted sum of the old streams and the sublayer's output. `x` and the result are
        [rows, streams * hidden].
        """
        ops, spec, n = self.ops, self.spec, self.spec.streams
        logits = ops.linear(ops.rms_norm(x, None, self.norm_eps), self.logits.value)
        weights = ops.hyper_connection_weights(
            logits, self.scales.value, self.bias.value, n, spec.iterations, spec.eps
        )
        streams = x.chunk(n, dim=1)
        y = sublayer(ops.weighted_sum(streams, weights[:, :n]))
        return ops.weighted_sum([*streams, y], weights[:, n:])
