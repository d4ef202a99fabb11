"""Measures the CPU time that a server spends on each token and request, with a model that is nearly free.

    python -m benchmarks.host.overhead [--vocab 512] [--only greedy,short] [--rounds 1] [--json OUT]
        [--baseline COMMAND] [-- FLAGS OF daybreak serve]

An accelerator makes the model nearly free as well, so these figures bound what any card can deliver. The
model is a one-layer Llama, 64 wide, served with `--max-num-seqs 256 --threads 1`. Prompts have 16 tokens,
which is less than a block, so the decode worker computes them. The workloads are:

    greedy        256 streamed completions at once, of 256 tokens each
    sampled       the same with temperature 1 and top-p 0.95, of 128 tokens each
    short         64 clients, each with 16 streamed completions of 4 tokens, one after another
    split         as `short`, but with 100-token prompts, whose KV comes from the prefill worker
    chat          as `greedy`, but chat completions of 128 tokens
    unstreamed    as `greedy`, but of 128 tokens and not streamed
    grpc          as `greedy`, but of 128 tokens and over gRPC

CPU time is user plus system time, of the launcher and all its descendants, after a warm-up. "Tokens an event"
is 1 if every token is sent by itself, and grows when the server falls behind and merges them.

`--baseline` names another installation's command, such as `old/.venv/bin/daybreak`. The two servers then take
each workload in turns, and the report adds how many times cheaper this one is. Figures are medians over the
rounds.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shlex
import statistics
import string
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import grpc
import uvloop

from benchmarks.host.client import STREAMED, post
from benchmarks.servers import CpuMeter, stop_on_sigterm
from daybreak.v1.inference_pb2 import GenerateRequest, GenerateResponse
from testkit.checkpoints.minimal import FIRST_WORD, write_minimal_llama
from testkit.mesh.processes import COMMAND, Mesh

FLAGS = ("--device", "cpu", "--max-num-seqs", 256, "--threads", 1)

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    """Describes `clients` concurrent clients, each of which sends `requests` requests for `tokens` tokens."""

    clients: int
    requests: int
    tokens: int
    interface: Literal["completions", "chat", "unstreamed", "grpc"] = "completions"
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})
    prompt_tokens: int = 16


WORKLOADS = {
    "greedy": Workload(256, 1, 256),
    "sampled": Workload(256, 1, 128, sampling={"temperature": 1, "top_p": 0.95}),
    "short": Workload(64, 16, 4),
    "split": Workload(64, 16, 4, prompt_tokens=100),
    "chat": Workload(256, 1, 128, "chat"),
    "unstreamed": Workload(256, 1, 128, "unstreamed"),
    "grpc": Workload(256, 1, 128, "grpc"),
}
COLUMNS = {
    "tokens_per_second": "Tokens/s",
    "us_per_token": "µs a token",
    "busiest_process_us_per_token": "Busiest process",
    "ms_per_request": "ms a request",
    "tokens_per_event": "Tokens an event",
}


async def ask(mesh: Mesh, channel: grpc.aio.Channel, workload: Workload) -> int:
    """Send one request of the workload, and return the number of messages in which its reply came."""
    options: dict[str, Any] = {"max_tokens": workload.tokens, "ignore_eos": True, **workload.sampling}
    prompt = random.choices(range(FIRST_WORD, 2 * FIRST_WORD), k=workload.prompt_tokens)
    match workload.interface:
        case "completions":
            return await post(mesh.url, "/v1/completions", {"prompt": prompt, **options, **STREAMED})
        case "unstreamed":
            await post(mesh.url, "/v1/completions", {"prompt": prompt, **options})
            return 1
        case "chat":
            # Each letter is a token, and the chat template adds three.
            text = "".join(random.choices(string.ascii_letters, k=workload.prompt_tokens - 3))
            messages = [{"role": "user", "content": text}]
            return await post(mesh.url, "/v1/chat/completions", {"messages": messages, **options, **STREAMED})
        case "grpc":
            generate = channel.unary_stream("/daybreak.v1.Inference/Generate")  # It parses no message.
            request = GenerateRequest(prompt_token_ids=prompt, **options).SerializeToString()
            replies = [reply async for reply in generate(request)]
            if (last := GenerateResponse.FromString(replies[-1])).usage.completion_tokens != workload.tokens:
                raise RuntimeError(f"The reply is not whole. It ends with {last}")
            return len(replies)


async def measure(mesh: Mesh, workload: Workload) -> Figures:
    """Run the workload once, and return the figures of COLUMNS, then each process's µs for a token."""
    async with grpc.aio.insecure_channel(mesh.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:

        async def client() -> int:
            return sum([await ask(mesh, channel, workload) for _ in range(workload.requests)])

        meter, start = CpuMeter(mesh), time.perf_counter()
        events = sum(await asyncio.gather(*(client() for _ in range(workload.clients))))
        seconds, spent = time.perf_counter() - start, meter.seconds()
    requests = workload.clients * workload.requests
    tokens = requests * workload.tokens
    return {
        "tokens_per_second": tokens / seconds,
        "us_per_token": 1e6 * sum(spent.values()) / tokens,
        "busiest_process_us_per_token": 1e6 * max(spent.values()) / tokens,
        "ms_per_request": 1e3 * sum(spent.values()) / requests,
        "tokens_per_event": tokens / events,
    } | {name: 1e6 * own / tokens for name, own in spent.items()}


async def compare(meshes: dict[str, Mesh], names: list[str], rounds: int) -> dict[str, dict[str, Figures]]:
    """Run the named workloads on each server, print a table, and return figures by workload and server."""
    for mesh in meshes.values():
        await measure(mesh, WORKLOADS["greedy"])  # Warm up.
    print("| Workload | Server |", " | ".join(COLUMNS.values()), "| µs a token, by process |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    results = {}
    for name in names:
        runs = [
            {server: await measure(mesh, WORKLOADS[name]) for server, mesh in meshes.items()}
            for _ in range(rounds)
        ]
        rows = results[name] = {
            server: {key: statistics.median(run[server][key] for run in runs) for key in runs[0][server]}
            for server in meshes
        }
        for server, row in rows.items():
            cells = (
                f"{row[key]:,.{0 if row[key] >= 100 else 1 if row[key] >= 10 else 2}f}" for key in COLUMNS
            )
            split = (
                f"{key} {value:.1f}" for key, value in row.items() if key not in COLUMNS and value >= 0.05
            )
            print(f"| `{name}` | {server} |", " | ".join(cells), "|", ", ".join(split), "|", flush=True)
        if "baseline" in rows:
            costs = ("us_per_token", "busiest_process_us_per_token", "ms_per_request")
            ratios = (f"{rows['baseline'][key] / rows['this'][key]:.1f}x" for key in costs)
            print(f"| `{name}` | cheaper by | |", " | ".join(ratios), "| | |", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vocab", type=int, default=512, help="At least 512. Qwen's is 151936.")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--baseline", metavar="COMMAND")
    parser.add_argument("--json", type=Path)
    parser.add_argument("flags", nargs="*", help="For this installation's server, and not the baseline's.")
    args = parser.parse_args()
    stop_on_sigterm()
    if unknown := set(args.only) - set(WORKLOADS):
        parser.error(f"There is no workload {min(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    if args.vocab < 2 * FIRST_WORD:
        parser.error(f"--vocab must be at least {2 * FIRST_WORD}, because the prompts use that many tokens.")
    servers = {"this": (COMMAND, args.flags)}
    if args.baseline:
        program, *arguments = shlex.split(args.baseline)
        # The server runs in a folder of its own.
        servers["baseline"] = ([Path(program).absolute() if "/" in program else program, *arguments], [])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = write_minimal_llama(Path(folder, "model"), args.vocab)
        meshes = {
            name: stack.enter_context(
                Mesh(model, *FLAGS, "--cache-dir", Path(folder, name), *flags, command=command, echo=False)
            )
            for name, (command, flags) in servers.items()
        }
        results = uvloop.run(compare(meshes, args.only, args.rounds))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
