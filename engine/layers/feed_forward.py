"""Dense feed-forward layers."""

from torch import Tensor

from engine.backends.reference import Activation
from engine.layers.basic import Linear, Projections
from engine.parameters import Scope


class GatedMlp:
    def __init__(
        self, scope: Scope, hidden: int, size: int, activation: Activation, bias: bool = False
    ) -> None:
        self.ops, self.activation = scope.ops, activation
        self.gate_up = Projections(scope, hidden, {"gate_proj": size, "up_proj": size}, bias)
        self.down = Linear(scope / "down_proj", size, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x)
        return self.down(self.ops.glu(gate, up, self.activation))
