"""Runs an operator's test case on a backend, and compares the outputs with the reference's on the CPU."""

import copy
import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from daybreak_engine.backends import graphs, reference
from daybreak_engine.backends.reference import Backend
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe.cases import Call, Case
from daybreak_engine.probe.inputs import Inputs

FLOAT32_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE = 1e-4, 3e-2, 6e-2
TIMING_SECONDS = 0.02


@dataclass(frozen=True)
class Shape:
    """Describes the batch, decode or prefill, on which an operator's test case runs.

    `spans` holds, for each sequence, the range of token positions in the step. `rows` is the number of tokens
    for operators that take no `ForwardBatch`, such as norms and matmuls.
    """

    name: str
    spans: Sequence[range]
    rows: int


# The spans start and end in the middle of pages, key pools and chunks, and one sequence starts at position 0.
DECODE = Shape("decode", (range(299, 300), range(1), range(127, 128)), 3)
PREFILL = Shape("prefill", (range(19), range(282, 293), range(127, 128)), 70)


@dataclass(frozen=True)
class Result:
    """Holds the outcome of comparing a backend's operator with the reference, for one test case and batch.

    `error` is the largest relative L2 error of any output row, or infinity if the backend raised. The test
    passes if `error` is within `tolerance` and there was no exception.
    """

    error: float
    tolerance: float
    exception: str | None = None
    fallback: str | None = None  # Set if the backend left the call to the reference.
    seconds: float | None = None  # The median time of one call, or None if it was not timed.

    @property
    def fault(self) -> str | None:
        """Return a description of the failure, or None if the case passed."""
        if self.exception or self.error <= self.tolerance:
            return self.exception
        return f"error {self.error:.1e}, limit {self.tolerance:.0e}"


def shapes_of(case: Case) -> Sequence[Shape]:
    """Return the batches on which to run the test `case`: a decode batch, and usually a prefill batch too.

    The tests of KV cache copies and of graph capture use only the decode batch.
    """
    return (DECODE,) if case.operator in ("pools", "capture_graph") else (DECODE, PREFILL)


def run_case(ops: Backend, numerics: Numerics, case: Case, shape: Shape, timed: bool = False) -> Result:
    """Run the test `case` on the backend `ops` and on the CPU reference, and return how far they differ.

    `ops.prepare(numerics)` must have been called. The case runs on a copy of `ops`, so any fallback that the
    case causes is not recorded in `ops`. An exception from `ops` is described in the result, but one from the
    CPU reference is raised. If `timed`, the result also has the operator's run time.
    """
    oracle, candidate, tolerance = Backend(torch.device("cpu")), copy.copy(ops), _tolerance(case, numerics)
    oracle.page_tokens = ops.page_tokens
    expected = _results(case, case.build(Inputs(oracle, numerics, shape.spans, shape.rows)))
    known = set(candidate.fallbacks)
    try:
        with _no_fallback_warnings():
            call = case.build(Inputs(candidate, numerics, shape.spans, shape.rows))
            errors = [relative_error(*pair) for pair in zip(_results(case, call), expected, strict=True)]
            seconds = _time(candidate, call) if timed else None
    except Exception as error:  # Drivers and compilers raise types of their own.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        return Result(math.inf, tolerance, f"{type(error).__name__}: {' '.join(lines)[:300]}")
    fallbacks = [entry for entry in candidate.fallbacks if entry not in known or entry == case.operator]
    return Result(max(errors), tolerance, None, ", ".join(fallbacks) or None, seconds)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative L2 error between a row of `actual` and the same row of `expected`.

    Each error is divided by the expected row's norm, or by a tenth of the mean row norm if that is larger, so
    that rows near zero do not dominate. A NaN counts as an infinite error. Raise ValueError if the shapes
    differ.
    """
    if actual.shape != expected.shape:
        raise ValueError(f"the result is {list(actual.shape)}, not {list(expected.shape)}")
    lengths = expected.norm(dim=-1)
    errors = (actual - expected).norm(dim=-1) / lengths.clamp_min(0.1 * float(lengths.mean()) + 1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _tolerance(case: Case, numerics: Numerics) -> float:
    if case.tolerance:
        return case.tolerance
    if case.has_weights and numerics.scheme != "none":
        return INT8_TOLERANCE if numerics.activation_bits == 8 else HALF_TOLERANCE
    if case.operator == "reshape_and_cache" and numerics.int8_kv:  # An int8 code may round the other way.
        return HALF_TOLERANCE
    return FLOAT32_TOLERANCE if numerics.kv_dtype == torch.float32 else HALF_TOLERANCE


def _results(case: Case, call: Call) -> list[Tensor]:
    results = [result.cpu() for result in call()]
    return [result.float() for result in (case.canonical(*results) if case.canonical else results)]


def _time(ops: Backend, call: Call) -> float:
    """Repeat `call` for `TIMING_SECONDS`, and return its median seconds, including the device's sync."""
    seconds: list[float] = []
    while sum(seconds) < TIMING_SECONDS:
        start = time.perf_counter()
        call()
        if ops.accelerator:
            ops.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


@contextmanager
def _no_fallback_warnings() -> Iterator[None]:
    """Silence the warnings about reference fallbacks and disabled graph capture, while a test case runs.

    Such a warning would describe the test's shapes rather than the model's, and so mislead the user.
    """
    levels = {log: log.level for log in (reference.log, graphs.log)}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
