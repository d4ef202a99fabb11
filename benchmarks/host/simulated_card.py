"""Measures how busy the real mesh keeps a simulated card, whose steps take 10 ms and do not use the host.

    python -m benchmarks.host.simulated_card [--only 128,two-ranks] [--seconds 5] [--json OUT]
        [-- FLAGS OF daybreak serve]

The mesh has a gateway, Redis, a prefill worker and a decode worker, and each worker has a card of its own.
`testkit.simulated_card` says what is simulated. Clients stream completions with temperature 1 and top-p 0.95
from a vocabulary of 151,936 tokens. The cases are:

    128, 256, 1024    that many streams, with 100-token prompts, none of which ends
    turnover          128 clients whose replies end after 128 to 384 tokens, and are followed by a new request
    long              128 streams with contexts of 100,000 tokens
    two-ranks         128 streams, with `--tensor-parallel-size 2`
    two-gateways      1,024 streams, with `--api-server-count 2`
    no-async          128 streams, with `--no-async-scheduling`, as a control

The long prompts differ only in their last 100 tokens, so that one prefill serves all. Each still has a page
table of its full length.

The measurement begins a second after every client has its second token. "Busy" is the share of the time in
which the decode worker's card runs a step. A busy card may still run half-empty batches, so "Batch" is the
mean number of sequences in a step, with any padding. If the clients receive fewer tokens a second than the
card samples, beyond that padding, the gateway is falling behind. "Gap" is the time between two arrivals of a
stream's tokens at the client. CPU use is in percent of one core, and the client shares the server's cores.
"""

import argparse
import asyncio
import gc
import itertools
import json
import random
import resource
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.host.client import STREAMED, Arrivals, post
from benchmarks.servers import CpuMeter, stop_on_sigterm
from testkit.checkpoints.minimal import FIRST_WORD, write_minimal_llama
from testkit.simulated_card.mesh import STEP_SECONDS, SimulatedMesh
from testkit.simulated_card.timeline import Utilization

VOCAB_SIZE, MAX_MODEL_LEN = 151_936, 131_072
OWN_PROMPT_TOKENS = 100
MAX_RAMP_SECONDS, SETTLE_SECONDS = 60, 1.0
SAMPLING = {"temperature": 1, "top_p": 0.95, "ignore_eos": True}


@dataclass(frozen=True)
class Case:
    """Describes the clients of one measurement, and the flags of the mesh that serves them."""

    streams: int
    flags: tuple[object, ...] = ()
    prompt_tokens: int = OWN_PROMPT_TOKENS
    reply_tokens: range = range(30_000, 30_001)  # By default, a reply outlasts five minutes.


CASES = {
    "128": Case(128),
    "256": Case(256),
    "1024": Case(1024),
    "turnover": Case(128, reply_tokens=range(128, 385)),
    "long": Case(128, prompt_tokens=100_000),
    "two-ranks": Case(128, ("--tensor-parallel-size", 2)),
    "two-gateways": Case(1024, ("--api-server-count", 2)),
    "no-async": Case(128, ("--no-async-scheduling",)),
}


@dataclass(frozen=True)
class Result:
    """Holds the figures of one case. Times are in milliseconds."""

    busy_share: float
    longest_idle: float
    batch: float
    card_tokens_per_second: float
    tokens_per_second: float
    median_gap: float
    p99_gap: float
    longest_gap: float
    cpu_shares: dict[str, float]

    HEADING = (
        "| Case | Busy | Longest idle, ms | Batch | Tokens/s: card, clients | Gap: median, p99, longest, ms "
        "| CPU, % |\n"
        "|---|---|---|---|---|---|---|"
    )

    def row(self, name: str) -> str:
        cpu = ", ".join(
            f"{key} {100 * share:.0f}" for key, share in self.cpu_shares.items() if share >= 0.005
        )
        gaps = f"{self.median_gap:.1f}, {self.p99_gap:.1f}, {self.longest_gap:.1f}"
        card = f"{self.busy_share:.1%} | {self.longest_idle:.1f} | {self.batch:.0f}"
        rates = f"{self.card_tokens_per_second:,.0f}, {self.tokens_per_second:,.0f}"
        return f"| `{name}` | {card} | {rates} | {gaps} | {cpu} |"


def write_model(folder: Path) -> Path:
    """Write the model of all cases. A token's KV takes 64 bytes, which two ranks can divide."""
    return write_minimal_llama(folder, VOCAB_SIZE, MAX_MODEL_LEN, heads=2, head_size=8)


def start_mesh(model: Path, max_streams: int, *flags: object) -> SimulatedMesh:
    """Return a mesh that runs `max_streams` streams at once, and has KV for two minutes of their tokens."""
    limits = ("--max-num-seqs", max_streams, "--max-queued-requests", max_streams)
    kv_cache_bytes = 64 * (2 * MAX_MODEL_LEN + max_streams * round(120 / STEP_SECONDS))
    return SimulatedMesh(model, *limits, *flags, kv_cache_bytes=kv_cache_bytes, echo=False)


async def measure(mesh: SimulatedMesh, case: Case, seconds: float) -> Result:
    """Start the case's clients, measure for `seconds` once all are streaming, and cancel their requests."""
    (worker,), arrivals = mesh.services("decode"), Arrivals()
    words = range(FIRST_WORD, VOCAB_SIZE)
    prefix = random.choices(words, k=case.prompt_tokens - OWN_PROMPT_TOKENS)

    async def complete(max_tokens: int, listener: Arrivals) -> None:
        prompt = prefix + random.choices(words, k=OWN_PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": max_tokens, **SAMPLING, **STREAMED}
        await post(mesh.url, "/v1/completions", body, listener.listener())

    async def client() -> None:
        # The first reply is cut at random, so that replies end at a steady rate from the start.
        lengths = case.reply_tokens
        await complete(random.randrange(2, lengths.stop) if len(lengths) > 1 else lengths.start, arrivals)
        while True:
            await complete(random.choice(lengths), arrivals)

    await complete(2, Arrivals())  # Both workers now have the prefix.
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(client()) for _ in range(case.streams)]
        deadline = time.monotonic() + MAX_RAMP_SECONDS
        while arrivals.decoding < case.streams:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Only {arrivals.decoding} streams were decoding after {MAX_RAMP_SECONDS} s."
                )
            await asyncio.sleep(0.05)
        await asyncio.sleep(SETTLE_SECONDS)
        meter = CpuMeter(mesh)
        await asyncio.sleep(5 * STEP_SECONDS)  # Listing the processes has stalled this client.
        meter.reset()
        arrivals.reset()
        start, own_start = time.monotonic(), time.process_time()
        await asyncio.sleep(seconds)
        end, tokens, gaps = time.monotonic(), arrivals.tokens, arrivals.gaps[:]
        spent = meter.seconds() | {"client": time.process_time() - own_start}
        for task in clients:
            task.cancel()
    card, seconds = Utilization.of(mesh.steps(worker["pid"]), start, end), end - start
    return Result(
        card.busy_share,
        1e3 * card.longest_idle,
        card.mean_sequences,
        card.mean_sequences * card.busy_share / STEP_SECONDS,
        tokens / seconds,
        *(1e3 * np.percentile(gaps, [50, 99, 100])).tolist(),
        {name: own / seconds for name, own in spent.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(CASES))
    parser.add_argument("--seconds", type=float, default=5, help="The length of each measurement, up to 45.")
    parser.add_argument("--json", type=Path)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    stop_on_sigterm()
    if unknown := set(args.only) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    if not 0 < args.seconds <= 45:
        parser.error(
            "--seconds must be above 0 and at most 45, because longer streams would fill the KV cache."
        )
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    gc.freeze()  # A full collection in the client would show as a gap in every stream.
    results = {}
    print(Result.HEADING)
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        for flags, alike in itertools.groupby(args.only, lambda name: CASES[name].flags):
            cases = {name: CASES[name] for name in alike}
            with start_mesh(model, max(case.streams for case in cases.values()), *flags, *args.flags) as mesh:
                for name, case in cases.items():
                    results[name] = uvloop.run(measure(mesh, case, args.seconds))
                    print(results[name].row(name), flush=True)
                    mesh.wait_until_idle()
    if args.json:
        args.json.write_text(
            json.dumps({name: asdict(each) for name, each in results.items()}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
