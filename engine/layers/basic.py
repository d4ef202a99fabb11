"""Embeddings, norms and projections."""

from collections.abc import Mapping

from torch import Tensor

from engine.batch import Batch
from engine.parameters import Scope


class Embedding:
    """Token embeddings, with the step's image embeddings in their placeholders' rows."""

    def __init__(self, scope: Scope, vocab_size: int, size: int) -> None:
        self.ops = scope.ops
        self.table = scope.table("weight", vocab_size, size)

    def __call__(self, batch: Batch) -> Tensor:
        x = self.ops.take_rows(self.table.value, batch.tokens)
        if batch.images:
            self.ops.put_rows(x, batch.images.rows, batch.images.embeddings)
        return x


class RmsNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops, self.eps = scope.ops, eps
        self.weight = scope.array("weight", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight.value, self.eps)


class LayerNorm:
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.ops, self.eps = scope.ops, eps
        self.weight, self.bias = scope.array("weight", size), scope.array("bias", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight.value, self.bias.value, self.eps)


class Linear:
    """`inputs` may be a shape, for a convolution that sees each patch once."""

    def __init__(self, scope: Scope, inputs: int | tuple[int, ...], outputs: int, bias: bool = False) -> None:
        self.ops = scope.ops
        self.weight = scope.matrix(
            scope.source("weight", outputs, *((inputs,) if isinstance(inputs, int) else inputs))
        )
        self.bias = scope.array("bias", outputs) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)


class Projections:
    """Several linear layers on one input, as one matmul. `outputs` gives each one's name and width."""

    def __init__(self, scope: Scope, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> None:
        self.ops, self.widths = scope.ops, list(outputs.values())
        self.weight = scope.matrix(
            *(scope.source(f"{name}.weight", n, inputs) for name, n in outputs.items())
        )
        self.bias = (
            scope.joined(*(scope.source(f"{name}.bias", n) for name, n in outputs.items())) if bias else None
        )

    def joined(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.joined(x).split_with_sizes(self.widths, dim=1)
