"""Each CPU kernel's speed, as a share of what this machine can do.

    python -m bench.kernels [--only TEXT] [--save FILE] [--baseline FILE]

The limits are measured at the start of the same run. With --baseline, the exit status is 1 if a
share has fallen by more than --tolerance.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.kernel_cases import CASES, Case
from engine.backends.cpu.backend import CpuBackend


def measure_limits(threads: int) -> dict[str, float]:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    source = Path(__file__).with_name("limits.cpp")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-std=c++17", "-O2", "-ffp-contract=fast", native, "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", f"{folder}/limits"], check=True)
        lines = subprocess.check_output([f"{folder}/limits", str(threads)], text=True).splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}


def rate(ops: CpuBackend, case: Case) -> float:
    """Replayed, as a decode step is, so that no Python is timed."""
    replay, seconds = ops.record(case.run), []
    while len(seconds) < 7 or sum(seconds) < 0.5:
        start = time.perf_counter()
        replay()
        seconds.append(time.perf_counter() - start)
    return case.amount / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="cases whose names contain this")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--save", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.2)
    args = parser.parse_args()
    baseline = json.loads(args.baseline.read_text())["shares"] if args.baseline else {}
    ops, limits = CpuBackend(args.threads), measure_limits(args.threads)
    print("Limits, in G a second:", ", ".join(f"{name} {value / 1e9:.0f}" for name, value in limits.items()))

    shares, slower = {}, []
    for name in (name for name in CASES if args.only in name):
        case = CASES[name](ops)
        speed = rate(ops, case)
        shares[name] = round(speed / limits[case.limit], 3)
        change = f"{shares[name] / baseline[name] - 1:+5.0%}" if name in baseline else ""
        print(f"{name:34} {speed / 1e9:6.1f} G/s {shares[name]:5.0%} of {case.limit:5} {change}", flush=True)
        if shares[name] < (1 - args.tolerance) * baseline.get(name, 0):
            slower.append(name)
    if args.save:
        record = {"instruction_set": ops.instruction_set, "threads": args.threads, "limits": limits}
        args.save.write_text(json.dumps(record | {"shares": shares}, indent=2) + "\n")
    if slower:
        sys.exit(f"Slower than the baseline: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
