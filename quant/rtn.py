"""Implements round-to-nearest (RTN) quantization, which needs no calibration data, and its inverse."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.schemes import FP4_LEVELS, QuantizedMatrix, WeightFormat

# Candidate codes for a group's largest magnitude. Past 8 that value is clipped, to give the others finer
# steps.
INT4_PEAK_CODES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.7)
VALUES_IN_CACHE = 1 << 17


@cache
def _hadamard(size: int) -> Tensor:
    signs = torch.ones(1, 1, dtype=torch.float64)
    while len(signs) < size:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return signs


def rotate(x: Tensor, block: int) -> Tensor:
    """Apply an orthonormal Hadamard transform to each run of `block` values along the last dimension of `x`.

    The transform is its own inverse, and a `block` of 0 leaves `x` unchanged. The product is computed in
    float64, so that the result does not depend on the BLAS library's order of summation: hosts that share KV
    cache must quantize weights identically.
    """
    if not block:
        return x
    sums = torch.unflatten(x.double(), -1, (-1, block)) @ _hadamard(block).to(x.device)
    return (sums.float() * float(block**-0.5)).flatten(-2)


def quantize(weight: Tensor, format: WeightFormat) -> QuantizedMatrix:
    """Quantize a float matrix by round-to-nearest, after the Hadamard rotation of `format`, if any."""
    outputs, inputs = weight.shape
    codes = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, inputs // format.group)
    quantize_groups = _quantize_int4 if format.bits == 4 else _quantize_int8
    for rows in _row_slices(outputs, inputs):
        values = rotate(weight[rows].float(), format.rotation)
        row_codes, row_scales = quantize_groups(values.unflatten(1, (-1, format.group)))
        codes[rows], scales[rows] = row_codes.flatten(1), row_scales.flatten(1)
    return QuantizedMatrix(format, codes, scales)


def dequantize(matrix: QuantizedMatrix) -> Tensor:
    """Convert a quantized matrix to float, and undo any act-order permutation of its columns.

    A Hadamard rotation is not undone. Use `to_float_matrix` for that.
    """
    codes, group, inputs = matrix.codes, matrix.format.group, matrix.codes.shape[1]
    levels = codes.new_tensor(FP4_LEVELS)[codes.int()] if matrix.format.fp4 else codes
    if lacking := -inputs % group:
        levels = F.pad(levels, (0, lacking))
    levels = torch.unflatten(levels, 1, (-1, group))
    if matrix.zeros is not None:
        levels = levels.float() - matrix.zeros[..., None]
    values = (levels * matrix.scales[..., None]).flatten(1)[:, :inputs]
    return values if matrix.order is None else values[:, matrix.order.argsort()]


def to_float_matrix(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    """Dequantize a matrix and undo its Hadamard rotation, to get an ordinary float weight of type `dtype`."""
    values = torch.empty(matrix.codes.shape, dtype=dtype)
    for rows in _row_slices(*values.shape):
        values[rows] = rotate(dequantize(matrix.rows(rows)), matrix.format.rotation)
    return values


def _row_slices(outputs: int, inputs: int) -> Iterator[slice]:
    """Yield slices of a matrix's rows that are small enough to stay in the CPU's cache."""
    step = max(1, VALUES_IN_CACHE // inputs)
    return (slice(first, first + step) for first in range(0, outputs, step))


def fake_quantize_activations(x: Tensor, format: WeightFormat) -> Tensor:
    """Simulate the activation quantization of `format`: Hadamard-rotate, quantize and dequantize `x`.

    The result stays rotated, to match rotated weights. The scale is per token, unless `format.static` is set.
    """
    x = rotate(x, format.rotation)
    if static := format.static:
        return (x / static.step).round().clamp(-128 - static.zero, 127 - static.zero) * static.step
    limit = min(127 << (format.activation_bits - 8), 63 << 16)
    peak = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return (x * (limit / peak)).round() * (peak / limit)


def nonzero(x: Tensor) -> Tensor:
    """Replace values that are almost zero with 1, so that they are safe to divide by."""
    return torch.where(x.abs() < 1e-30, 1.0, x)


def _quantize_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return (groups / nonzero(scales)).round_(), scales


def _quantize_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = int4_scales(groups)[..., None]
    return (groups / nonzero(scales)).round_().clamp_(-8, 7), scales


def int4_scales(groups: Tensor, importance: Tensor | None = None) -> Tensor:
    """Return an int4 scale for each group of weights, which lie along the last dimension of `groups`.

    A few candidate scales are each refined by least squares, and the candidate with the least squared error
    wins. `importance` weights each column's error, and None weights all alike. The scales are rounded to
    bfloat16 values. A scale may be negative: int4 runs from -8 to 7, so the sign is chosen to map the group's
    largest magnitude to the negative side.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    peak = torch.where(high > -low, high, low)
    unit = groups / nonzero(-peak)[..., None]
    best_fit, best_step = torch.zeros_like(peak), torch.zeros_like(peak)
    for peak_code in INT4_PEAK_CODES:
        codes = (unit * peak_code).round_().clamp_(-8, 7)
        if importance is None:  # Sum in float64, so that every host gets the same scales.
            overlap = (codes * unit).sum(-1, dtype=torch.float64).float()
            step = overlap / codes.square_().sum(-1).clamp_min_(1)
        else:
            weighted = codes * importance
            overlap = (weighted * unit).sum(-1)
            step = overlap / weighted.mul_(codes).sum(-1).clamp_min_(1e-30)
        fit = overlap * step  # How much this candidate lowers the squared error.
        best_step = torch.where(fit > best_fit, step, best_step)
        best_fit = torch.maximum(fit, best_fit)
    return (-peak * best_step).bfloat16().float()
