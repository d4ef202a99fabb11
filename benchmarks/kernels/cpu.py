"""Measures each CPU kernel's speed as a share of the machine's peak memory bandwidth or arithmetic rate.

    python -m benchmarks.kernels.cpu [--only TEXT] [--save FILE] [--baseline FILE]
    python -m benchmarks.kernels.cpu [--only TEXT] --against INSTRUCTION_SET

A kernel and its peak rate, or limit, are measured alternately, so a change in the host's load affects both.
With --baseline, the exit status is 1 if a share has fallen by more than --tolerance.
"""

import argparse
import ctypes
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.kernels.cpu_cases import CASES, Case
from daybreak_engine.backends.cpu.backend import CpuBackend

ROUNDS, ROUND_SECONDS = 11, 0.05


def build_limits() -> ctypes.CDLL:
    """Compile limits.cpp for this host and load it. Its functions measure the machine's peak rates."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    source = Path(__file__).with_name("limits.cpp")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-std=c++17", "-O2", "-ffp-contract=fast", native, "-pthread", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", f"{folder}/limits"], check=True)
        return ctypes.CDLL(f"{folder}/limits")


def timer(ops: CpuBackend, case: Case) -> Callable[[], float]:
    """Return a function that measures the case's rate, in bytes or multiply-adds per second.

    The case is replayed as a captured graph, as a decode step is, so that Python's overhead is not timed.
    """
    replay = ops.capture_graph(case.run)

    def rate() -> float:
        runs, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < ROUND_SECONDS:
            replay()
            runs += 1
        return runs * case.amount / seconds

    return rate


def measure_alternately(first: Callable[[], float], second: Callable[[], float]) -> list[tuple[float, float]]:
    return [(first(), second()) for _ in range(ROUNDS)]


def compare_instruction_sets(names: list[str], ours: CpuBackend, other: CpuBackend) -> None:
    """Print each named case's median ratio of its speed on `ours` to its speed on `other`."""
    for name in names:
        pairs = measure_alternately(*(timer(ops, CASES[name](ops)) for ops in (ours, other)))
        ratio = statistics.median(first / second for first, second in pairs)
        print(f"{name:34} {ours.instruction_set} / {other.instruction_set}: {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="cases whose names contain this")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--save", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.2)
    parser.add_argument("--against", help="compare with this instruction set's kernels, not with the limits")
    args = parser.parse_args()
    if args.against and (args.save or args.baseline):
        parser.error("--against takes no --save or --baseline")
    ops, baseline = CpuBackend(args.threads), {}
    record = {"instruction_set": ops.instruction_set, "threads": args.threads}
    if args.baseline:
        saved = json.loads(args.baseline.read_text())
        if (setup := {name: saved[name] for name in record}) != record:
            parser.error(f"the baseline is of {setup}, and this run would be of {record}")
        baseline = saved["shares"]
    if not (names := [name for name in CASES if args.only in name]):
        parser.error(f"--only matches none of: {'; '.join(CASES)}")
    if args.against:
        compare_instruction_sets(names, ops, CpuBackend(args.threads, args.against))
        return
    library = build_limits()

    shares, slower, rates = {}, [], defaultdict(list)
    for name in names:
        case = CASES[name](ops)
        measure = library[f"limit_{case.limit}"]
        measure.restype = ctypes.c_double
        pairs = measure_alternately(timer(ops, case), partial(measure, args.threads))
        rates[case.limit] += [limit for _, limit in pairs]
        speed = statistics.median(speed for speed, _ in pairs)
        shares[name] = round(statistics.median(speed / limit for speed, limit in pairs), 3)
        change = f"{shares[name] / baseline[name] - 1:+5.0%}" if name in baseline else ""
        print(f"{name:34} {speed / 1e9:6.1f} G/s {shares[name]:5.0%} of {case.limit:5} {change}", flush=True)
        if shares[name] < (1 - args.tolerance) * baseline.get(name, 0):
            slower.append(name)
    limits = {name: round(statistics.median(values), -9) for name, values in rates.items()}
    print("Limits, in G/s:", ", ".join(f"{name} {value / 1e9:.0f}" for name, value in limits.items()))
    if args.save:
        args.save.write_text(json.dumps(record | {"limits": limits, "shares": shares}, indent=2) + "\n")
    if slower:
        sys.exit(f"Slower than the baseline: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
