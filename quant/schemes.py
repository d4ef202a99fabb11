"""What each scheme computes, tensor by tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from daybreak_core.settings import Quantization

GROUP = 32
# Twice the value of each E2M1 code.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Past this many inputs, a row of 8-bit products could overflow its 32-bit sum.
LONGEST_INT8_ROW = 131072
ROTATIONS = (32, 64, 128)  # The blocks that kernels implement.
ZERO_POINTS, STATIC_SCALES, COLUMN_ORDERS = "zero points", "static activation scales", "reordered columns"


class Precision(Enum):
    """How much rounding a matrix tolerates."""

    ANY = "any"
    HIGH = "high"  # Never under 8 bits: output heads and vision towers.
    FLOAT = "float"  # Routers and gates, where a small error changes a choice.


class StaticScale(NamedTuple):
    """An 8-bit activation stands for (code - zero) * step, whatever else is in its row."""

    step: float
    zero: int = 0


@dataclass(frozen=True)
class WeightFormat:
    """A weight is (code - zero point) * scale. By default, activations have one scale per token."""

    bits: int
    group: int  # Inputs that share a scale.
    activation_bits: int
    # Weights and activations are both multiplied by Hadamard matrices of this size. 0 for none.
    rotation: int = 0
    fp4: bool = False  # The codes are not integers, but index FP4_LEVELS.
    zero_points: bool = False
    fine_scales: bool = False  # Those of 4-bit groups have more digits than bfloat16.
    static: StaticScale | None = None
    order: int = 0  # If the columns are not in the inputs' order, a digest of theirs.

    @property
    def extras(self) -> set[str]:
        """What it has that not every back end implements."""
        present = {ZERO_POINTS: self.zero_points, STATIC_SCALES: self.static, COLUMN_ORDERS: self.order}
        return {name for name, value in present.items() if value}


@dataclass(frozen=True)
class QuantizedMatrix:
    format: WeightFormat
    codes: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]. In a checkpoint, the last group may be short.
    zeros: Tensor | None = None  # int8, like the scales
    order: Tensor | None = None  # int32 [inputs]: the input that each column meets

    def rows(self, rows: slice) -> "QuantizedMatrix":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def regrouped(self, format: WeightFormat, columns: range) -> "QuantizedMatrix":
        """Some columns, with the same values. Each group of `format` must lie within one of this matrix."""
        groups = torch.arange(columns.start, columns.stop, format.group) // self.format.group
        codes = self.codes[:, columns.start : columns.stop]
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return QuantizedMatrix(format, codes, self.scales[:, groups], zeros, self.order)


def stacked(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Matrices of one format, joined output by output."""
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )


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
    return WeightFormat(8, inputs, activation_bits, rotation=min(inputs & -inputs, max(ROTATIONS)))
