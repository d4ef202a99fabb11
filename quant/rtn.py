"""Rounding without calibration data."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from quant.schemes import FP4_LEVELS, QuantizedMatrix, WeightFormat

# Where a group's largest value may land, in steps. Past 8 it is clipped, for finer steps elsewhere.
INT4_REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.7)
VALUES_IN_CACHE = 1 << 17


@cache
def _hadamard(size: int) -> Tensor:
    signs = torch.ones(1, 1, dtype=torch.float64)
    while len(signs) < size:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return signs


def rotate(x: Tensor, block: int) -> Tensor:
    """Multiply each block of the last dimension by the orthonormal Hadamard matrix, its own inverse.

    Hosts that share KV blocks must round weights alike. In float64, a BLAS's order of sums does not show.
    """
    if not block:
        return x
    sums = torch.unflatten(x.double(), -1, (-1, block)) @ _hadamard(block).to(x.device)
    return (sums.float() * float(block**-0.5)).flatten(-2)


def quantize(weight: Tensor, format: WeightFormat) -> QuantizedMatrix:
    outputs, inputs = weight.shape
    codes = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, inputs // format.group)
    round_groups = _round_int4 if format.bits == 4 else _round_int8
    for rows in _runs(outputs, inputs):
        values = rotate(weight[rows].float(), format.rotation)
        row_codes, row_scales = round_groups(values.unflatten(1, (-1, format.group)))
        codes[rows], scales[rows] = row_codes.flatten(1), row_scales.flatten(1)
    return QuantizedMatrix(format, codes, scales)


def dequantize(matrix: QuantizedMatrix) -> Tensor:
    """The values that the codes stand for, in the inputs' order and still rotated."""
    codes, group, inputs = matrix.codes, matrix.format.group, matrix.codes.shape[1]
    levels = codes.new_tensor(FP4_LEVELS)[codes.int()] if matrix.format.fp4 else codes
    if lacking := -inputs % group:
        levels = F.pad(levels, (0, lacking))
    levels = torch.unflatten(levels, 1, (-1, group))
    if matrix.zeros is not None:
        levels = levels.float() - matrix.zeros[..., None]
    values = (levels * matrix.scales[..., None]).flatten(1)[:, :inputs]
    return values if matrix.order is None else values[:, matrix.order.argsort()]


def expand(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    """The float matrix that does the same to plain inputs."""
    values = torch.empty(matrix.codes.shape, dtype=dtype)
    for rows in _runs(*values.shape):
        values[rows] = rotate(dequantize(matrix.rows(rows)), matrix.format.rotation)
    return values


def _runs(outputs: int, inputs: int) -> Iterator[slice]:
    step = max(1, VALUES_IN_CACHE // inputs)
    return (slice(first, first + step) for first in range(0, outputs, step))


def round_activations(x: Tensor, format: WeightFormat) -> Tensor:
    """The rotated and rounded values that a matrix of this format is multiplied by."""
    x = rotate(x, format.rotation)
    if static := format.static:
        return (x / static.step).round().clamp(-128 - static.zero, 127 - static.zero) * static.step
    limit = min(127 << (format.activation_bits - 8), 63 << 16)
    peak = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return (x * (limit / peak)).round() * (peak / limit)


def nonzero(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-30, 1.0, x)


def _round_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return (groups / nonzero(scales)).round_(), scales


def _round_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = int4_scales(groups)[..., None]
    return (groups / nonzero(scales)).round_().clamp_(-8, 7), scales


def int4_scales(groups: Tensor, importance: Tensor | None = None) -> Tensor:
    """Try a few step sizes, refit each by least squares, and keep the one with the least error.

    Codes run from -8 to 7, so the scale takes the sign that puts the largest value on the long side.
    `importance` weights each column's squared error.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    peak = torch.where(high > -low, high, low)
    unit = groups / nonzero(-peak)[..., None]
    best_fit, best_step = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in INT4_REACHES:
        codes = (unit * reach).round_().clamp_(-8, 7)
        if importance is None:  # Every host must get the same sums.
            overlap = (codes * unit).sum(-1, dtype=torch.float64).float()
            step = overlap / codes.square_().sum(-1).clamp_min_(1)
        else:
            weighted = codes * importance
            overlap = (weighted * unit).sum(-1)
            step = overlap / weighted.mul_(codes).sum(-1).clamp_min_(1e-30)
        fit = overlap * step  # What the squared error falls by.
        best_step = torch.where(fit > best_fit, step, best_step)
        best_fit = torch.maximum(fit, best_fit)
    return (-peak * best_step).bfloat16().float()
