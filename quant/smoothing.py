"""Moving a strong input channel's size into its weights, as SmoothQuant and AWQ do.

Factors are powers of two. So the layer that makes the channel can take their inverses with no rounding,
and a router that reads it too makes exactly the choices that it did.
"""

import torch
from torch import Tensor

from quant.gptq import round_plainly
from quant.rtn import dequantize, rotate, round_activations
from quant.schemes import WeightFormat

STRENGTHS = (0.0, 0.25, 0.5, 0.7)
MOST_DOUBLINGS = 5
TRIAL_TOKENS, TRIAL_OUTPUTS = 192, 64


def spread(x: Tensor, most: int) -> Tensor:
    """At most so many of its rows, from all over it."""
    return x[torch.linspace(0, len(x) - 1, most).long()] if len(x) > most else x


def smoothing_factors(
    x: Tensor, weight: Tensor, format: WeightFormat, owners: Tensor | None = None
) -> Tensor:
    """For `x / factors` to meet `weight * factors`. Columns with the same owner get the same factor."""
    energies = [torch.linalg.vector_norm(each, dim=0).square() for each in (x, weight)]
    if owners is not None:
        energies = [torch.zeros_like(each).index_add_(0, owners, each)[owners] for each in energies]
    inputs, columns = (each.clamp_min(1e-30).log2() / 2 for each in energies)
    imbalance = inputs - columns
    imbalance -= imbalance.median()
    x, weight = spread(x, TRIAL_TOKENS), spread(weight, TRIAL_OUTPUTS)
    exact = x @ weight.T

    def error(factors: Tensor) -> float:
        smooth = round_activations(x / factors, format)
        rounded = round_plainly(
            rotate(weight * factors, format.rotation), format, smooth.square().sum(0) + 1e-20
        )
        return float((smooth @ dequantize(rounded).T - exact).square().sum())

    powers = ((strength * imbalance).round().clamp(-MOST_DOUBLINGS, MOST_DOUBLINGS) for strength in STRENGTHS)
    return min(map(torch.exp2, powers), key=error)
