"""Benchmarks the triton backend: its kernels against the GPU's peak rates, or a model against transformers.

    python -m benchmarks.kernels.gpu kernels [--only TEXT]
    python -m benchmarks.kernels.gpu model [MODEL] [--quantization none] [--tokens 2048] [--rounds 3]

The peak rates, or limits, are measured in the same run, by a large copy and by torch's bfloat16 matmul.
With TRITON_INTERPRET=1 the sizes shrink and everything runs on the CPU, which only tests this script.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.servers import timed
from benchmarks.serving.families import NEW_TOKENS, timed_in_transformers
from daybreak_core.architectures.layers import SWIGLU
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.backends import Backend, open_backend
from daybreak_engine.backends.triton.device import is_interpreted
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe import cases
from daybreak_engine.probe.inputs import Inputs
from testkit.mesh.processes import GRANITE, Mesh

SHRINK = 32 if is_interpreted() else 1
HIDDEN, MLP, EXPERT, CONTEXT, PROMPT = (n // SHRINK for n in (4096, 14336, 1024, 8192, 512))
REPEATS = 1 if is_interpreted() else 8  # Calls in one graph, to amortize the graph's launch.


class Work(NamedTuple):
    """Describes a workload: each of `calls` does `amount` units of the work that `limit` names."""

    calls: list[Callable[[], Any]]
    amount: float
    limit: str  # "bytes" or "flops".


def weight_bytes(weight: Any) -> int:
    return sum(part.nbytes for part in (weight.codes, weight.scales, weight.group_scales) if part is not None)


def linear(make: Inputs) -> Work:
    """Return a matmul workload. Each call has its own copy of the weight, so that none is read from cache."""
    x, weight = make.normal(make.rows, HIDDEN), make.weight(1, MLP, HIDDEN)
    calls = [partial(make.ops.linear, x, copy.deepcopy(weight)) for _ in range(REPEATS)]
    if make.rows == PROMPT:
        return Work(calls, 2 * make.rows * MLP * HIDDEN, "flops")
    return Work(calls, weight_bytes(weight), "bytes")


def fused_experts(make: Inputs, count: int = 16, active: int = 4) -> Work:
    pair = make.weight(count, 2 * EXPERT, HIDDEN, gated=True), make.weight(count, HIDDEN, EXPERT)
    choice = make.normal(make.rows, active), make.choices(make.rows, active, count)
    x, share = make.normal(make.rows, HIDDEN), len(choice[1].unique()) / count
    calls = [
        partial(make.ops.fused_experts, x, *choice, *copy.deepcopy(pair), SWIGLU) for _ in range(REPEATS)
    ]
    return Work(calls, share * sum(map(weight_bytes, pair)), "bytes")


def attention(make: Inputs, build: Callable[[Inputs], Any], token_bytes: int, pair_flops: int) -> Work:
    """Return an attention workload that counts FLOPs for prefill, and bytes read for decode.

    `token_bytes` is the size of one cached token, and `pair_flops` is the cost of one query-key pair.
    """
    calls, pairs = [build(make) for _ in range(REPEATS)], sum(sum(span) + len(span) for span in make.spans)
    if len(make.spans[0]) > 1:
        return Work(calls, pairs * pair_flops, "flops")
    return Work(calls, pairs * token_bytes, "bytes")


def delta_rule(make: Inputs, heads: int = 32 // SHRINK) -> Work:
    calls = [cases.delta_rule(make, -5.0, heads) for _ in range(REPEATS)]
    if len(make.spans[0]) > 1:
        return Work(calls, 6 * PROMPT * heads * 128 * 128, "flops")
    return Work(calls, 2 * len(make.spans) * heads * 128 * 128 * 4, "bytes")


def workloads(ops: Backend) -> Iterator[tuple[str, Callable[[], Work]]]:
    """Yield each workload's name, and a function that builds it."""
    for scheme in ("none", "w8a8", "w4a16"):
        for build in (linear, fused_experts):
            for rows in (1, max(2, 32 // SHRINK), PROMPT):
                make = Inputs(ops, Numerics(scheme, None, torch.bfloat16), (), rows)
                yield f"{build.__name__} {scheme}, {rows} rows", partial(build, make)
    grouped = partial(cases.paged_attention, heads=32, key_heads=8)
    builds = {
        "attention": partial(attention, build=grouped, token_bytes=2 * 8 * 128 * 2, pair_flops=4 * 32 * 128),
        "latent attention": partial(
            attention, build=cases.latent_attention, token_bytes=576 * 2, pair_flops=2 * 16 * (576 + 512)
        ),
        "delta rule": delta_rule,
    }
    last, many = [range(CONTEXT - 1, CONTEXT)], max(2, 16 // SHRINK)
    steps = {
        "1 sequence": last,
        f"{many} sequences": last * many,
        "prefill": [range(CONTEXT - PROMPT, CONTEXT)],
    }
    for name, build in builds.items():
        for step, spans in steps.items():
            yield (
                f"{name}, {step}",
                partial(build, Inputs(ops, Numerics("none", None, torch.bfloat16), spans, 0)),
            )


def rate(ops: Backend, work: Work, as_graph: bool = True) -> float:
    """Return the workload's median rate, in bytes or FLOPs per second."""

    def run() -> None:
        for call in work.calls:
            call()

    replay, seconds = ops.capture_graph(run) if as_graph else run, []
    while len(seconds) < REPEATS or sum(seconds) < 0.3 / SHRINK:
        start = time.perf_counter()
        replay()
        if ops.accelerator:
            ops.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    return work.amount * len(work.calls) / statistics.median(seconds)


def time_kernels(ops: Backend, only: str) -> None:
    side = 8192 // SHRINK
    source, square = torch.ones(4 * side, side, device=ops.device), torch.randn(side, side, device=ops.device)
    square = square.bfloat16()
    limits = {
        "bytes": rate(ops, Work([source.clone] * REPEATS, 2 * source.nbytes, "bytes"), as_graph=False),
        "flops": rate(ops, Work([lambda: square @ square] * REPEATS, 2 * side**3, "flops"), as_graph=False),
    }
    print("Limits, in G/s:", ", ".join(f"{name} {value / 1e9:,.0f}" for name, value in limits.items()))
    for name, build in workloads(ops):
        if only in name:
            work = build()
            speed = rate(ops, work)
            print(f"{name:32} {speed / 1e9:10,.0f} G/s {speed / limits[work.limit]:5.0%} of {work.limit}")


def compare_with_transformers(ops: Backend, model: str, quantization: str, tokens: int, rounds: int) -> None:
    """Print one client's prefill and decode speeds, on Daybreak and on transformers.

    Transformers runs in bfloat16, and is timed with no server around it.
    """
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(ops.device)
    network.generation_config.eos_token_id = None
    flags = ["--quantization", quantization, "--max-model-len", tokens + NEW_TOKENS]
    if accelerator := ops.accelerator:
        network.register_forward_hook(lambda *_: accelerator.synchronize())
        flags += ["--device", "cuda", "--gpu-memory-utilization", 0.6]
    else:
        flags += ["--backend", "triton"]
    with Mesh(model, *flags, echo=False) as mesh, ops.device:
        prompts = [random.choices(range(256), k=tokens) for _ in range(rounds + 1)]
        _compiling, *pairs = [
            (
                timed(mesh.http, prompt=prompt, max_tokens=NEW_TOKENS, ignore_eos=True),
                timed_in_transformers(network, prompt),
            )
            for prompt in prompts
        ]
        print(
            "Fallbacks:", sorted({name for s in mesh.services() for name in s.get("fallbacks", [])}) or "none"
        )
    for name, speed in (("prefill", lambda t: tokens / t.first_token), ("decode", lambda t: t.decode_rate)):
        ours, theirs = (statistics.median(map(speed, side)) for side in zip(*pairs, strict=True))
        print(
            f"{name:8} {ours:9,.1f} tokens a second; transformers {theirs:9,.1f}; ratio {ours / theirs:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("kernels").add_argument("--only", default="", help="cases whose names contain this")
    model = commands.add_parser("model")
    model.add_argument("model", nargs="?", default=GRANITE)
    model.add_argument("--quantization", default="none")
    model.add_argument("--tokens", type=int, default=2048)
    model.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    try:
        ops = open_backend(Settings(backend="triton"))
    except SetupError as error:
        raise SystemExit(str(error)) from None
    print(f"Measuring {ops}, with torch {torch.__version__}")
    if args.command == "kernels":
        time_kernels(ops, args.only)
    else:
        compare_with_transformers(ops, args.model, args.quantization, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
