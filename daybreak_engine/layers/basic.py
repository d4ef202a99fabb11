"""Implements embeddings, norms, linear layers and the LM head."""

from collections.abc import Mapping, Sequence
from itertools import chain

from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingState, VocabShard
from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.layers.context import Residual
from daybreak_engine.layers.parameters import Matrix, TensorSlice, WeightScope
from quant.schemes import Precision


class Embedding:
    """Looks up token embeddings, and overwrites the rows of image placeholders with image embeddings.

    Tensor parallelism divides the table's columns among the ranks, and the result is all-gathered.
    """

    def __init__(self, scope: WeightScope, vocab_size: int, size: int) -> None:
        self.scope, self.channels = scope, ShardedDimension(size, "channels", units=(1,))
        self.table = scope.on_first_stage().table(
            scope.source("weight", vocab_size, size).cut(columns=scope.shard(self.channels))
        )

    def __call__(self, batch: ForwardBatch) -> Tensor:
        ops = self.scope.ops
        x = self.scope.all_gather(self.channels, ops.take_rows(self.table.value, batch.tokens))
        if batch.images:
            ops.put_rows(x, batch.images.rows, batch.images.embeddings)
        return x


class RmsNorm:
    """Implements RMSNorm, alone or fused with the residual addition before it.

    `consumer_weight` is the largest weight matrix that the norm's output is multiplied by. `fused_add` may
    quantize the output for that matrix in the same kernel.

    With `consumer_weight=None`, the output is not quantized. `offset` is added to the norm's weights when
    they are loaded. It is 1 for a zero-centred norm.
    """

    def __init__(
        self,
        scope: WeightScope,
        size: int,
        eps: float,
        consumer_weight: Matrix | None = None,
        offset: float = 0.0,
    ) -> None:
        self.ops, self.eps, self.consumer_weight = scope.ops, eps, consumer_weight
        self.weight = scope.array("weight", size, offset=offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight.value, self.eps)

    def fused_add(self, residual: Residual, factor: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return `residual[0] + factor * residual[1]` and the norm of that sum.

        If `residual` has only one tensor, return that tensor and its norm.
        """
        if len(residual) == 1:
            return residual[0], self(residual[0])
        consumer_weight = self.consumer_weight.value if self.consumer_weight else None
        return self.ops.fused_add_norm(
            residual[0], residual[1], factor, self.weight.value, None, self.eps, consumer_weight
        )


class LayerNorm:
    """Implements LayerNorm with a bias, alone or fused with the residual addition before it.

    `consumer_weight` is the largest weight matrix that the norm's output is multiplied by. `fused_add` may
    quantize the output for that matrix in the same kernel.
    """

    def __init__(
        self, scope: WeightScope, size: int, eps: float, consumer_weight: Matrix | None = None
    ) -> None:
        self.ops, self.eps, self.consumer_weight = scope.ops, eps, consumer_weight
        self.weight, self.bias = scope.array("weight", size), scope.array("bias", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight.value, self.bias.value, self.eps)

    def fused_add(self, residual: Residual) -> tuple[Tensor, Tensor]:
        """Return `residual[0] + residual[1]` and the norm of that sum."""
        consumer_weight = self.consumer_weight.value if self.consumer_weight else None
        return self.ops.fused_add_norm(
            residual[0], residual[1], 1.0, self.weight.value, self.bias.value, self.eps, consumer_weight
        )


class Linear:
    """Implements a linear layer, or one tensor parallel rank's shard of it.

    With `rows`, the rank holds only those output channels (column parallel, in Megatron's terms). With
    `columns`, it holds only those input channels (row parallel): the caller must all-reduce the result, and
    only the first rank adds the bias.

    `inputs` may be a shape, for the weights of a convolution whose stride equals its kernel size.
    """

    def __init__(
        self,
        scope: WeightScope,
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
    """Runs several linear layers that have the same input, such as Q, K and V, as one matmul.

    `outputs` maps each layer's name in the checkpoint to its output width. For a layer that tensor
    parallelism divides, `rows` gives the output channels that this rank holds. A layer that is not in `rows`
    is held whole. Calling the object returns one tensor per layer.
    """

    def __init__(
        self,
        scope: WeightScope,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        rows: Mapping[str, range | Sequence[range]] | None = None,
    ) -> None:
        def local_rows(name: str, tensor: str, *width: int) -> list[TensorSlice]:
            whole = scope.source(f"{name}.{tensor}", outputs[name], *width)
            return whole.in_runs((rows or {}).get(name, range(outputs[name])))

        weights = [local_rows(name, "weight", inputs) for name in outputs]
        self.ops, self.widths = scope.ops, [sum(run.matrix_shape[0] for run in runs) for runs in weights]
        self.weight = scope.matrix(*chain(*weights))
        biases = chain(*(local_rows(name, "bias") for name in outputs))
        self.bias = scope.concatenated(*biases) if bias else None

    def forward_merged(self, x: Tensor) -> Tensor:
        """Return the outputs of all the layers side by side in one tensor."""
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.forward_merged(x).split_with_sizes(self.widths, dim=1)


class LmHead:
    """Projects final hidden states to logits, which it multiplies by `scale`.

    Tensor parallelism divides the vocabulary among the ranks. Sampling works on each rank's own `shard`, and
    only calling the object all-gathers the logits.
    """

    def __init__(self, scope: WeightScope, hidden: int, vocab_size: int, scale: float = 1.0) -> None:
        self.scope, self.tokens = scope, ShardedDimension(vocab_size, "tokens", units=(1,))
        self.vocab_size, self.scale = vocab_size, scale
        self.shard = VocabShard(scope.shard(self.tokens), scope.placement.tensor)
        self.linear = Linear(
            scope.with_precision(Precision.HIGH), hidden, vocab_size, rows=self.shard.token_ids
        )
        self.weight = self.linear.weight

    def __call__(self, x: Tensor) -> Tensor:
        return self.scope.all_gather(self.tokens, self.shard_logits(x))

    def shard_logits(self, x: Tensor) -> Tensor:
        """Return the logits of this rank's shard of the vocabulary."""
        logits = self.linear(x)
        return logits if self.scale == 1 else self.scope.ops.scale(logits, self.scale)

    def sample(
        self, x: Tensor, batch: SamplingBatch, state: SamplingState, token_ids: Tensor, logprobs: Tensor
    ) -> None:
        """Sample from `shard_logits(x)` into `token_ids` and `logprobs`. See `Backend.lm_head_sample`."""
        weight, ops = self.weight.value, self.scope.ops
        ops.lm_head_sample(x, weight, self.scale, batch, state, self.shard, token_ids, logprobs)
