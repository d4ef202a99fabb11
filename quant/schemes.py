"""What each scheme computes, tensor by tensor."""

from dataclasses import dataclass
from enum import Enum

from torch import Tensor

from mesh.settings import Quantization

GROUP = 32
# Twice the value of each E2M1 code.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
LARGEST_ROTATION = 128
# Past this many inputs, a row of 8-bit products could overflow its 32-bit sum.
LONGEST_INT8_ROW = 131072


class Precision(Enum):
    """How much rounding a matrix tolerates."""

    ANY = "any"
    HIGH = "high"  # Never under 8 bits: output heads and vision towers.
    FLOAT = "float"  # Routers and gates, where a small error changes a choice.


@dataclass(frozen=True)
class WeightFormat:
    """Symmetric weights, met by activations that are rounded with one scale per token."""

    bits: int
    group: int  # Inputs that share a scale.
    activation_bits: int
    # Weights and activations are both multiplied by Hadamard matrices of this size. 0 for none.
    rotation: int = 0
    fp4: bool = False  # The codes are not integers, but index FP4_LEVELS.


@dataclass(frozen=True)
class QuantizedMatrix:
    format: WeightFormat
    codes: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, inputs / group]


def format_for(scheme: Quantization, precision: Precision, inputs: int) -> WeightFormat | None:
    """None keeps the matrix in float, as it does for a width that is no multiple of the group."""
    if scheme == "none" or precision is Precision.FLOAT or inputs % GROUP:
        return None
    activation_bits = 16 if scheme == "w4a16" else 8
    if scheme != "w8a8" and precision is Precision.ANY:
        return WeightFormat(4, GROUP, activation_bits)
    if inputs > LONGEST_INT8_ROW:
        return None
    # The rotation spreads outliers over their block, so one scale serves a whole row.
    return WeightFormat(8, inputs, activation_bits, rotation=min(inputs & -inputs, LARGEST_ROTATION))
