"""How far sound arithmetic may be from float32's, as the length of a row's error over the row's own."""

import math
from dataclasses import dataclass

import torch

from daybreak_engine.layers.parameters import Matrix
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE
from daybreak_engine.weights.loader import LoadedModel
from daybreak_engine.weights.packing import PackingPlan
from quant.schemes import Precision

# A norm of the reference's own input, up to 1,024 wide. That shows an epsilon of 1e-5 in place of 1e-6.
NORM_TOLERANCE = 2e-6
INT4_TOLERANCE = 0.25
# Two matmuls, and between them a product of two rounded values.
EXPERTS_FACTOR = 2.0
# A softmax magnifies the rounding of its keys.
ATTENTION_FACTOR = 3.0
ATTENTION = ("paged_attention", "latent_attention", "indexed_attention")
# A row that may be this far off could hold anything.
MEANINGLESS = 0.8
# For the median row of logits, by the fewest bits in any weight, activation or cached value.
LOGIT_TOLERANCES = {32: 1e-3, 16: 0.1, 8: 0.2, 4: 0.6}


@dataclass(frozen=True)
class Tolerances:
    numerics: Numerics
    sums_in_float32: bool  # Whatever the type of the weights and the cache.

    @classmethod
    def of(cls, loaded: LoadedModel) -> "Tolerances":
        return cls(loaded.numerics, loaded.ops.name in ("cpu", "reference"))

    @property
    def _cached(self) -> float:
        return FLOAT32_TOLERANCE if self.numerics.kv_dtype == torch.float32 else HALF_TOLERANCE

    def operator(self, name: str) -> float:
        if name in ATTENTION:
            return ATTENTION_FACTOR * (INT8_TOLERANCE if self.numerics.int8_kv else self._cached)
        if name == "indexer_topk" or not self.sums_in_float32:
            return self._cached
        if name == "take_rows" and self.numerics.float_dtype:
            return self._cached
        return FLOAT32_TOLERANCE

    def norm(self, width: int) -> float:
        return NORM_TOLERANCE * max(1, math.sqrt(width / 1024)) if self.sums_in_float32 else self._cached

    def matrix(self, matrix: Matrix, plan: PackingPlan) -> float:
        """A stored code is no error, since the reference has it too."""
        if (format := plan.format) is None:
            return self.operator("linear") if matrix.precision is Precision.FLOAT else self._cached
        if format.bits == 4 and not plan.as_stored:
            return INT4_TOLERANCE
        if format.activation_bits == 8:  # Without a rotation, one large value takes most of a row's codes.
            return INT8_TOLERANCE if format.rotation else INT4_TOLERANCE
        return self._cached if plan.as_stored else INT8_TOLERANCE


def fewest_bits(loaded: LoadedModel) -> int:
    """Of the roundings that a float32 reference on the same checkpoint does not make."""
    numerics = loaded.numerics
    bits = [8 if numerics.int8_kv else 8 * numerics.kv_dtype.itemsize]
    for _, plan in loaded.weights:
        if plan.format:
            bits += [] if plan.as_stored else [plan.format.bits]
            bits += [plan.format.activation_bits] if plan.format.activation_bits <= 16 else []
    return min(bits)
