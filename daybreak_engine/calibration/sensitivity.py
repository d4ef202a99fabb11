"""What rounding one matrix alone does to the model's predictions.

A short text goes through the float model. At each candidate's layer a copy of it branches off, meets that
one matrix rounded, and goes on through the float layers beside the original.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from daybreak_engine.calibration.budget import layer_of, name_of
from daybreak_engine.calibration.layerwise import FloatBackend, Stream, Walk, divergences
from daybreak_engine.weights.parameters import Matrix
from quant.gptq import round_plainly
from quant.rtn import dequantize
from quant.schemes import WeightFormat

MOST_LOGITS = 1 << 26


class BranchingBackend(FloatBackend):
    formats: Mapping[str, WeightFormat]
    copies: Sequence[str]  # For each copy of the text, the matrix that it meets rounded.

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        values = self.values(matrix, index)
        product = x @ values.T
        if (name := name_of(matrix)) in self.copies:
            own, out = (each.chunk(len(self.copies))[self.copies.index(name)] for each in (x, product))
            rounded = round_plainly(values, self.formats[name], own.square().sum(0) + 1e-20)
            out.copy_(own @ dequantize(rounded).T)
        return product


def measure(
    original: Walk, formats: Mapping[str, WeightFormat], tokens: Sequence[int], advance: Callable[[], None]
) -> dict[str, float]:
    """The divergence that each matrix of `formats` causes."""
    ops, rows, copies = BranchingBackend(), len(tokens), [""]
    ops.formats, ops.copies = formats, copies
    walk, vocab_size = Walk(original.model, ops), original.model.architecture.vocab_size
    walk.load(original.sources)
    stream = walk.start([tokens])
    for number in range(walk.network.depth):
        new = [name for name in formats if layer_of(name) == number]
        copies += new

        def branched(x: Tensor, count: int = len(new)) -> Tensor:
            return torch.cat([x, x[:rows].repeat(count, 1)])

        selection = None if stream.selection is None else branched(stream.selection)
        stream = walk.layer(
            number, Stream([tokens] * len(copies), list(map(branched, stream.residual)), selection)
        )
        advance()

    hidden, results = walk.network.final_norm(stream.residual), {}
    exact, step = walk.network.compute_logits(hidden[:rows]), max(1, MOST_LOGITS // (rows * vocab_size))
    for first in range(1, len(copies), step):
        logits = walk.network.compute_logits(hidden[first * rows : (first + step) * rows])
        for name, own in zip(copies[first : first + step], logits.split(rows), strict=True):
            results[name] = float(divergences(exact, own).mean())
    return results
