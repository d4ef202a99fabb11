"""Each CPU kernel's speed, as a share of what this machine can do.

    python -m bench.kernels [--only TEXT] [--save FILE] [--baseline FILE]

A kernel and its limit are measured in turns, so that a change in the host's load moves both.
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

from bench.kernel_cases import CASES, Case
from engine.backends.cpu.backend import CpuBackend

TURNS, TURN_SECONDS = 11, 0.05


def build_limits() -> ctypes.CDLL:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    source = Path(__file__).with_name("limits.cpp")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-std=c++17", "-O2", "-ffp-contract=fast", native, "-pthread", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", f"{folder}/limits"], check=True)
        return ctypes.CDLL(f"{folder}/limits")


def in_turns(ops: CpuBackend, case: Case, limit: Callable[[], float]) -> list[tuple[float, float]]:
    """Rates of the kernel and the limit. It is replayed, as a decode step is, so that no Python is timed."""
    replay, pairs = ops.record(case.run), []
    for _ in range(TURNS):
        runs, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < TURN_SECONDS:
            replay()
            runs += 1
        pairs.append((runs * case.amount / seconds, limit()))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="cases whose names contain this")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--save", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.2)
    args = parser.parse_args()
    ops, baseline = CpuBackend(args.threads), {}
    record = {"instruction_set": ops.instruction_set, "threads": args.threads}
    if args.baseline:
        saved = json.loads(args.baseline.read_text())
        if (setup := {name: saved[name] for name in record}) != record:
            parser.error(f"the baseline is of {setup}, and this run would be of {record}")
        baseline = saved["shares"]
    if not any(args.only in name for name in CASES):
        parser.error(f"--only matches none of: {'; '.join(CASES)}")
    library = build_limits()

    shares, slower, rates = {}, [], defaultdict(list)
    for name in (name for name in CASES if args.only in name):
        case = CASES[name](ops)
        measure = library[f"limit_{case.limit}"]
        measure.restype = ctypes.c_double
        pairs = in_turns(ops, case, partial(measure, args.threads))
        rates[case.limit] += [limit for _, limit in pairs]
        speed = statistics.median(speed for speed, _ in pairs)
        shares[name] = round(statistics.median(speed / limit for speed, limit in pairs), 3)
        change = f"{shares[name] / baseline[name] - 1:+5.0%}" if name in baseline else ""
        print(f"{name:34} {speed / 1e9:6.1f} G/s {shares[name]:5.0%} of {case.limit:5} {change}", flush=True)
        if shares[name] < (1 - args.tolerance) * baseline.get(name, 0):
            slower.append(name)
    limits = {name: round(statistics.median(values), -9) for name, values in rates.items()}
    print("Limits, in G a second:", ", ".join(f"{name} {value / 1e9:.0f}" for name, value in limits.items()))
    if args.save:
        args.save.write_text(json.dumps(record | {"limits": limits, "shares": shares}, indent=2) + "\n")
    if slower:
        sys.exit(f"Slower than the baseline: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
