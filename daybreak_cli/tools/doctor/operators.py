"""Opens the backend, and compares each of its operators with the reference implementation."""

from dataclasses import replace
from typing import get_args

import torch

from daybreak_cli.tools.doctor.report import DoctorReport, Verdict
from daybreak_core.errors import SetupError
from daybreak_core.settings import Quantization, Settings
from daybreak_engine.backends import Backend, open_backend
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe.cases import CASES, Case
from daybreak_engine.probe.compare import Result, run_case, shapes_of


def check_operators(report: DoctorReport, settings: Settings) -> None:
    """Compare each operator with its reference and time it, and print one table row for each test case.

    Operators that take weights are run in every quantization scheme, unless the settings name one other than
    "ascend". A scheme that the backend cannot run is a failure if the settings name any, and otherwise a
    note.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
    ops = open_backend(settings)
    report.check("backend", str(ops))
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    unquantized = Numerics("none", dtype, dtype or torch.bfloat16, settings.kv_cache_dtype == "int8")
    ops.prepare(unquantized)
    schemes = [s for s in get_args(Quantization) if settings.quantization in (s, None, "ascend")]

    kind = str(unquantized.kv_dtype).removeprefix("torch.") + (" with int8 KV" if unquantized.int8_kv else "")
    report.heading(f"Operators in {kind}: the worst row's relative error, and the time of a call from Python")
    print(f"  {'':42}{'decode':>19}{'prefill':>19}")
    for case in (case for case in CASES if not case.has_weights):
        _check_case(report, ops, unquantized, case)
    for scheme in schemes:
        numerics = replace(unquantized, scheme=scheme)
        try:
            ops.prepare(numerics)
        except SetupError as error:
            report.check(scheme, str(error), "FAIL" if settings.quantization else "note")
            continue
        for case in (case for case in CASES if case.has_weights):
            _check_case(report, ops, numerics, case)


def _check_case(report: DoctorReport, ops: Backend, numerics: Numerics, case: Case) -> None:
    """Compare one operator with its reference implementation, and print its error and time as a table row.

    `case` describes the operator and its inputs, which are tried in decode and in prefill shapes.
    """
    variant = ", ".join(filter(None, [numerics.scheme if case.has_weights else "", case.variant]))
    report.begin_row(f"{case.operator:18}{variant:24}")
    results = [run_case(ops, numerics, case, shape, timed=True) for shape in shapes_of(case)]
    fault = next((result.fault for result in results if result.fault), None)
    fallback = next((f"falls back to the reference: {r.fallback}" for r in results if r.fallback), None)
    verdict: Verdict = "FAIL" if fault else "note" if fallback else "ok"
    report.end_row(f"{''.join(map(_cells, results)):38}", verdict, fault or fallback)


def _cells(result: Result) -> str:
    if result.seconds is None:
        return f"{'-':>19}"
    return f"{result.error:8.0e}{result.seconds * 1e3:8.3f} ms"
