"""What rounding one matrix alone does to the model's predictions.

A short text goes through the float model. At each candidate's layer a copy of it branches off, meets that
one matrix rounded, and goes on through the float layers beside the original.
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

MAX_LOGITS = 1 << 26


class BranchingBackend(FloatBackend):
    formats: Mapping[str, WeightFormat]
    copies: Sequence[str]  # For each copy of the text, the matrix that it meets rounded.

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        values = self.values(matrix, index)
        product = x @ values.T
        if (name := name_of(matrix)) in self.copies:
            own, out = (each.chunk(len(self.copies))[self.copies.index(name)] for each in (x, product))
            rounded = quantize_weighted_rtn(values, self.formats[name], own.square().sum(0) + 1e-20)
            out.copy_(own @ dequantize(rounded).T)
        return product


def measure(
    original: LayerwiseModel,
    formats: Mapping[str, WeightFormat],
    tokens: Sequence[int],
    advance: Callable[[], None],
) -> dict[str, float]:
    """The divergence that each matrix of `formats` causes."""
    ops, rows, copies = BranchingBackend(), len(tokens), [""]
    ops.formats, ops.copies = formats, copies
    layerwise, vocab_size = LayerwiseModel(original.model, ops), original.model.architecture.vocab_size
    layerwise.load(original.sources)
    stream = layerwise.start([tokens])
    for number in range(layerwise.network.num_layers):
        new = [name for name in formats if layer_of(name) == number]
        copies += new

        def branched(x: Tensor, count: int = len(new)) -> Tensor:
            return torch.cat([x, x[:rows].repeat(count, 1)])

        topk_indices = None if stream.topk_indices is None else branched(stream.topk_indices)
        stream = layerwise.layer(
            number, Activations([tokens] * len(copies), list(map(branched, stream.residual)), topk_indices)
        )
        advance()

    hidden, results = layerwise.network.final_norm(stream.residual), {}
    exact, step = layerwise.network.compute_logits(hidden[:rows]), max(1, MAX_LOGITS // (rows * vocab_size))
    for first in range(1, len(copies), step):
        logits = layerwise.network.compute_logits(hidden[first * rows : (first + step) * rows])
        for name, own in zip(copies[first : first + step], logits.split(rows), strict=True):
            results[name] = float(divergences(exact, own).mean())
    return results
