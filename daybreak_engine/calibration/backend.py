"""Operators that round each matrix on the rows that it is given, and then multiply by the result.

The rows are the calibration text, then the held-out text, then the held-out text again. The first two meet
rounded weights, so each matrix is fitted to the errors before it. The last meets the float ones.
Activations are never left smoothed: a matrix divides them itself.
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

# Every expert is also fitted to tokens that did not choose it, so a rare one is not fitted to a few.
# This is how many of its own tokens the layer's inputs count as, and how many are run through it.
PRIOR_TOKENS, BORROWED_TOKENS = 512, 192
SAMPLED_EXPERTS, SAMPLED_OUTPUTS = 16, 256  # For smoothing.


@dataclass
class Expert:
    """One expert's rows, in the order of the stream."""

    number: int
    rows: Tensor
    topk_weights: Tensor  # [rows, 1]
    fitted: int  # How many of them are calibration text,
    rounded: int  # and how many meet rounded weights.


class Rows(NamedTuple):
    fitted: int
    held_out: int
    scored: Tensor  # Those of the held-out ones that need logits.


class CalibratingBackend(FloatBackend):
    def begin(
        self,
        network: DecoderModel,
        formats: Mapping[str, WeightFormat],
        rows: Rows,
        keep: Callable[[Mapping[str, Tensor]], None],
        errors: dict[str, float],
    ) -> None:
        """`keep` takes each tensor that differs from the checkpoint's.

        `errors` gets that of each matrix's results on the held-out text, as a share of them.
        """
        self._formats, self._keep, self.errors = formats, keep, errors
        self._fitted, self._rounded, self._scored = rows.fitted, rows.fitted + rows.held_out, rows.scored
        self._embedding = network.embedding.table.sources[0].name
        norms, self._pairs = find_smoothing_pairs(network)
        self._norms = {id(norm.weight.value): norm for norm in norms}
        self._normed: tuple[Tensor, Tensor] | None = None  # A norm's result, and its smoothing factors.
        self._pending: dict[str, tuple[Matrix, QuantizedMatrix]] = {}  # A later matrix may still scale them.

    def rounded_table(self, source: TensorSlice, values: Tensor, is_new: bool = True) -> Tensor:
        """The embeddings or the head. Read a row at a time, a table cannot make up for its errors."""
        if (format := self._formats.get(source.name)) is None:
            return values
        rounded = quantize_weighted_rtn(values.float(), format, torch.ones(values.shape[1]))
        if is_new:
            self._keep_matrix([source], rounded)
        return dequantize(rounded)

    def end_layer(self) -> None:
        while self._pending:
            matrix, rounded = self._pending.popitem()[1]
            self._keep_matrix(matrix.sources, rounded)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        normed, norm = super().rms_norm(x, weight, eps), self._norms.get(id(weight))
        if (
            norm
            and (consumer_weight := norm.consumer_weight)
            and (format := self._formats.get(name_of(consumer_weight)))
        ):
            experts = subsample_rows(torch.arange(len(consumer_weight.experts)), SAMPLED_EXPERTS).tolist()
            sample = torch.cat(
                [subsample_rows(self.values(consumer_weight, n), SAMPLED_OUTPUTS) for n in experts]
            )
            factors = smoothing_factors(normed[: self._fitted], sample, format)
            self._keep_scaled(norm.weight.sources, 1 / factors)
            self._normed = normed, factors
        return normed

    def multiply(self, x: Tensor, matrix: Matrix, index: int = 0) -> Tensor:
        name, values, factors = name_of(matrix), self.values(matrix, index), self._factors(x)
        if layer_of(name) is None:
            head = self.rounded_table(matrix.sources[0], values, name != self._embedding)
            return torch.cat(
                [x[self._fitted + self._scored] @ head.T, x[self._rounded + self._scored] @ values.T]
            )
        if (format := self._formats.get(name)) is None:
            if factors is not None:
                self._keep_scaled(matrix.sources, factors)
            return x @ values.T
        if (pair := self._pairs.get(name)) and (made := self._pending.get(name_of(pair.producer))):
            owners = pair.outputs - pair.outputs.min()
            factors = smoothing_factors(
                x[: self._fitted], subsample_rows(values, SAMPLED_OUTPUTS), format, owners
            )
            scales = made[1].scales
            scales[pair.outputs] = scales[pair.outputs] / factors[:, None]
        seen = _as_seen(x[: self._rounded], factors, format)
        moments = damp_hessian(compute_hessian(seen[: self._fitted]), self._fitted)
        [rounded] = quantize_gptq(_facing(values, factors, format)[None], moments[None], format)
        self._pending[name] = matrix, rounded
        product, exact = seen @ dequantize(rounded).T, x[self._fitted :] @ values.T
        self._record_error(matrix, product[self._fitted :], exact.chunk(2)[0])
        return torch.cat([product, exact.chunk(2)[1]])

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Matrix, down: Matrix, gating: Gating
    ) -> Tensor:
        first, second = (self._formats.get(name_of(matrix)) for matrix in (gate_up, down))
        factors, fitted, held_out = self._factors(x), self._fitted, self._rounded - self._fitted
        seen = _as_seen(x[: self._rounded], factors, first)
        usual_share = topk_weights[:fitted].square().mean().sqrt()
        prior = compute_hessian(seen[:fitted]) * (PRIOR_TOKENS * usual_share**2 / fitted)
        borrowed = subsample_rows(seen[:fitted], BORROWED_TOKENS)
        out, exact = x.new_zeros(self._rounded, down.outputs), x.new_zeros(2 * held_out, down.outputs)

        for experts in self._in_runs(topk_weights, topk_ids, gate_up):
            uppers = [self.values(gate_up, each.number) for each in experts]
            lowers = [self.values(down, each.number) for each in experts]
            for each, upper, lower in zip(experts, uppers, lowers, strict=True):
                rows = each.rows[each.fitted :]
                result = self.hidden(x[rows] @ upper.T, gating) @ lower.T
                exact.index_add_(0, rows - fitted, result * each.topk_weights[each.fitted :])

            inputs = [seen[each.rows[: each.rounded]] for each in experts]
            moments = (
                damp_hessian(
                    compute_hessian(own[: e.fitted] * e.topk_weights[: e.fitted]) + prior,
                    e.fitted + PRIOR_TOKENS,
                )
                for e, own in zip(experts, inputs, strict=True)
            )
            tops = _round([_facing(upper, factors, first) for upper in uppers], moments, first)

            hiddens, samples = [], []
            for n, (each, own) in enumerate(zip(experts, inputs, strict=True)):
                hidden = self.hidden(torch.cat([borrowed, own]) @ _values_of(tops[n]).T, gating)
                weights = torch.cat([usual_share.expand(len(borrowed), 1), each.topk_weights[: each.fitted]])
                inner = None
                if second and isinstance(top := tops[n], QuantizedMatrix) and is_linear_in_up(gating):
                    inner = smoothing_factors(hidden[: len(weights)] * weights, lowers[n], second)
                    top.scales[down.inputs :] /= inner[:, None]
                hidden, lowers[n] = _as_seen(hidden, inner, second), _facing(lowers[n], inner, second)
                hiddens.append(hidden[len(borrowed) :])
                samples.append(hidden[: len(weights)] * weights)
            bottoms = _round(lowers, (damp_hessian(compute_hessian(s), len(s)) for s in samples), second)

            for each, hidden, top, bottom in zip(experts, hiddens, tops, bottoms, strict=True):
                result = (hidden @ _values_of(bottom).T).mul_(each.topk_weights[: each.rounded])
                out.index_add_(0, each.rows[: each.rounded], result)
                for matrix, rounded in ((gate_up, top), (down, bottom)):
                    if isinstance(rounded, QuantizedMatrix):
                        self._keep_matrix(matrix.experts[each.number], rounded)
        self._record_error(down, out[fitted:], exact[:held_out])
        return torch.cat([out, exact[held_out:]])

    def _in_runs(self, topk_weights: Tensor, topk_ids: Tensor, gate_up: Matrix) -> Iterator[list[Expert]]:
        """As many experts at a time as are worth rounding together."""
        max_experts = max(1, MAX_CHUNK_ELEMENTS // (gate_up.inputs * (gate_up.inputs + gate_up.outputs)))
        for numbers in torch.arange(len(gate_up.experts)).split(max_experts):
            run = []
            for number in numbers.tolist():
                rows, places = torch.where(topk_ids == number)
                counts = (int((rows < end).sum()) for end in (self._fitted, self._rounded))
                run.append(Expert(number, rows, topk_weights[rows, places, None], *counts))
            yield run

    def _factors(self, x: Tensor) -> Tensor | None:
        return self._normed[1] if self._normed and self._normed[0] is x else None

    def _record_error(self, matrix: Matrix, result: Tensor, exact: Tensor) -> None:
        first, *others = (source.name.removesuffix(".weight") for source in matrix.experts[0])
        name = " + ".join(
            [re.sub(r"(?<=experts)\.0\.\w+$", "", first), *(n.rpartition(".")[2] for n in others)]
        )
        self.errors[name] = float((result - exact).norm() / exact.norm().clamp_min(1e-30))

    def _keep_scaled(self, sources: Sequence[TensorSlice], factors: Tensor) -> None:
        for source in sources:
            self._keep({source.name: (self.sources.floats(source) * factors).to(self.sources.dtype(source))})

    def _keep_matrix(self, sources: Sequence[TensorSlice], matrix: QuantizedMatrix) -> None:
        first = 0
        for source in sources:
            self._keep(tensors_of(source.name, matrix.rows(slice(first, first := first + source.shape[0]))))


def _as_seen(x: Tensor, factors: Tensor | None, format: WeightFormat | None) -> Tensor:
    """The rows as a served matrix of this format meets them."""
    x = x if factors is None else x / factors
    if format is None:
        return x
    return fake_quantize_activations(x, format) if format.activation_bits == 8 else rotate(x, format.rotation)


def _facing(values: Tensor, factors: Tensor | None, format: WeightFormat | None) -> Tensor:
    """The float matrix that gives the same results on those rows."""
    return rotate(values if factors is None else values * factors, format.rotation if format else 0)


def _round(
    matrices: list[Tensor], moments: Iterator[Tensor], format: WeightFormat | None
) -> Sequence[Tensor | QuantizedMatrix]:
    if format is None:
        return matrices
    return quantize_gptq(torch.stack(matrices), torch.stack(list(moments)), format)


def _values_of(matrix: Tensor | QuantizedMatrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else dequantize(matrix)
