"""The format that each declared weight would be loaded in, and the memory that it would take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from daybreak_core.architectures.description import Model
from daybreak_engine.backends.cpu.packing import PANEL
from daybreak_engine.layers.parameters import Array, Matrix, TensorSlice
from daybreak_engine.numerics import Numerics
from daybreak_engine.shape_trace.backends import Traits
from daybreak_engine.shape_trace.declarations import Declared, joined_shape
from daybreak_engine.weights.packing import plan_matrix
from quant.formats.stated import stated_bits, stated_format
from quant.schemes import GROUP_SIZE, Precision, WeightFormat


@dataclass(frozen=True)
class Weight:
    """Stands in for what a backend binds."""

    count: int
    outputs: int
    inputs: int
    format: WeightFormat | None
    bytes: int
    experts: int  # If routed, the layer's. The sizes are then one expert's.
    passes: int = 1  # How often the backend multiplies by each value.

    @property
    def arithmetic(self) -> str:
        if self.format is None:
            return "float"
        return f"w{self.format.bits}a{min(self.format.activation_bits, 16)}"


class Packing:
    def __init__(self, model: Model, numerics: Numerics, traits: Traits) -> None:
        self._quantization, self.numerics, self.traits = model.quantization, numerics, traits
        stated = model.config.get("dtype") or model.config.get("torch_dtype")
        self._stored_bytes = 4 if stated == "float32" else 2
        self._float_bytes = numerics.float_dtype.itemsize if numerics.float_dtype else self._stored_bytes

    def bytes(self, declared: Declared) -> int:
        """Of routed experts, for one."""
        if isinstance(array := declared.parameter, Array):
            return math.prod(joined_shape(array.sources)) * (self._float_bytes if array.is_table else 4)
        return self.weight(declared).bytes

    def checkpoint_bytes(self, held: Iterable[Declared]) -> int:
        """Of the files' tensors that these weights are made from."""
        sizes = {}
        for declared in held:
            for source in declared.parameter.sources:
                bits = None
                if self._quantization and (module := _linear_module(source)):
                    bits = stated_bits(self._quantization, module, source.shape[1], _in_layers(declared))
                values = math.prod(source.shape) * (declared.experts or 1)
                sizes[source.name] = values * (bits / 8 if bits else self._stored_bytes)
        return round(sum(sizes.values()))

    def weight(self, declared: Declared) -> Weight:
        matrix, is_ascend = declared.parameter, self.traits.name == "ascend"
        assert isinstance(matrix, Matrix)

        def format_of(source: TensorSlice) -> WeightFormat | None:
            if not (self._quantization and (module := _linear_module(source))):
                return None
            bits = self.numerics.activation_bits
            return stated_format(self._quantization, module, source.shape[1], bits, _in_layers(declared))

        # A matrix for each head would have the same format.
        first = Matrix(matrix.experts[:1], matrix.precision)
        format = plan_matrix(first, format_of, self.numerics.scheme, self.traits.format_extras).format
        count, outputs, inputs = len(matrix.experts), matrix.outputs, matrix.inputs
        # An NPU has no FP4, and keeps each such value as the sum of two int4 codes.
        passes = 2 if is_ascend and format and format.fp4 else 1
        if format is None:
            exact_bytes = 4 if is_ascend else self._stored_bytes
            row = inputs * (exact_bytes if matrix.precision is Precision.FLOAT else self._float_bytes)
        elif format.bits == 8:
            row = inputs + 4
        else:
            row = passes * (inputs // 2 + inputs // GROUP_SIZE * self._group_bytes(format))
        held = outputs + -outputs % PANEL if self.traits.name == "cpu" else outputs
        return Weight(count, outputs, inputs, format, count * held * row, declared.experts, passes)

    def _group_bytes(self, format: WeightFormat) -> int:
        """A 4-bit group's scale and zero point."""
        if self.traits.name == "cpu":
            return 4 if format.zero_points or format.fine_scales else 2
        return 2 + format.zero_points * (2 if self.traits.name == "ascend" else 1)


def _linear_module(source: TensorSlice) -> str | None:
    module = source.name.removesuffix(".weight")
    is_linear = len(source.shape) == 2 and module != source.name and not module.endswith("embed_tokens")
    return module if is_linear else None


def _in_layers(declared: Declared) -> bool:
    matrix = declared.parameter
    return (
        declared.layer_index is not None
        and isinstance(matrix, Matrix)
        and matrix.precision is not Precision.FLOAT
    )
