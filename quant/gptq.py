"""Implements GPTQ, which compensates for each column's quantization error in the remaining columns.

This is the algorithm of Frantar et al. (2022), in a form that needs one Cholesky factor and no inverse. With
H = L L' the Hessian (the inputs' second moments), an error E in the weights costs |E L|^2. Column k of E L
depends only on the columns from k on. So when columns are quantized from last to first, each can cancel the
error that the later ones left.
"""

import torch
from torch import Tensor

from quant.rtn import VALUES_IN_CACHE, int4_scales, nonzero
from quant.schemes import QuantizedMatrix, WeightFormat

BLOCK = 32  # The number of columns whose errors are propagated in one matrix product.
MAX_CHUNK_ELEMENTS = 1 << 24
DAMPING = 0.01
STRIP = 256


def compute_hessian(x: Tensor) -> Tensor:
    """Return GPTQ's Hessian `x.T @ x` for activations `x` of shape [tokens, features].

    To save time, the lower triangle is computed and then mirrored.
    """
    lower = x.new_zeros(x.shape[1], x.shape[1])
    for first in range(0, x.shape[1], STRIP):
        lower[first:, first : first + STRIP] = x[:, first:].T @ x[:, first : first + STRIP]
    return lower.tril_() + lower.tril(-1).T


def damp_hessian(hessian: Tensor, rows: float) -> Tensor:
    """Add damping to a Hessian's diagonal, in place, and return the Hessian.

    `rows` is the number of calibration tokens behind the Hessian. Fewer tokens give stronger damping, because
    the estimated correlations are less reliable.
    """
    diagonal = hessian.diagonal()
    floor = DAMPING * diagonal.median() + 1e-8 * diagonal.max() + 1e-20
    diagonal.mul_(1 + DAMPING + min(1, len(diagonal) / rows) / 8).add_(floor)
    return hessian


def scales_for(weight: Tensor, format: WeightFormat, importance: Tensor) -> Tensor:
    """Return a matrix's quantization scales as [outputs, groups], rounded to bfloat16 values.

    A 4-bit scale may clip a group's largest weights if that lowers the group's squared error, in which
    `importance` weights each input column. An 8-bit format gets one scale per row, from the row's largest
    magnitude, and ignores `importance`.
    """
    if format.bits == 8:
        return (weight.abs().amax(1, keepdim=True) * (1.004 / 127)).bfloat16().float()
    by_group = (importance / importance.max()).view(-1, format.group)
    runs = weight.split(max(1, VALUES_IN_CACHE // weight.shape[1]))
    return torch.cat([int4_scales(run.unflatten(1, by_group.shape), by_group) for run in runs])


def quantize_weighted_rtn(weight: Tensor, format: WeightFormat, importance: Tensor) -> QuantizedMatrix:
    """Quantize a matrix by round-to-nearest, without GPTQ's error compensation.

    Each 4-bit scale is the candidate with the least squared error, with each input column weighted by
    `importance`. Unlike `rtn.quantize`, this does not apply the Hadamard rotation of `format`.
    """
    scales = scales_for(weight, format, importance)
    codes = (weight.unflatten(1, (-1, format.group)) / nonzero(scales)[..., None]).round_()
    return QuantizedMatrix(format, codes.clamp_(*_limits(format)).flatten(1).to(torch.int8), scales)


def quantize_gptq(weights: Tensor, hessians: Tensor, format: WeightFormat) -> list[QuantizedMatrix]:
    """Quantize a batch of matrices with GPTQ, starting with the columns that have the largest activations.

    `weights` is [matrices, outputs, inputs] and `hessians` [matrices, inputs, inputs]. The scales are fixed
    beforehand, so the result needs no `g_idx`. The caller must already have damped the Hessians and applied
    any Hadamard rotation of `format`.
    """
    count, outputs, inputs = weights.shape
    order = hessians.diagonal(dim1=1, dim2=2).argsort(stable=True)
    factors = torch.linalg.cholesky(torch.stack([h[o][:, o] for h, o in zip(hessians, order, strict=True)]))
    pivots = factors.diagonal(dim1=1, dim2=2).clone()
    feedback = factors.div_(pivots[:, None]).mT.contiguous()  # Row k weights the errors of later columns.
    costs = torch.empty_like(pivots).scatter_(1, order, pivots.square())
    scales = torch.stack([scales_for(w, format, cost) for w, cost in zip(weights, costs, strict=True)])

    codes, each = torch.empty(weights.shape, dtype=torch.int8), torch.arange(count)[:, None]
    step = max(1, MAX_CHUNK_ELEMENTS // (count * inputs))
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        columns = weights[:, rows].mT.contiguous()[each, order]
        steps = scales[:, rows].mT.contiguous()[each, order // format.group]
        codes[:, rows] = _quantize_columns(columns, steps, feedback, format)[each, order.argsort()].mT
    return [QuantizedMatrix(format, *pair) for pair in zip(codes, scales, strict=True)]


def _quantize_columns(columns: Tensor, steps: Tensor, feedback: Tensor, format: WeightFormat) -> Tensor:
    """Run GPTQ's inner loop: quantize the columns from last to first, and return the integer values.

    Each column is first adjusted for the errors of the columns already quantized, weighted by `feedback`,
    which is [matrices, inputs, inputs]. The weights `columns`, their scales `steps` and the result are
    [matrices, inputs, outputs]. `columns` is overwritten with the quantization errors.
    """
    codes, (low, high) = torch.empty(columns.shape, dtype=torch.int8), _limits(format)
    for end in range(columns.shape[1], 0, -BLOCK):
        block = slice(end - BLOCK, end)
        targets = torch.baddbmm(columns[:, block], feedback[:, block, end:], columns[:, end:])
        errors, sizes, near = (
            x.contiguous() for x in (columns[:, block], steps[:, block], feedback[:, block, block])
        )
        divisors = nonzero(sizes)
        for k in reversed(range(BLOCK)):
            one = slice(k, k + 1)
            target = torch.baddbmm(targets[:, one], near[:, one, k + 1 :], errors[:, k + 1 :])
            targets[:, one] = rounded = target.div_(divisors[:, one]).round_().clamp_(low, high)
            errors[:, one].addcmul_(rounded, sizes[:, one], value=-1)
        columns[:, block], codes[:, block] = errors, targets
    return codes


def _limits(format: WeightFormat) -> tuple[int, int]:
    return (-8, 7) if format.bits == 4 else (-127, 127)
