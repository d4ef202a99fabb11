"""Implements SmoothQuant and AWQ-style scaling, which moves activation outliers into the weights.

The scaling factors are powers of two. So the preceding layer can be divided by them with no rounding error,
and an MoE router that reads the same activations picks exactly the same experts as before.
"""

import torch
from torch import Tensor

from quant.gptq import quantize_weighted_rtn
from quant.rtn import dequantize, fake_quantize_activations, rotate
from quant.schemes import WeightFormat

STRENGTHS = (0.0, 0.25, 0.5, 0.7)
MAX_LOG2_FACTOR = 5
SAMPLE_TOKENS, SAMPLE_OUTPUTS = 192, 64


def subsample_rows(x: Tensor, max_rows: int) -> Tensor:
    """Return at most `max_rows` rows of `x`, evenly spaced."""
    return x[torch.linspace(0, len(x) - 1, max_rows).long()] if len(x) > max_rows else x


def smoothing_factors(
    x: Tensor, weight: Tensor, format: WeightFormat, owners: Tensor | None = None
) -> Tensor:
    """Return a SmoothQuant factor per input channel, to divide activations `x` by and multiply `weight` by.

    The factors are powers of two. A few migration strengths (SmoothQuant's alpha) are tried on a sample, and
    the strength with the least output error after quantization wins. `owners` assigns each channel an index,
    and channels with the same index get the same factor. With None, each channel gets its own.
    """
    energies = [torch.linalg.vector_norm(each, dim=0).square() for each in (x, weight)]
    if owners is not None:
        energies = [torch.zeros_like(each).index_add_(0, owners, each)[owners] for each in energies]
    inputs, columns = (each.clamp_min(1e-30).log2() / 2 for each in energies)
    imbalance = inputs - columns
    imbalance -= imbalance.median()
    x, weight = subsample_rows(x, SAMPLE_TOKENS), subsample_rows(weight, SAMPLE_OUTPUTS)
    exact = x @ weight.T

    def error(factors: Tensor) -> float:
        smooth = fake_quantize_activations(x / factors, format)
        rounded = quantize_weighted_rtn(
            rotate(weight * factors, format.rotation), format, smooth.square().sum(0) + 1e-20
        )
        return float((smooth @ dequantize(rounded).T - exact).square().sum())

    powers = (
        (strength * imbalance).round().clamp(-MAX_LOG2_FACTOR, MAX_LOG2_FACTOR) for strength in STRENGTHS
    )
    return min(map(torch.exp2, powers), key=error)
