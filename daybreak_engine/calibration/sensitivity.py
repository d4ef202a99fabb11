"""Measures how much quantizing each matrix alone changes the model's predictions.

All matrices are measured in one pass. A short text runs through the float model. At each candidate matrix's
layer, a copy of the text's activations joins the batch. That copy uses the quantized version of that one
matrix, and float weights everywhere else.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from daybreak_engine.calibration.budget import layer_of, name_of
from daybreak_engine.calibration.layerwise import Activations, FloatBackend, LayerwiseModel, divergences
from daybreak_engine.layers.parameters import Matrix
from quant.gptq import quantize_weighted_rtn
from quant.rtn import dequantize
from quant.schemes import WeightFormat

MAX_LOGITS = 1 << 26  # The number of logits to compute at once, which bounds memory.


class BranchingBackend(FloatBackend):
    """Runs several copies of a text in one batch, each with a different matrix quantized by RTN."""

    formats: Mapping[str, WeightFormat]
    copies: Sequence[str]  # The name of each copy's quantized matrix. It is "" for the float original.

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        values = self.read_weight(matrix, index)
        product = x @ values.T
        if (name := name_of(matrix)) in self.copies:
            own, out = (each.chunk(len(self.copies))[self.copies.index(name)] for each in (x, product))
            quantized = quantize_weighted_rtn(values, self.formats[name], own.square().sum(0) + 1e-20)
            out.copy_(own @ dequantize(quantized).T)
        return product


def measure(
    original: LayerwiseModel,
    formats: Mapping[str, WeightFormat],
    tokens: Sequence[int],
    advance: Callable[[], None],
) -> dict[str, float]:
    """Return, for each matrix in `formats`, the mean KL divergence that quantizing it alone causes.

    The divergence is from the float model's predictions on the sequence `tokens`. `advance` is called after
    each layer, to report progress.
    """
    ops, rows, copies = BranchingBackend(), len(tokens), [""]
    ops.formats, ops.copies = formats, copies
    layerwise, vocab_size = LayerwiseModel(original.model, ops), original.model.architecture.vocab_size
    layerwise.load(original.sources)
    activations = layerwise.start([tokens])
    for number in range(layerwise.network.num_layers):
        new = [name for name in formats if layer_of(name) == number]
        copies += new

        def branched(x: Tensor, count: int = len(new)) -> Tensor:
            return torch.cat([x, x[:rows].repeat(count, 1)])

        topk_indices = None if activations.topk_indices is None else branched(activations.topk_indices)
        activations = layerwise.layer(
            number,
            Activations([tokens] * len(copies), list(map(branched, activations.residual)), topk_indices),
        )
        advance()

    hidden, results = layerwise.network.final_norm(activations.residual), {}
    exact, step = layerwise.network.compute_logits(hidden[:rows]), max(1, MAX_LOGITS // (rows * vocab_size))
    for first in range(1, len(copies), step):
        logits = layerwise.network.compute_logits(hidden[first * rows : (first + step) * rows])
        for name, own in zip(copies[first : first + step], logits.split(rows), strict=True):
            results[name] = float(divergences(exact, own).mean())
    return results
