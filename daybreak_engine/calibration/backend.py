"""Implements the backend that quantizes each matrix, with SmoothQuant and GPTQ, as the model calls it.

Every activation tensor has three consecutive groups of rows: the calibration text, the held-out text, and the
held-out text again. The first two are multiplied by the quantized weights, so each matrix is calibrated on
inputs that include the errors of the matrices before it. The third is multiplied by the float weights, as the
baseline for the quality report.

Activations pass between operators without smoothing. Each matmul divides its own input by the smoothing
factors.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from daybreak_core.architectures.layers import Gating
from daybreak_engine.calibration.budget import layer_of, name_of
from daybreak_engine.calibration.layerwise import FloatBackend
from daybreak_engine.calibration.smoothing_pairs import find_smoothing_pairs, is_linear_in_up
from daybreak_engine.layers.parameters import Matrix, TensorSlice
from daybreak_engine.models.decoder import DecoderModel
from quant.gptq import MAX_CHUNK_ELEMENTS, compute_hessian, damp_hessian, quantize_gptq, quantize_weighted_rtn
from quant.rtn import dequantize, fake_quantize_activations, rotate
from quant.schemes import QuantizedMatrix, WeightFormat
from quant.smoothing import smoothing_factors, subsample_rows
from quant.writer import tensors_of

# Every expert is also calibrated on tokens that were not routed to it, so that a rare one does not overfit.
# For the gate and up projections, the Hessian of all the layer's inputs is added with the weight of
# `PRIOR_TOKENS` tokens. For the down projection, `BORROWED_TOKENS` of those inputs run through the expert.
PRIOR_TOKENS, BORROWED_TOKENS = 512, 192
SAMPLED_EXPERTS, SAMPLED_OUTPUTS = 16, 256  # The sample of weights on which smoothing factors are chosen.


@dataclass
class ExpertRows:
    """Holds the indices, in ascending order, and the routing weights of the tokens routed to one expert."""

    number: int
    rows: Tensor
    topk_weights: Tensor  # [rows, 1]
    num_calibration: int  # How many of the rows are calibration text.
    num_quantized: int  # How many use the quantized weights: those, and the first copy of the held-out text.


class CalibrationRows(NamedTuple):
    """Says how the rows (one per token) of a calibration batch are divided.

    The calibration text comes first. Two copies of the held-out text follow: the first runs with the
    quantized weights, and the second with the float weights for comparison.
    """

    num_calibration: int
    num_held_out: int  # In each of the two copies.
    scored: Tensor  # The indices, within the held-out text, of the rows that need logits.


class CalibratingBackend(FloatBackend):
    """Quantizes each weight matrix when the forward pass first uses it, calibrating on the matrix's inputs.

    The pass continues with the quantized matrix's output, so later matrices can compensate for its error.
    Call `begin` before the forward pass, and `end_layer` after each layer.
    """

    def begin(
        self,
        network: DecoderModel,
        formats: Mapping[str, WeightFormat],
        rows: CalibrationRows,
        save: Callable[[Mapping[str, Tensor]], None],
        errors: dict[str, float],
    ) -> None:
        """Prepare to calibrate `network`. `formats` maps the name of each tensor to quantize to its format.

        `rows` says which tokens of the batch are calibration text and which are held out. `save` is called
        with each new or changed tensor of the output checkpoint. `errors` is filled in with the relative
        error of each quantized decoder matrix's output on the held-out text. A layer's routed experts share
        one entry.
        """
        self._formats, self._save, self.errors = formats, save, errors
        self._num_calibration, self._scored = rows.num_calibration, rows.scored
        self._num_quantized = rows.num_calibration + rows.num_held_out
        self._embedding = network.embedding.table.sources[0].name
        norms, self._pairs = find_smoothing_pairs(network)
        self._norms = {id(norm.weight.value): norm for norm in norms}
        self._normed: tuple[Tensor, Tensor] | None = None  # A norm's output, and its smoothing factors.
        # This layer's quantized matrices. Smoothing a later matrix's inputs may still change their scales.
        self._pending: dict[str, tuple[Matrix, QuantizedMatrix]] = {}

    def quantize_table(self, source: TensorSlice, values: Tensor, save: bool = True) -> Tensor:
        """Quantize the embedding table or the LM head by round-to-nearest, and return the dequantized values.

        GPTQ is not used, because a table that is read one row at a time cannot compensate for its errors. If
        `source` is to stay in float, `values` is returned unchanged. With `save`, the quantized tensors go
        into the output checkpoint. Pass False for a tied head, which was already saved as the embeddings.
        """
        if (format := self._formats.get(source.name)) is None:
            return values
        quantized = quantize_weighted_rtn(values.float(), format, torch.ones(values.shape[1]))
        if save:
            self._save_matrix([source], quantized)
        return dequantize(quantized)

    def end_layer(self) -> None:
        """Save the layer's quantized matrices, whose scales are final once the layer has run."""
        while self._pending:
            matrix, quantized = self._pending.popitem()[1]
            self._save_matrix(matrix.sources, quantized)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """Apply RMSNorm to `x`, and choose SmoothQuant factors for the result if this norm can absorb them.

        A norm can if `find_smoothing_pairs` lists it and its `consumer_weight` is to be quantized. The norm's
        weight is then divided by the factors and saved for the output checkpoint. The returned activations
        are not divided: the next matmul does that.
        """
        normed, norm = super().rms_norm(x, weight, eps), self._norms.get(id(weight))
        if (
            norm
            and (consumer_weight := norm.consumer_weight)
            and (format := self._formats.get(name_of(consumer_weight)))
        ):
            experts = subsample_rows(torch.arange(len(consumer_weight.experts)), SAMPLED_EXPERTS).tolist()
            sample = torch.cat(
                [subsample_rows(self.read_weight(consumer_weight, n), SAMPLED_OUTPUTS) for n in experts]
            )
            factors = smoothing_factors(normed[: self._num_calibration], sample, format)
            self._save_scaled(norm.weight.sources, 1 / factors)
            self._normed = normed, factors
        return normed

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        """Quantize `matrix` with SmoothQuant and GPTQ, calibrating on `x`, and return the matmul's output.

        The rows of `x` are the calibration tokens and two copies of the held-out tokens. The second copy is
        multiplied by the float matrix, for comparison. The quantized matrix is kept for `end_layer` to save,
        and its error is added to `errors`.

        A matrix that stays in float, such as a router, is saved rescaled by its input's SmoothQuant factors,
        if there are any. The LM head goes through `quantize_table` instead of GPTQ, and its result has logits
        only for the held-out tokens that are evaluated: first the quantized model's, and then the float
        model's.
        """
        name, values, factors = name_of(matrix), self.read_weight(matrix, index), self._factors(x)
        if layer_of(name) is None:
            head = self.quantize_table(matrix.sources[0], values, name != self._embedding)
            return torch.cat(
                [
                    x[self._num_calibration + self._scored] @ head.T,
                    x[self._num_quantized + self._scored] @ values.T,
                ]
            )
        if (format := self._formats.get(name)) is None:
            if factors is not None:
                self._save_scaled(matrix.sources, factors)
            return x @ values.T
        if (pair := self._pairs.get(name)) and (producer := self._pending.get(name_of(pair.producer))):
            # Smooth the inputs, and fold the factors into the scales of the matrix that produces them.
            owners = pair.outputs - pair.outputs.min()
            factors = smoothing_factors(
                x[: self._num_calibration], subsample_rows(values, SAMPLED_OUTPUTS), format, owners
            )
            scales = producer[1].scales
            scales[pair.outputs] = scales[pair.outputs] / factors[:, None]
        transformed = _transform_inputs(x[: self._num_quantized], factors, format)
        hessian = damp_hessian(compute_hessian(transformed[: self._num_calibration]), self._num_calibration)
        [quantized] = quantize_gptq(_transform_weight(values, factors, format)[None], hessian[None], format)
        self._pending[name] = matrix, quantized
        product, exact = transformed @ dequantize(quantized).T, x[self._num_calibration :] @ values.T
        self._record_error(matrix, product[self._num_calibration :], exact.chunk(2)[0])
        return torch.cat([product, exact.chunk(2)[1]])

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Matrix, down: Matrix, gating: Gating
    ) -> Tensor:
        """Quantize and save a layer's routed experts with SmoothQuant and GPTQ, and return their output.

        An expert is calibrated on its own tokens, weighted by their routing weights, and also on the layer's
        other tokens, so that a rarely selected expert does not overfit. A projection that was assigned no
        format stays in float.
        """
        gate_up_format, down_format = (self._formats.get(name_of(matrix)) for matrix in (gate_up, down))
        factors, num_calibration = self._factors(x), self._num_calibration
        num_held_out = self._num_quantized - num_calibration
        transformed = _transform_inputs(x[: self._num_quantized], factors, gate_up_format)
        typical_weight = topk_weights[:num_calibration].square().mean().sqrt()
        prior = compute_hessian(transformed[:num_calibration]) * (
            PRIOR_TOKENS * typical_weight**2 / num_calibration
        )
        borrowed = subsample_rows(transformed[:num_calibration], BORROWED_TOKENS)
        out = x.new_zeros(self._num_quantized, down.outputs)
        exact = x.new_zeros(2 * num_held_out, down.outputs)

        for experts in self._expert_batches(topk_weights, topk_ids, gate_up):
            # Compute the float output for both copies of the held-out text.
            gate_ups = [self.read_weight(gate_up, each.number) for each in experts]
            downs = [self.read_weight(down, each.number) for each in experts]
            for each, gate_up_weight, down_weight in zip(experts, gate_ups, downs, strict=True):
                rows = each.rows[each.num_calibration :]
                result = self.hidden(x[rows] @ gate_up_weight.T, gating) @ down_weight.T
                exact.index_add_(
                    0, rows - num_calibration, result * each.topk_weights[each.num_calibration :]
                )

            # Quantize the gate and up projections.
            inputs = [transformed[each.rows[: each.num_quantized]] for each in experts]
            hessians = (
                damp_hessian(
                    compute_hessian(own[: e.num_calibration] * e.topk_weights[: e.num_calibration]) + prior,
                    e.num_calibration + PRIOR_TOKENS,
                )
                for e, own in zip(experts, inputs, strict=True)
            )
            new_gate_ups = _quantize(
                [_transform_weight(gate_up_weight, factors, gate_up_format) for gate_up_weight in gate_ups],
                hessians,
                gate_up_format,
            )

            # Smooth and quantize the down projections, on the outputs of the quantized gate and up.
            hiddens, samples = [], []
            for n, (each, own) in enumerate(zip(experts, inputs, strict=True)):
                hidden = self.hidden(torch.cat([borrowed, own]) @ _values_of(new_gate_ups[n]).T, gating)
                weights = torch.cat(
                    [typical_weight.expand(len(borrowed), 1), each.topk_weights[: each.num_calibration]]
                )
                down_factors = None
                if (
                    down_format
                    and isinstance(new_gate_up := new_gate_ups[n], QuantizedMatrix)
                    and is_linear_in_up(gating)
                ):
                    down_factors = smoothing_factors(hidden[: len(weights)] * weights, downs[n], down_format)
                    new_gate_up.scales[down.inputs :] /= down_factors[:, None]
                hidden = _transform_inputs(hidden, down_factors, down_format)
                downs[n] = _transform_weight(downs[n], down_factors, down_format)
                hiddens.append(hidden[len(borrowed) :])
                samples.append(hidden[: len(weights)] * weights)
            new_downs = _quantize(
                downs, (damp_hessian(compute_hessian(s), len(s)) for s in samples), down_format
            )

            # Compute the quantized output, and save the experts.
            for each, hidden, new_gate_up, new_down in zip(
                experts, hiddens, new_gate_ups, new_downs, strict=True
            ):
                result = (hidden @ _values_of(new_down).T).mul_(each.topk_weights[: each.num_quantized])
                out.index_add_(0, each.rows[: each.num_quantized], result)
                for matrix, quantized in ((gate_up, new_gate_up), (down, new_down)):
                    if isinstance(quantized, QuantizedMatrix):
                        self._save_matrix(matrix.experts[each.number], quantized)
        self._record_error(down, out[num_calibration:], exact[:num_held_out])
        return torch.cat([out, exact[num_held_out:]])

    def _expert_batches(
        self, topk_weights: Tensor, topk_ids: Tensor, gate_up: Matrix
    ) -> Iterator[list[ExpertRows]]:
        """Yield a layer's experts, each with its routed tokens, in batches sized for GPTQ's memory limit."""
        max_experts = max(1, MAX_CHUNK_ELEMENTS // (gate_up.inputs * (gate_up.inputs + gate_up.outputs)))
        for numbers in torch.arange(len(gate_up.experts)).split(max_experts):
            batch = []
            for number in numbers.tolist():
                rows, columns = torch.where(topk_ids == number)
                counts = (int((rows < end).sum()) for end in (self._num_calibration, self._num_quantized))
                batch.append(ExpertRows(number, rows, topk_weights[rows, columns, None], *counts))
            yield batch

    def _factors(self, x: Tensor) -> Tensor | None:
        """Return the SmoothQuant factors that `rms_norm` last chose, if they are for `x`, or None."""
        return self._normed[1] if self._normed and self._normed[0] is x else None

    def _record_error(self, matrix: Matrix, result: Tensor, exact: Tensor) -> None:
        """Record in `errors` the relative error of a quantized matrix's output `result` against `exact`.

        The key is a readable module name, such as "model.layers.0.mlp.gate_proj + up_proj".
        """
        first, *others = (source.name.removesuffix(".weight") for source in matrix.experts[0])
        name = " + ".join(
            [re.sub(r"(?<=experts)\.0\.\w+$", "", first), *(n.rpartition(".")[2] for n in others)]
        )
        self.errors[name] = float((result - exact).norm() / exact.norm().clamp_min(1e-30))

    def _save_scaled(self, sources: Sequence[TensorSlice], factors: Tensor) -> None:
        """Save float tensors multiplied by `factors`, in the dtype that the checkpoint stores them in."""
        for source in sources:
            self._save({source.name: (self.sources.floats(source) * factors).to(self.sources.dtype(source))})

    def _save_matrix(self, sources: Sequence[TensorSlice], matrix: QuantizedMatrix) -> None:
        """Split a quantized, possibly fused matrix into its checkpoint tensors, and save them."""
        first = 0
        for source in sources:
            self._save(tensors_of(source.name, matrix.rows(slice(first, first := first + source.shape[0]))))


def _transform_inputs(x: Tensor, factors: Tensor | None, format: WeightFormat | None) -> Tensor:
    """Transform the activations `x` as inference does before it multiplies them by a matrix of `format`.

    They are divided by the SmoothQuant `factors` and get the format's Hadamard rotation, if any. If the
    format has 8-bit activations, they are also quantized and dequantized.
    """
    x = x if factors is None else x / factors
    if format is None:
        return x
    return fake_quantize_activations(x, format) if format.activation_bits == 8 else rotate(x, format.rotation)


def _transform_weight(values: Tensor, factors: Tensor | None, format: WeightFormat | None) -> Tensor:
    """Multiply a float weight by the SmoothQuant `factors`, and apply any Hadamard rotation of `format`.

    This cancels the division and rotation that `_transform_inputs` applies to the activations, so those two
    do not change the matmul's result.
    """
    return rotate(values if factors is None else values * factors, format.rotation if format else 0)


def _quantize(
    matrices: list[Tensor], hessians: Iterator[Tensor], format: WeightFormat | None
) -> Sequence[Tensor | QuantizedMatrix]:
    """Quantize the matrices with GPTQ, or return them unchanged if `format` is None."""
    if format is None:
        return matrices
    return quantize_gptq(torch.stack(matrices), torch.stack(list(hessians)), format)


def _values_of(matrix: Tensor | QuantizedMatrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else dequantize(matrix)
