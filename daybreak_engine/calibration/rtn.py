"""Quantizes by round-to-nearest (RTN), the uncalibrated baseline that a calibrated checkpoint must beat."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from daybreak_core.settings import Quantization
from daybreak_engine.calibration.budget import name_of
from daybreak_engine.calibration.layerwise import FloatBackend, LayerwiseModel, Tokens
from daybreak_engine.layers.parameters import Array, Matrix
from quant.gptq import quantize_weighted_rtn
from quant.rtn import dequantize, fake_quantize_activations, rotate
from quant.schemes import QuantizedMatrix, WeightFormat, format_for


def quantize_uncalibrated(weight: Tensor, format: WeightFormat) -> QuantizedMatrix:
    """Quantize `weight` to `format` by round-to-nearest, after any Hadamard rotation that the format has.

    The scales are exactly representable in bfloat16.
    """
    return quantize_weighted_rtn(rotate(weight.float(), format.rotation), format, torch.ones(weight.shape[1]))


class RtnBackend(FloatBackend):
    """Simulates RTN by quantizing each matrix and its inputs whenever they are multiplied.

    `format_of` returns a matrix's format, or None to leave the matrix in float.
    """

    def __init__(self, format_of: Callable[[Matrix], WeightFormat | None]) -> None:
        super().__init__()
        self._format_of = format_of

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        if (format := self._format_of(matrix)) is None:
            return super().multiply(x, matrix, index)
        weight = dequantize(quantize_uncalibrated(self.read_weight(matrix, index), format))
        return fake_quantize_activations(x, format) @ weight.T


def logits_quantized_at_load(
    original: LayerwiseModel, scheme: Quantization, sequences: Tokens, rows: Tensor
) -> Tensor:
    """Simulate serving the float model with `--quantization` set to `scheme`, and return its logits.

    That flag quantizes by round-to-nearest at load time, and is the baseline for calibration. `rows` are the
    indices of the tokens whose logits are wanted, within the concatenated `sequences`.
    """
    layerwise = LayerwiseModel(
        original.model, RtnBackend(lambda m: format_for(scheme, m.precision, m.inputs))
    )
    layerwise.load(original.sources)
    return _logits(layerwise, sequences, rows)


def formats_at_load(layerwise: LayerwiseModel, scheme: Quantization) -> dict[str, WeightFormat]:
    """Return, by tensor name, the formats that `daybreak serve --quantization` gives a float checkpoint.

    An LM head that is tied to the embeddings is left out, as is a matrix that is only part of a tensor,
    because a checkpoint cannot store either of them quantized.
    """
    tables = {
        each.sources[0].name for each in layerwise.parameters if isinstance(each, Array) and each.is_table
    }
    return {
        source.name: format
        for matrix in layerwise.matrices
        if (format := format_for(scheme, matrix.precision, matrix.inputs))
        and not any(source.rows or source.name in tables for source in matrix.sources)
        for source in matrix.sources
    }


def logits_in_formats(
    original: LayerwiseModel, formats: Mapping[str, WeightFormat], sequences: Tokens, rows: Tensor
) -> Tensor:
    """Return the model's logits when its tensors are quantized to `formats` by round-to-nearest.

    `rows` are the indices of the tokens whose logits are wanted, within the concatenated `sequences`.
    """
    layerwise = LayerwiseModel(original.model, RtnBackend(lambda matrix: formats.get(name_of(matrix))))
    layerwise.load(original.sources)
    table = layerwise.network.embedding.table
    if format := formats.get(table.sources[0].name):
        table.value = dequantize(quantize_uncalibrated(table.value, format))
    return _logits(layerwise, sequences, rows)


def _logits(layerwise: LayerwiseModel, sequences: Tokens, rows: Tensor) -> Tensor:
    activations = layerwise.start(sequences)
    for number in range(layerwise.network.num_layers):
        activations = layerwise.layer(number, activations)
    return layerwise.network.compute_logits(layerwise.network.final_norm(activations.residual)[rows])
