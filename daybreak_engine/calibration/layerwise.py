"""Runs a model one layer at a time, with only that layer's KV cache in memory and no packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.layers import Gating
from daybreak_engine.backends import Backend
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.layers.context import Residual
from daybreak_engine.layers.parameters import Array, Matrix, WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.runner.persistent_batch import PersistentBatch, SequenceSpan, StepShape, step_of
from daybreak_engine.weights.sources import CheckpointReader

Tokens = Sequence[Sequence[int]]


class FloatBackend(Backend):
    """Runs the model in float32 on the CPU, and reads each matrix from the checkpoint whenever it is used.

    The operators get the `Matrix` parameter itself as their weight. Subclasses override `multiply` to
    quantize it.
    """

    sources: CheckpointReader

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def read_weight(self, matrix: Matrix, index: int = 0) -> Tensor:
        """Read a matrix, or its expert or head `index`, from the checkpoint as float32."""
        return self.sources.matrix(matrix.experts[index], torch.float32)

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        """Return `x` times the transpose of a matrix, or of its expert or head `index`."""
        return x @ self.read_weight(matrix, index).T

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if x.ndim == 3:
            return torch.cat([self.multiply(head, weight, n) for n, head in enumerate(x.unbind(1))], dim=1)
        product = self.multiply(x, weight)
        return product if bias is None else product.add_(bias)

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Matrix, down: Matrix, gating: Gating
    ) -> Tensor:
        out = x.new_zeros(len(x), down.outputs)
        for expert in topk_ids.unique().tolist():
            rows, columns = torch.where(topk_ids == expert)
            hidden = self.hidden(self.multiply(x[rows], gate_up, expert), gating)
            out.index_add_(
                0, rows, self.multiply(hidden, down, expert).mul_(topk_weights[rows, columns, None])
            )
        return out

    def hidden(self, gate_and_up: Tensor, gating: Gating) -> Tensor:
        """Return an expert's gated activation, given the output of its fused gate and up projections."""
        gate, up = gate_and_up.chunk(2, dim=1)
        return self.glu(gate, up, gating)


@dataclass
class Activations:
    """Holds the hidden states between two layers, for a batch of sequences with their tokens concatenated."""

    tokens: Tokens
    residual: Residual
    topk_indices: Tensor | None = None


class LayerwiseModel:
    """Wraps a network so that the caller can run it on whole sequences, one layer at a time."""

    def __init__(self, model: Model, ops: FloatBackend) -> None:
        self.model, self.ops, scope = model, ops, WeightScope(ops)
        self.network = build_network(scope, model)
        self.parameters, self._text = [each for _, each in scope.declared], scope.parameters("text")
        self.matrices = [each for each in self._text if isinstance(each, Matrix)]

    def load(self, sources: CheckpointReader) -> None:
        """Load the text model's norms, biases and embedding tables. Matrices are read only when used."""
        self.sources = self.ops.sources = sources
        for parameter in self._text:
            parameter.value = sources.array(parameter, None) if isinstance(parameter, Array) else parameter

    def start(self, tokens: Tokens) -> Activations:
        """Embed the sequences, and return the input of the first layer."""
        return Activations(tokens, self.network.embed(self._batch(tokens, None)))

    def layer(self, number: int, activations: Activations) -> Activations:
        """Run decoder layer `number` on the previous layer's `activations`, and return the layer's output."""
        layer = self.network.layers[number]
        context = self.network.make_context(self._batch(activations.tokens, number))
        context.topk_indices = activations.topk_indices
        residual = layer.forward_mlp(layer.forward_attention(activations.residual, context))
        return Activations(activations.tokens, residual, context.topk_indices)

    def _batch(self, sequences: Tokens, layer: int | None) -> ForwardBatch:
        """Return a batch that prefills the sequences, with a new KV cache and state for `layer` only.

        If `layer` is None, the batch has no cache or state, which is enough for the embedding lookup.
        """
        size, layout = self.ops.page_tokens, self.model.architecture.state
        counts = [-(-len(tokens) // size) for tokens in sequences]
        state = {
            each.name: torch.zeros(sum(counts), size // each.pool, each.heads, each.width).transpose(1, 2)
            for each in layout.paged
            if each.name.startswith(f"{layer}.")
        } | {
            each.name: torch.zeros(len(sequences), *each.shape)
            for each in layout.slots
            if each.name.startswith(f"{layer}.")
        }
        step = step_of(
            [
                SequenceSpan(tokens, 0, range(end - count, end), slot)
                for slot, (tokens, count, end) in enumerate(
                    zip(sequences, counts, accumulate(counts), strict=True)
                )
            ]
        )
        shape = StepShape.of(step)
        inputs = PersistentBatch(shape.tokens, shape.sequences, max(counts), state, self.ops.staging)
        inputs.fill(step)
        return inputs.forward_batch(shape)


def divergences(exact: Tensor, logits: Tensor) -> Tensor:
    """Return each row's KL divergence in nats, KL(softmax(exact) || softmax(logits))."""
    expected = exact.log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1)
