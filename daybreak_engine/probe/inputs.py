"""Generates the seeded random tensors, weights and batches on which operators are tested."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from daybreak_core.architectures.state import SCALES, PagedState, SlotState, StateLayout
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend, PackedMatrices
from daybreak_engine.numerics import Numerics
from daybreak_engine.runner.persistent_batch import PersistentBatch, SequenceSpan, StepShape, step_of
from quant.formats import mxfp4
from quant.rtn import quantize
from quant.schemes import GROUP_SIZE, Precision, QuantizedMatrix, WeightFormat, format_for


class Inputs:
    """Generates seeded random arguments for an operator's test case, on the device of the backend `ops`.

    Every backend gets the same values. `spans` holds, for each sequence, the range of token positions in the
    step. `rows` is the number of tokens for operators that take no `ForwardBatch`.
    """

    def __init__(self, ops: Backend, numerics: Numerics, spans: Sequence[range], rows: int) -> None:
        self.ops, self.numerics, self.spans, self.rows = ops, numerics, spans, rows
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Return float32 normal random values, with standard deviation `scale`, that are exact in bfloat16.

        A backend's cast to 16 bits then adds next to no error of its own.
        """
        return (self._randn(*shape) * scale).bfloat16().float().to(self.ops.device)

    def distinct(self, *shape: int) -> Tensor:
        """Return normal random values at full float32 precision, for top-k inputs that must not tie."""
        return self._randn(*shape).to(self.ops.device)

    def activations(self, rows: int, *shape: int, scale: float = 1.0) -> Tensor:
        """Return random activations that are a non-contiguous column slice of a wider tensor.

        Models pass such slices to operators, for example after a fused QKV projection.
        """
        return self.normal(rows, *shape[:-1], shape[-1] + 32, scale=scale)[..., 16:-16]

    def choices(self, rows: int, count: int, among: int) -> Tensor:
        """Return int32 [rows, count] random integers below `among`, which are distinct within each row.

        If `among` is less than `count`, the result has only `among` columns.
        """
        return self._randn(rows, among).argsort(1)[:, :count].int().contiguous().to(self.ops.device)

    def weight(
        self,
        matrices: int,
        outputs: int,
        inputs: int,
        precision: Precision = Precision.ANY,
        gated: bool = False,
        fp4: bool = False,
        zero_points: bool = False,
    ) -> Any:
        """Return a random weight of `matrices` [outputs, inputs] matrices, packed and loaded by the backend.

        The weight is quantized as the scheme under test would quantize a layer of this `precision`. `fp4`
        selects MXFP4 instead, and `zero_points` selects asymmetric int4.
        """
        numerics = self.numerics
        format = format_for(numerics.scheme, precision, inputs)
        if fp4:
            format = mxfp4.weight_format(numerics.activation_bits)
        elif zero_points:
            format = WeightFormat(4, GROUP_SIZE, numerics.activation_bits, zero_points=True)
        packs = [self.ops.pack(self._matrix(outputs, inputs, format), gated) for _ in range(matrices)]
        stacks = {name: torch.stack([pack[name] for pack in packs]) for name in packs[0]}
        return self.ops.bind(PackedMatrices(stacks, format, outputs, inputs, precision is Precision.FLOAT))

    def batch(self, *states: PagedState | SlotState) -> ForwardBatch:
        """Allocate a cache tensor with random contents for each of `states`, and return a batch on them.

        The batch covers the token positions in `self.spans`. The sequences' pages and state slots are out of
        order. Each sequence has spare pages, so that `refill` can advance the sequence. The allocation is
        kept in `self.pools`.
        """
        ops, sequences = self.ops, len(self.spans)
        longest = max(span.stop + len(span) for span in self.spans) // ops.page_tokens + 2
        layout = StateLayout(
            tuple(state for state in states if isinstance(state, PagedState)),
            tuple(state for state in states if isinstance(state, SlotState)),
        )
        self.pools = ops.pools(
            self.numerics.stored(layout), self.numerics.kv_dtype, sequences * longest, sequences + 1
        )
        tensors = self.pools.tensors
        for state in states:
            values, scales = tensors[state.name], tensors.get(state.name + SCALES)
            if scales is None:
                values.copy_(self.normal(*values.shape))
            else:
                values.copy_(self.normal(*values.shape, scale=40).clamp(-127, 127))
                scales.copy_((self.normal(*scales.shape).abs() + 0.5) / 64)
        self._tables = self._randn(sequences * longest).argsort().int().view(sequences, longest).numpy()
        rows = sum(map(len, self.spans))
        self._step = PersistentBatch(rows, sequences, longest, tensors, ops.staging)
        return self.refill(self.spans)

    def refill(self, spans: Sequence[range]) -> ForwardBatch:
        """Return a batch for the token positions in `spans`, reusing the tensors of the last `batch` call.

        The tensors are overwritten in place, as the model runner does between steps.
        """
        step = step_of(
            [
                SequenceSpan([0] * len(span), span.start, pages, len(spans) - n)
                for n, (span, pages) in enumerate(zip(spans, self._tables, strict=True))
            ]
        )
        self._step.fill(step)
        return self._step.forward_batch(StepShape.of(step))

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _matrix(self, outputs: int, inputs: int, format: WeightFormat | None) -> Tensor | QuantizedMatrix:
        if format and format.fp4:
            codes = torch.randint(16, (outputs, inputs), generator=self._generator, dtype=torch.int8)
            return QuantizedMatrix(
                format, codes, (self._randn(outputs, inputs // GROUP_SIZE).round() - 8).exp2()
            )
        values = self._randn(outputs, inputs) * inputs**-0.5
        if format and format.zero_points:
            zeros = torch.randint(-3, 4, (outputs, inputs // GROUP_SIZE), generator=self._generator)
            return replace(quantize(values, format), zeros=zeros.to(torch.int8))
        return quantize(values, format) if format else values.to(self.numerics.kv_dtype)
