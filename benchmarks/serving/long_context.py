"""Measures prefill time, decode time and memory at context lengths of up to a million tokens.

    python -m benchmarks.serving.long_context [--longest 1000000] [--plot FILE]

The models are four-layer random Kimi checkpoints in w8a8: K3.1 with a narrow sparse-attention indexer, and K3
with dense attention up to 65,536 tokens. Each length gets a new mesh, with disaggregated prefill and decode,
and a new prompt. Decode is timed over 64 tokens. A follow-up request then extends the prompt and the reply by
256 tokens and asks for 32, and must hit the prefix cache. Memory is the peak resident size of the largest
process.
"""

import argparse
import random
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.servers import processes, timed
from testkit.checkpoints import write_checkpoint
from testkit.mesh.processes import Mesh

LENGTHS = (1000, 4096, 16384, 65536, 262144, 1_000_000)
MODELS = {"sparse (K3.1)": ("kimi_k31", LENGTHS[-1]), "dense (K3)": ("kimi_k3", 65536)}


@dataclass(frozen=True)
class Point:
    tokens: int
    prefill_seconds: float
    decode_ms: float
    follow_up_seconds: float
    kv_mb: float
    peak_mb: float  # The peak resident size of the largest process.


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def measure(mesh: Mesh, length: int) -> Point:
    timed(mesh.http, prompt=[0], max_tokens=4, ignore_eos=True)
    prompt = random.choices(range(256), k=length)
    first = timed(mesh.http, prompt=prompt, max_tokens=65, ignore_eos=True, return_token_ids=True)
    kv, cached = mesh.total("kv_bytes_received", "decode"), mesh.total("cached_tokens")
    longer = [*prompt, *first.token_ids, *random.choices(range(256), k=256)]
    follow_up = timed(mesh.http, prompt=longer, max_tokens=32, ignore_eos=True)
    assert mesh.total("cached_tokens") - cached >= length - 32
    assert mesh.total("prefilled_tokens", "decode") == 0
    peak = max(peak_bytes(process.pid) for process in processes(mesh))
    return Point(length, first.first_token, 1000 / first.decode_rate, follow_up.total, kv / 1e6, peak / 1e6)


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    titles = {
        "prefill_seconds": "Prefill (s)",
        "decode_ms": "Decode (ms a token)",
        "peak_mb": "Largest process (MB)",
    }
    for axes, (field, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for name, points in curves.items():
            axes.plot([p.tokens for p in points], [getattr(p, field) for p in points], "o-", label=name)
        axes.set(title=title, xlabel="Prompt tokens", xscale="log")
        axes.set(ylim=0) if field == "peak_mb" else axes.set(yscale="log")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--longest", type=int, default=LENGTHS[-1])
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    curves: dict[str, list[Point]] = {name: [] for name in MODELS}
    with tempfile.TemporaryDirectory() as root:
        for name, (family, longest) in MODELS.items():
            folder = write_checkpoint(family, f"{root}/{family}", long=True)
            for length in (length for length in LENGTHS if length <= min(longest, args.longest)):
                with Mesh(folder, "--cache-dir", f"{root}/cache", echo=False) as mesh:
                    curves[name].append(point := measure(mesh, length))
                print(
                    f"{name:14}",
                    *(f"{key} {value:.6g}" for key, value in vars(point).items()),
                    sep="  ",
                    flush=True,
                )
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
