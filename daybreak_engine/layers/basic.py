"""Embeddings, norms and projections."""

from collections.abc import Mapping, Sequence
from itertools import chain

from torch import Tensor

from daybreak_engine.backends.forward_batch import Batch
from daybreak_engine.distributed.placement import Division
from daybreak_engine.layers.context import Residual
from daybreak_engine.weights.parameters import Matrix, Scope, Source
from quant.schemes import Precision


class Embedding:
    """Token embeddings, with the step's image embeddings in their placeholders' rows."""

    def __init__(self, scope: Scope, vocab_size: int, size: int) -> None:
        self.scope, self.channels = scope, Division(size, "channels", units=(1,))
        self.table = scope.on_first_stage().table(
            scope.source("weight", vocab_size, size).cut(columns=scope.shard(self.channels))
        )

    def __call__(self, batch: Batch) -> Tensor:
        ops = self.scope.ops
        x = self.scope.all_gather(self.channels, ops.take_rows(self.table.value, batch.tokens))
        if batch.images:
            ops.put_rows(x, batch.images.rows, batch.images.embeddings)
        return x


class RmsNorm:
    """`consumer_weight` is the largest matrix that its result meets, for which `fused_add` may quantize it.

    A zero-centred norm has an `offset` of 1, which is added to its weights as they are loaded.
    """

    def __init__(
        self, scope: Scope, size: int, eps: float, consumer_weight: Matrix | None = None, offset: float = 0.0
    ) -> None:
        self.ops, self.eps, self.consumer_weight = scope.ops, eps, consumer_weight
        self.weight = scope.array("weight", size, offset=offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight.value, self.eps)

    def fused_add(self, terms: Residual, factor: float = 1.0) -> tuple[Tensor, Tensor]:
        """One term, or the first plus `factor` times the second; and the norm of that."""
        if len(terms) == 1:
            return terms[0], self(terms[0])
        consumer_weight = self.consumer_weight.value if self.consumer_weight else None
        return self.ops.fused_add_norm(
            terms[0], terms[1], factor, self.weight.value, None, self.eps, consumer_weight
        )


class LayerNorm:
    def __init__(self, scope: Scope, size: int, eps: float, consumer_weight: Matrix | None = None) -> None:
        self.ops, self.eps, self.consumer_weight = scope.ops, eps, consumer_weight
        self.weight, self.bias = scope.array("weight", size), scope.array("bias", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight.value, self.bias.value, self.eps)

    def fused_add(self, terms: Residual) -> tuple[Tensor, Tensor]:
        consumer_weight = self.consumer_weight.value if self.consumer_weight else None
        return self.ops.fused_add_norm(
            terms[0], terms[1], 1.0, self.weight.value, self.bias.value, self.eps, consumer_weight
        )


class Linear:
    """`inputs` may be a shape, for a convolution that sees each patch once.

    A rank may hold some `rows`, which are outputs, or some `columns`, which give one term of the result.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int | tuple[int, ...],
        outputs: int,
        bias: bool = False,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> None:
        self.ops = scope.ops
        whole = scope.source("weight", outputs, *((inputs,) if isinstance(inputs, int) else inputs))
        self.weight = scope.matrix(whole.cut(rows, columns))
        has_bias = bias and not (columns and columns.start)
        self.bias = scope.concatenated(scope.source("bias", outputs).cut(rows)) if has_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)


class MergedLinear:
    """Several linear layers on one input, as one matmul.

    `outputs` gives each one's name and width, and `rows` the outputs held of those that are shared out.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        rows: Mapping[str, range | Sequence[range]] | None = None,
    ) -> None:
        def local(name: str, tensor: str, *width: int) -> list[Source]:
            whole = scope.source(f"{name}.{tensor}", outputs[name], *width)
            return whole.in_runs((rows or {}).get(name, range(outputs[name])))

        weights = [local(name, "weight", inputs) for name in outputs]
        self.ops, self.widths = scope.ops, [sum(run.matrix_shape[0] for run in runs) for runs in weights]
        self.weight = scope.matrix(*chain(*weights))
        biases = chain(*(local(name, "bias") for name in outputs))
        self.bias = scope.concatenated(*biases) if bias else None

    def forward_merged(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.forward_merged(x).split_with_sizes(self.widths, dim=1)


class LmHead:
    def __init__(self, scope: Scope, hidden: int, vocab_size: int) -> None:
        self.scope, self.tokens = scope, Division(vocab_size, "tokens", units=(1,))
        self.linear = Linear(
            scope.with_precision(Precision.HIGH), hidden, vocab_size, rows=scope.shard(self.tokens)
        )
        self.weight = self.linear.weight

    def __call__(self, x: Tensor) -> Tensor:
        return self.scope.all_gather(self.tokens, self.linear(x))
