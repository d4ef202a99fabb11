"""Each operator against the reference: at an accelerator's start-up, and for `daybreak doctor`."""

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

# They share a layout of the weights, so they leave the backend together.
WEIGHT_OPERATORS = ("linear", "fused_experts")
# Each fusion, and the operators whose work it does.
FUSED = {
    "fused_add_norm": ("add", "rms_norm", "layer_norm", *WEIGHT_OPERATORS),
    "indexed_attention": ("indexer_topk", "latent_attention"),
}


def run_cases(
    ops: Backend, numerics: Numerics, cases: Sequence[Case] = CASES
) -> Iterator[tuple[Case, Shape, Result]]:
    for case in cases:
        for shape in shapes_of(case):
            yield case, shape, run_case(ops, numerics, case, shape)


def check_operators(
    ops: Backend, numerics: Numerics, model: Model, part: Part, parameters: Sequence[Parameter]
) -> None:
    """On an accelerator, switch off what this model needs and fails. Call it before weights are packed."""
    if ops.accelerator is None or type(ops) is Backend:
        return
    log.info("Checking the operators of %s. The first start may compile them, which takes a while", ops)
    start = time.monotonic()
    switch_off_failures(ops, numerics, cases_for(model, part, parameters))
    log.info("Checked the operators in %.0f s", time.monotonic() - start)


def switch_off_failures(ops: Backend, numerics: Numerics, cases: Sequence[Case]) -> None:
    """A case comes after those of the operators that it uses, so a fault is laid at the right door."""
    for case in cases:
        for _, shape, result in run_cases(ops, numerics, [case]):
            if not result.fault:
                continue
            if case.operator == "pools":  # There is no other way to copy, and a race may pass a second try.
                raise SetupError(
                    f"Copies of KV blocks and slots failed on {ops} ({result.fault}). "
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
    names = [operator]
    ops.fall_back(operator, "failed its probe")
    if operator in WEIGHT_OPERATORS:
        names = [*WEIGHT_OPERATORS, "pack", "bind"]
        ops.packing_version = -Backend.packing_version  # The cache must not take one layout for the other.
        for other in set(WEIGHT_OPERATORS) - {operator}:
            ops.fall_back(other, f"shares its weights' layout with {operator}")
    for name in (*names, *(fusion for fusion, parts in FUSED.items() if operator in parts)):
        setattr(ops, name, MethodType(getattr(Backend, name), ops))
