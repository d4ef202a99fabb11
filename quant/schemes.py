"""Defines quantized weight formats, and chooses each matrix's format under a scheme such as w4a16."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from daybreak_core.settings import Quantization

GROUP_SIZE = 32
# Twice the value of each E2M1 code.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Past this many inputs, a row of 8-bit products could overflow its 32-bit sum.
MAX_INT8_INPUTS = 131072
ROTATIONS = (32, 64, 128)  # The Hadamard block sizes that the kernels implement.
ZERO_POINTS, STATIC_SCALES, COLUMN_ORDERS = "zero points", "static activation scales", "reordered columns"


class Precision(Enum):
    """Says how aggressively a matrix may be quantized."""

    ANY = "any"
    HIGH = "high"  # Never under 8 bits: output heads and vision encoders.
    FLOAT = "float"  # Not quantized: routers and gates, where a small error changes a choice.


class StaticScale(NamedTuple):
    """Holds the calibrated scale (`step`) and zero point of statically quantized int8 activations.

    The int8 value q stands for (q - zero) * step. Unlike a dynamic scale, this one is the same for every
    token.
    """

    step: float
    zero: int = 0


@dataclass(frozen=True)
class WeightFormat:
    """Describes how one matrix and its input activations are quantized.

    A stored integer q stands for the weight (q - zero point) * scale. Activations have one dynamic scale per
    token, unless `static` is set.
    """

    bits: int
    group: int  # The number of inputs that share a scale.
    activation_bits: int
    # Weights and activations are both multiplied by Hadamard matrices of this size. 0 for none.
    rotation: int = 0
    fp4: bool = False  # The codes are not integers, but index FP4_LEVELS.
    zero_points: bool = False
    fine_scales: bool = False  # Set if the scales of 4-bit groups need more precision than bfloat16.
    static: StaticScale | None = None
    order: int = 0  # A hash of the column order if the columns are permuted (GPTQ's act-order), or else 0.

    @property
    def extras(self) -> set[str]:
        """The names of the features that this format uses and that some backends lack.

        The possible features are zero points, static activation scales and reordered columns (act-order).
        """
        present = {ZERO_POINTS: self.zero_points, STATIC_SCALES: self.static, COLUMN_ORDERS: self.order}
        return {name for name, value in present.items() if value}


@dataclass(frozen=True)
class QuantizedMatrix:
    """Holds a quantized matrix with one int8 per weight, together with its scales and zero points.

    Every checkpoint format is converted to this form, and each backend packs it into its own kernel layout.
    """

    format: WeightFormat
    codes: Tensor  # int8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]. In a checkpoint, the last group may be short.
    zeros: Tensor | None = None  # The zero points: int8, with the shape of `scales`.
    order: Tensor | None = None  # int32 [inputs]: the index of the input that each column multiplies

    def rows(self, rows: slice) -> "QuantizedMatrix":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def regrouped(self, format: WeightFormat, columns: range) -> "QuantizedMatrix":
        """Return the input columns `columns` of this matrix, converted to the group size of `format`.

        Scales and zero points are repeated for smaller groups, so no weight changes its value. Each new group
        must lie within one existing group.
        """
        groups = torch.arange(columns.start, columns.stop, format.group) // self.format.group
        codes = self.codes[:, columns.start : columns.stop]
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return QuantizedMatrix(format, codes, self.scales[:, groups], zeros, self.order)


def concat_rows(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Concatenate matrices of one format along their output dimension."""
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def format_for(scheme: Quantization, precision: Precision, inputs: int) -> WeightFormat | None:
    """Return the weight format for one matrix under a --quantization `scheme`, or None to keep it in float.

    `precision` limits how far the matrix may be quantized: HIGH gives 8 bits even under a 4-bit scheme.
    `inputs` is its number of input channels. The matrix stays in float if that is not a multiple of
    GROUP_SIZE or, for 8 bits, is above MAX_INT8_INPUTS.
    """
    if scheme == "none" or precision is Precision.FLOAT or inputs % GROUP_SIZE:
        return None
    activation_bits = 16 if scheme == "w4a16" else 8
    if scheme != "w8a8" and precision is Precision.ANY:
        return WeightFormat(4, GROUP_SIZE, activation_bits)
    if inputs > MAX_INT8_INPUTS:
        return None
    # The rotation spreads outliers over their block, so one scale serves a whole row.
    return WeightFormat(8, inputs, activation_bits, rotation=min(inputs & -inputs, max(ROTATIONS)))
