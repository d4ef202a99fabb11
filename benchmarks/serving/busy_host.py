"""Measures how much one busy process on the host slows a first start, `quantize` and `verify`.

    python -m benchmarks.serving.busy_host [start] [quantize] [verify] [--model MODEL]

Each command runs once alone and once beside a process that keeps a core busy, so a ratio near 1 is within the
noise. It starts from an empty --cache-dir, with no thread-pool variable set. `start` is timed up to the
server's first reply. The exit status is 1 if a ratio is over 2.5.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from daybreak_core.host.resources import NO_SPINNING, THREAD_COUNT_VARIABLES
from daybreak_core.hub.source import fetch_weights
from daybreak_core.mesh.addresses import spare_port

MAX_RATIO = 2.5
DAYBREAK = [sys.executable, "-P", "-m", "daybreak_cli"]
# Importing Daybreak has set the thread-pool variables in this process. The commands must set them on their
# own.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in (*NO_SPINNING, *THREAD_COUNT_VARIABLES)}
QUIET = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def start(options: argparse.Namespace, folder: Path) -> None:
    """Pack the weights, start the mesh, and get a first reply."""
    port = spare_port("127.0.0.1", "--port")
    flags = ["--cache-dir", str(folder), "--port", str(port), "--grpc-port", "0"]
    with subprocess.Popen([*DAYBREAK, "serve", options.model, *flags], **QUIET) as server:
        try:
            log = ""
            while "Daybreak is ready" not in log:
                log += (line := server.stdout.readline())
                if not line:
                    sys.exit(log)
            body = {"prompt": "Once upon a time", "max_tokens": 32, "ignore_eos": True}
            url = f"http://127.0.0.1:{port}/v1/completions"
            httpx.post(url, json=body, timeout=None, trust_env=False).raise_for_status()
        finally:
            server.terminate()
            server.communicate()


def quantize(options: argparse.Namespace, folder: Path) -> None:
    flags = ["--quantization", options.quantization, "--calibration-tokens", options.calibration_tokens]
    run("quantize", options.model, *flags, "--out", folder / "out", "--cache-dir", folder / "cache")


def verify(options: argparse.Namespace, folder: Path) -> None:
    run("verify", options.model, "--cache-dir", folder)


def run(*arguments: object) -> None:
    result = subprocess.run([*DAYBREAK, *map(str, arguments)], **QUIET)
    if result.returncode:
        sys.exit(result.stdout)


PARTS = {part.__name__: part for part in (start, quantize, verify)}


def seconds_for(name: str, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        PARTS[name](options, Path(folder))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="w8a8", help="For quantize.")
    parser.add_argument("--calibration-tokens", default="1024", help="For quantize.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part named {min(unknown)}.")
    for path in fetch_weights(options.model):
        with path.open("rb") as file:  # Warm the page cache, so that the first run is not slower.
            while file.read(1 << 24):
                pass
    print("| Command | Alone | Beside a busy process | Ratio |\n|---|---|---|---|", flush=True)
    ratios = []
    for name in options.parts or PARTS:
        alone = seconds_for(name, options)
        with busy_process():
            beside = seconds_for(name, options)
        ratios.append(beside / alone)
        print(f"| {name} | {alone:.1f} s | {beside:.1f} s | {ratios[-1]:.2f} |", flush=True)
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main()
