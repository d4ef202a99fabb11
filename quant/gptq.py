"""Rounding that makes up for each column's error in the columns that are still to be rounded.

This is GPTQ (Frantar et al., 2022) in the form that needs one Cholesky factor and no inverse. With
H = L L' the inputs' second moments, the error E of the weights costs |E L|^2. Column k of E L depends only
on the columns from k on, so going from the last to the first, each can cancel what the later ones left.
"""

import torch
from torch import Tensor

from quant.rtn import VALUES_IN_CACHE, int4_scales, nonzero
from quant.schemes import QuantizedMatrix, WeightFormat

BLOCK = 32  # Columns whose effect on the others is applied in one product.
VALUES_AT_ONCE = 1 << 24
DAMPING = 0.01
STRIP = 256


def second_moments(x: Tensor) -> Tensor:
    """x' x, of which only half is computed."""
    lower = x.new_zeros(x.shape[1], x.shape[1])
    for first in range(0, x.shape[1], STRIP):
        lower[first:, first : first + STRIP] = x[:, first:].T @ x[:, first : first + STRIP]
    return lower.tril_() + lower.tril(-1).T


def damped(moments: Tensor, rows: float) -> Tensor:
    """In place. The fewer rows they come from, the less the inputs' correlations are trusted."""
    diagonal = moments.diagonal()
    floor = DAMPING * diagonal.median() + 1e-8 * diagonal.max() + 1e-20
    diagonal.mul_(1 + DAMPING + min(1, len(diagonal) / rows) / 8).add_(floor)
    return moments


def scales_for(weight: Tensor, format: WeightFormat, importance: Tensor) -> Tensor:
    """Exact in bfloat16. A 4-bit group is clipped where that lowers its error, weighted by column."""
    if format.bits == 8:
        return (weight.abs().amax(1, keepdim=True) * (1.004 / 127)).bfloat16().float()
    by_group = (importance / importance.max()).view(-1, format.group)
    runs = weight.split(max(1, VALUES_IN_CACHE // weight.shape[1]))
    return torch.cat([int4_scales(run.unflatten(1, by_group.shape), by_group) for run in runs])


def round_plainly(weight: Tensor, format: WeightFormat, importance: Tensor) -> QuantizedMatrix:
    scales = scales_for(weight, format, importance)
    codes = (weight.unflatten(1, (-1, format.group)) / nonzero(scales)[..., None]).round_()
    return QuantizedMatrix(format, codes.clamp_(*_limits(format)).flatten(1).to(torch.int8), scales)


def round_compensated(weights: Tensor, moments: Tensor, format: WeightFormat) -> list[QuantizedMatrix]:
    """From [matrices, outputs, inputs] and [matrices, inputs, inputs]. The strongest inputs go first.

    Scales are fixed beforehand, so the result needs no record of the order.
    """
    count, outputs, inputs = weights.shape
    order = moments.diagonal(dim1=1, dim2=2).argsort(stable=True)
    factors = torch.linalg.cholesky(torch.stack([h[o][:, o] for h, o in zip(moments, order, strict=True)]))
    pivots = factors.diagonal(dim1=1, dim2=2).clone()
    feedback = factors.div_(pivots[:, None]).mT.contiguous()  # Row k weights the errors of later columns.
    costs = torch.empty_like(pivots).scatter_(1, order, pivots.square())
    scales = torch.stack([scales_for(w, format, cost) for w, cost in zip(weights, costs, strict=True)])

    codes, each = torch.empty(weights.shape, dtype=torch.int8), torch.arange(count)[:, None]
    step = max(1, VALUES_AT_ONCE // (count * inputs))
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        columns = weights[:, rows].mT.contiguous()[each, order]
        steps = scales[:, rows].mT.contiguous()[each, order // format.group]
        codes[:, rows] = _sweep(columns, steps, feedback, format)[each, order.argsort()].mT
    return [QuantizedMatrix(format, *pair) for pair in zip(codes, scales, strict=True)]


def _sweep(columns: Tensor, steps: Tensor, feedback: Tensor, format: WeightFormat) -> Tensor:
    """All but the last are [matrices, inputs, outputs]. `columns` become their errors."""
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
