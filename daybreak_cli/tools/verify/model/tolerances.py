"""Defines how far a correct implementation's values may be from those of a float32 reference.

Each tolerance is a relative error: the L2 norm of the difference in one token's vector, divided by that
vector's norm. A fault that is smaller than the quantization error cannot be detected in a quantized model.
"""

import math
from dataclasses import dataclass

import torch

from daybreak_engine.layers.parameters import Matrix
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE
from daybreak_engine.weights.loader import LoadedModel
from daybreak_engine.weights.packing import PackingPlan
from quant.schemes import Precision

# For a norm of up to 1,024 values that gets the reference's input. It is tight enough to reveal an epsilon of
# 1e-5 in place of 1e-6.
NORM_TOLERANCE = 2e-6
INT4_TOLERANCE = 0.25
# An expert has two matmuls, and between them multiplies two values that both have errors.
EXPERTS_FACTOR = 2.0
# Attention's softmax amplifies the rounding error of the cached keys.
ATTENTION_FACTOR = 3.0
ATTENTION = ("paged_attention", "latent_attention", "indexed_attention")
# A point whose tolerance reaches this is not judged, since almost any values would pass.
MAX_USEFUL_TOLERANCE = 0.8
# The tolerance of the logits, by the lowest bit width of any weight, activation or KV cache value.
LOGIT_TOLERANCES = {32: 1e-3, 16: 0.1, 8: 0.2, 4: 0.6}


@dataclass(frozen=True)
class Tolerances:
    """Gives the relative error that each operator call may add, given a model's precision and backend."""

    numerics: Numerics
    sums_in_float32: bool  # Whether operators compute in float32, whatever the weight and cache types.

    @classmethod
    def of(cls, loaded: LoadedModel) -> "Tolerances":
        return cls(loaded.numerics, loaded.ops.name in ("cpu", "reference"))

    @property
    def _float_tolerance(self) -> float:
        """The relative error allowed for rounding to the KV cache's 16-bit or 32-bit float type."""
        return FLOAT32_TOLERANCE if self.numerics.kv_dtype == torch.float32 else HALF_TOLERANCE

    def operator(self, name: str) -> float:
        """Return the tolerance of one call of an operator that has no quantized weights."""
        if name in ATTENTION:
            return ATTENTION_FACTOR * (INT8_TOLERANCE if self.numerics.int8_kv else self._float_tolerance)
        if name == "indexer_topk" or not self.sums_in_float32:
            return self._float_tolerance
        if name == "take_rows" and self.numerics.float_dtype:
            return self._float_tolerance
        return FLOAT32_TOLERANCE

    def norm(self, width: int) -> float:
        """Return the tolerance of an RMSNorm or LayerNorm over `width` values."""
        return (
            NORM_TOLERANCE * max(1, math.sqrt(width / 1024))
            if self.sums_in_float32
            else self._float_tolerance
        )

    def matrix(self, matrix: Matrix, plan: PackingPlan) -> float:
        """Return the relative error allowed for a matmul with `matrix`, whose quantization `plan` describes.

        Weights that the checkpoint stores quantized add no quantization error, since the reference uses the
        same values.
        """
        if (format := plan.format) is None:
            return self.operator("linear") if matrix.precision is Precision.FLOAT else self._float_tolerance
        if format.bits == 4 and not plan.as_stored:
            return INT4_TOLERANCE
        if format.activation_bits == 8:  # Without a rotation, one outlier takes most of a row's int8 range.
            return INT8_TOLERANCE if format.rotation else INT4_TOLERANCE
        return self._float_tolerance if plan.as_stored else INT8_TOLERANCE


def min_bits(loaded: LoadedModel) -> int:
    """Return the lowest bit width among the model's KV cache and its quantized weights and activations.

    Weights that are stored quantized do not count, since the reference uses the same values.
    """
    numerics = loaded.numerics
    bits = [8 if numerics.int8_kv else 8 * numerics.kv_dtype.itemsize]
    for _, plan in loaded.weights:
        if plan.format:
            bits += [] if plan.as_stored else [plan.format.bits]
            bits += [plan.format.activation_bits] if plan.format.activation_bits <= 16 else []
    return min(bits)
