"""Self-tests a backend's kernels by comparing their outputs with the plain-torch reference on the CPU.

This test, the probe, runs when a GPU or NPU worker starts, and in `daybreak doctor`. `cases` and
`sampling_cases` define test calls of every operator, with arguments from `inputs`. `model_cases` selects and
resizes the cases for one model. `compare` runs a case and measures its error. This module replaces failing
operators with the reference. `device` is the short probe that `--device auto` runs in a child process.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from types import MethodType

from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_engine.backends.reference import Backend
from daybreak_engine.layers.parameters import Parameter, Part
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe.cases import CASES, Case
from daybreak_engine.probe.compare import Result, Shape, run_case, shapes_of
from daybreak_engine.probe.model_cases import cases_for

log = logging.getLogger(__name__)

# These operators share a weight layout, so they fall back to the reference together.
WEIGHT_OPERATORS = ("linear", "fused_experts")
# Maps each fused operator to the operators that it depends on. It falls back when any of them does.
FUSED = {
    "fused_add_norm": ("add", "rms_norm", "layer_norm", *WEIGHT_OPERATORS),
    "indexed_attention": ("indexer_topk", "latent_attention"),
    "lm_head_sample": ("scale", "sample", "logprobs", *WEIGHT_OPERATORS),
}


def run_cases(
    ops: Backend, numerics: Numerics, cases: Sequence[Case] = CASES
) -> Iterator[tuple[Case, Shape, Result]]:
    """Compare the backend `ops` with the reference on each test case, and yield (case, batch shape, result).

    Most cases run twice, on a decode batch and on a prefill batch.
    """
    for case in cases:
        for shape in shapes_of(case):
            yield case, shape, run_case(ops, numerics, case, shape)


def check_operators(
    ops: Backend, numerics: Numerics, model: Model, part: Part, parameters: Sequence[Parameter]
) -> None:
    """Test the kernels that `model` needs, and replace any that fail with the plain-torch reference code.

    `part` selects the text model or the vision encoder, and `parameters` describes that part's weights. This
    does nothing on the CPU or for the reference backend. Call it before weights are packed, because a
    fallback can change their layout. Raise a `SetupError` if KV cache copies fail, or if the reference code
    fails on the device too.
    """
    if ops.accelerator is None or type(ops) is Backend:
        return
    log.info("Checking the operators of %s. The first start may compile them, which takes a while", ops)
    start = time.monotonic()
    switch_off_failures(ops, numerics, cases_for(model, part, parameters))
    log.info("Checked the operators in %.0f s", time.monotonic() - start)


def switch_off_failures(ops: Backend, numerics: Numerics, cases: Sequence[Case]) -> None:
    """Run the test `cases` on the backend `ops`, and switch each failing operator to the reference code.

    A case that uses several operators must come after those operators' own cases, so that a failure is blamed
    on the right operator. Raise a `SetupError` if KV cache copies fail, or if the reference code fails on the
    device too.
    """
    for case in cases:
        for _, shape, result in run_cases(ops, numerics, [case]):
            if not result.fault:
                continue
            # Copies have no fallback, and are not retried because a race could pass the second time.
            if case.operator == "pools":
                raise SetupError(
                    f"Copies of KV blocks and state slots failed on {ops} ({result.fault}). "
                    "Run `daybreak doctor` with the same --device, or use --device cpu."
                )
            log.error(
                "%s failed its probe on %s (%s), and is SWITCHED OFF. Please report it with the output of "
                "`daybreak doctor`", case.operator, ops, result.fault,
            )  # fmt: skip
            switch_off(ops, case.operator)
            if fault := run_case(ops, numerics, case, shape).fault:
                raise SetupError(
                    f"{case.operator} failed on {ops} ({result.fault}), and then in plain torch too "
                    f"({fault}). Run `daybreak doctor` with the same --device, or use --device cpu."
                )


def switch_off(ops: Backend, operator: str) -> None:
    """Make the backend `ops` run the plain-torch reference code for `operator` instead of its own kernel.

    The switch is recorded in `ops.fallbacks`. Fused operators that depend on `operator` are switched too.
    `linear` and `fused_experts` switch together, and take `pack` and `bind` with them, so weights that were
    bound earlier become unusable.
    """
    names = [operator]
    ops.fall_back(operator, "failed its probe")
    if operator in WEIGHT_OPERATORS:
        names = [*WEIGHT_OPERATORS, "pack", "bind"]
        # Keeps the weight cache from confusing the reference's layout with this backend's.
        ops.packing_version = -Backend.packing_version
        for other in set(WEIGHT_OPERATORS) - {operator}:
            ops.fall_back(other, f"shares its weights' layout with {operator}")
    for name in (*names, *(fusion for fusion, parts in FUSED.items() if operator in parts)):
        setattr(ops, name, MethodType(getattr(Backend, name), ops))
