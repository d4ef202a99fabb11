"""Rounding without calibration data."""

from functools import cache

import torch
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
    step = max(1, VALUES_IN_CACHE // inputs)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        values = rotate(weight[rows].float(), format.rotation)
        row_codes, row_scales = round_groups(values.unflatten(1, (-1, format.group)))
        codes[rows], scales[rows] = row_codes.flatten(1), row_scales.flatten(1)
    return QuantizedMatrix(format, codes, scales)


def dequantize(matrix: QuantizedMatrix) -> Tensor:
    """The values that the codes stand for, still rotated."""
    levels = matrix.codes.new_tensor(FP4_LEVELS)[matrix.codes.int()] if matrix.format.fp4 else matrix.codes
    return (torch.unflatten(levels, 1, (-1, matrix.format.group)) * matrix.scales[..., None]).flatten(1)


def round_activations(x: Tensor, format: WeightFormat) -> Tensor:
    """The rotated and rounded values that a matrix of this format is multiplied by."""
    x = rotate(x, format.rotation)
    limit = min(127 << (format.activation_bits - 8), 63 << 16)
    peak = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return (x * (limit / peak)).round() * (peak / limit)


def _nonzero(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-30, 1.0, x)


def _round_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return (groups / _nonzero(scales)).round_(), scales


def _round_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Try a few step sizes, refit each by least squares, and keep the one with the least error.

    Codes run from -8 to 7, so the scale takes the sign that puts the largest value on the long side.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    peak = torch.where(high > -low, high, low)
    unit = groups / _nonzero(-peak)[..., None]
    best_fit, best_step = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in INT4_REACHES:
        codes = (unit * reach).round_().clamp_(-8, 7)
        overlap = (codes * unit).sum(-1, dtype=torch.float64).float()
        step = overlap / codes.square_().sum(-1).clamp_min_(1)
        fit = overlap * step  # What the squared error falls by.
        best_step = torch.where(fit > best_fit, step, best_step)
        best_fit = torch.maximum(fit, best_fit)
    scales = (-peak * best_step).bfloat16().float()[..., None]
    return (groups / _nonzero(scales)).round_().clamp_(-8, 7), scales
