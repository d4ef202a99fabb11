"""Predicts the format that each declared weight would be loaded in, and the memory that it would take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from daybreak_core.architectures.description import Model
from daybreak_engine.backends.cpu.packing import PANEL
from daybreak_engine.layers.parameters import Array, Matrix, TensorSlice
from daybreak_engine.numerics import Numerics
from daybreak_engine.shape_trace.backends import BackendTraits
from daybreak_engine.shape_trace.declarations import DeclaredWeight, concatenated_shape
from daybreak_engine.weights.packing import plan_matrix
from quant.formats.stated import stated_bits, stated_format
from quant.schemes import GROUP_SIZE, Precision, WeightFormat


@dataclass(frozen=True)
class TracedWeight:
    """Stands in for a loaded weight matrix during tracing. It has a shape, format and size, but no values."""

    count: int  # The matrices in the stack, which is more than one if each head has its own.
    outputs: int
    inputs: int
    format: WeightFormat | None
    bytes: int
    experts: int  # The layer's routed experts, or 0. If set, the sizes above are for one expert.
    passes: int = 1  # The multiplications that the backend needs for each value.

    @property
    def arithmetic(self) -> str:
        """Return the matmul's weight and activation precision, such as "w8a8" or "float".

        `daybreak plan` uses this to look up the hardware's arithmetic rate.
        """
        if self.format is None:
            return "float"
        return f"w{self.format.bits}a{min(self.format.activation_bits, 16)}"


class PackingEstimator:
    """Predicts the format and the size in memory of each of a model's weights, without loading any.

    `numerics` gives the quantization scheme and the dtypes, and `traits` describes the backend.
    """

    def __init__(self, model: Model, numerics: Numerics, traits: BackendTraits) -> None:
        self._quantization, self.numerics, self.traits = model.quantization, numerics, traits
        stated = model.config.get("dtype") or model.config.get("torch_dtype")
        self._stored_bytes = 4 if stated == "float32" else 2
        self._float_bytes = numerics.float_dtype.itemsize if numerics.float_dtype else self._stored_bytes

    def bytes(self, declared: DeclaredWeight) -> int:
        """Predict the bytes that a weight takes in device memory. For routed experts, count one expert."""
        if isinstance(array := declared.parameter, Array):
            return math.prod(concatenated_shape(array.sources)) * (self._float_bytes if array.is_table else 4)
        return self.weight(declared).bytes

    def checkpoint_bytes(self, declarations: Iterable[DeclaredWeight]) -> int:
        """Estimate the size on disk of the checkpoint tensors behind these weights, with all experts.

        The estimate comes from the config, and reads no weight file. Each tensor counts once and in full,
        even if the rank holds only a slice of it.
        """
        sizes = {}
        for declared in declarations:
            for source in declared.parameter.sources:
                bits = None
                if self._quantization and (module := _linear_module(source)):
                    bits = stated_bits(
                        self._quantization, module, source.shape[1], _is_quantizable_layer_matrix(declared)
                    )
                values = math.prod(source.shape) * (declared.experts or 1)
                sizes[source.name] = values * (bits / 8 if bits else self._stored_bytes)
        return round(sum(sizes.values()))

    def weight(self, declared: DeclaredWeight) -> TracedWeight:
        """Return the format and packed size that the backend would give a declared `Matrix`."""
        matrix, is_ascend = declared.parameter, self.traits.name == "ascend"
        assert isinstance(matrix, Matrix)

        def format_of(source: TensorSlice) -> WeightFormat | None:
            if not (self._quantization and (module := _linear_module(source))):
                return None
            bits = self.numerics.activation_bits
            return stated_format(
                self._quantization, module, source.shape[1], bits, _is_quantizable_layer_matrix(declared)
            )

        # All matrices of a per-head stack get the same format, so planning the first is enough.
        first = Matrix(matrix.experts[:1], matrix.precision)
        format = plan_matrix(first, format_of, self.numerics.scheme, self.traits.format_extras).format
        count, outputs, inputs = len(matrix.experts), matrix.outputs, matrix.inputs
        # An NPU has no FP4 arithmetic, so it stores each FP4 value as the sum of two int4 codes.
        passes = 2 if is_ascend and format and format.fp4 else 1
        if format is None:
            exact_bytes = 4 if is_ascend else self._stored_bytes
            row_bytes = inputs * (exact_bytes if matrix.precision is Precision.FLOAT else self._float_bytes)
        elif format.bits == 8:
            row_bytes = inputs + 4
        else:
            row_bytes = passes * (inputs // 2 + inputs // GROUP_SIZE * self._group_bytes(format))
        padded_outputs = outputs + -outputs % PANEL if self.traits.name == "cpu" else outputs
        return TracedWeight(
            count, outputs, inputs, format, count * padded_outputs * row_bytes, declared.experts, passes
        )

    def _group_bytes(self, format: WeightFormat) -> int:
        """Return the bytes of the scale and zero point of one group of 4-bit values."""
        if self.traits.name == "cpu":
            return 4 if format.zero_points or format.fine_scales else 2
        return 2 + format.zero_points * (2 if self.traits.name == "ascend" else 1)


def _linear_module(source: TensorSlice) -> str | None:
    """Return the module name of a linear layer's weight, or None if `source` is another kind of tensor."""
    module = source.name.removesuffix(".weight")
    is_linear = len(source.shape) == 2 and module != source.name and not module.endswith("embed_tokens")
    return module if is_linear else None


def _is_quantizable_layer_matrix(declared: DeclaredWeight) -> bool:
    """Return whether the weight is a matrix in a decoder layer, and may be quantized."""
    matrix = declared.parameter
    return (
        declared.layer_index is not None
        and isinstance(matrix, Matrix)
        and matrix.precision is not Precision.FLOAT
    )
