"""Measures how much running streams feel a gigabyte of KV that arrives at their worker, and its rate.

    python -m benchmarks.kv_cache.interference [--ranks 1,2] [--rounds 3] [--streams 32]
        [-- FLAGS OF daybreak serve]

The real mesh runs over simulated cards, whose steps take 10 ms (see `testkit.simulated_card`). In each round,
streams first decode undisturbed. Then a prompt with 1 GiB of KV is prefilled, in a few steps, and transferred
to their decode worker. A gap is the time between two of a stream's tokens at the client, and the gaps of all
rounds are pooled. The rate is the median over the rounds, from sending the prompt until its second token.

Both workers, their ranks, the gateway and the client share this host's cores, so with few cores the gaps also
show their competition for them. The host stages, checksums and sends every byte. It needs about 5 GB of
memory.
"""

import argparse
import asyncio
import gc
import random
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.host.client import STREAMED, TIMEOUT_SECONDS, Arrivals, post
from testkit.checkpoints.minimal import FIRST_WORD, write_minimal_llama
from testkit.simulated_card.mesh import SimulatedMesh

VOCAB_SIZE, LAYERS, HEADS, HEAD_SIZE = 512, 16, 4, 128
TOKEN_BYTES = 4 * LAYERS * HEADS * HEAD_SIZE
KV_BYTES = 1 << 30
PROMPT_TOKENS = KV_BYTES // TOKEN_BYTES
STREAM_TOKENS = 1000  # The pool has room for this many of each stream, which is ten seconds.
QUIET_SECONDS = 2.0


@dataclass
class Samples:
    """Collects the rounds' measurements, in seconds."""

    quiet_gaps: list[float] = field(default_factory=list)
    busy_gaps: list[float] = field(default_factory=list)
    transfers: list[float] = field(default_factory=list)

    HEADING = "| Ranks | p99 gap alone, ms | During the transfer | Longest | GB/s |\n|---|---|---|---|---|"

    def row(self, ranks: int) -> str:
        quiet, busy = (1e3 * np.percentile(gaps, 99) for gaps in (self.quiet_gaps, self.busy_gaps))
        rate = KV_BYTES / statistics.median(self.transfers) / 1e9
        return f"| {ranks} | {quiet:.1f} | {busy:.1f} | {1e3 * max(self.busy_gaps):.1f} | {rate:.2f} |"


def request(prompt_tokens: int, max_tokens: int) -> dict[str, object]:
    prompt = random.choices(range(FIRST_WORD, VOCAB_SIZE), k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}


async def run_round(url: str, streams: int, samples: Samples) -> None:
    arrivals, long_prompt = Arrivals(), request(PROMPT_TOKENS, 2)
    async with asyncio.TaskGroup() as group, asyncio.timeout(TIMEOUT_SECONDS):
        clients = [
            group.create_task(
                post(url, "/v1/completions", request(16, STREAM_TOKENS) | STREAMED, arrivals.listener())
            )
            for _ in range(streams)
        ]
        while arrivals.decoding < streams:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        arrivals.reset()
        await asyncio.sleep(QUIET_SECONDS)
        samples.quiet_gaps += arrivals.gaps
        arrivals.reset()
        start = time.monotonic()
        await post(url, "/v1/completions", long_prompt)
        samples.transfers.append(time.monotonic() - start)
        samples.busy_gaps += arrivals.gaps
        if any(client.done() for client in clients):
            raise RuntimeError("The streams ended before the transfer did. Is this host overloaded?")
        for client in clients:
            client.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=lambda text: list(map(int, text.split(","))), default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    pool_bytes = KV_BYTES + (args.streams + 1) * STREAM_TOKENS * TOKEN_BYTES
    gc.freeze()  # A full collection in the client would show as a gap in every stream.
    print(Samples.HEADING)
    with tempfile.TemporaryDirectory() as folder:
        model = write_minimal_llama(Path(folder), VOCAB_SIZE, PROMPT_TOKENS + 32, LAYERS, HEADS, HEAD_SIZE)
        for ranks in args.ranks:
            flags = ("--route", "split", "--tensor-parallel-size", ranks, "--max-num-seqs", args.streams + 1)
            with SimulatedMesh(
                model, *flags, *args.flags, kv_cache_bytes=pool_bytes // ranks, echo=False
            ) as mesh:
                samples = Samples()
                for _ in range(args.rounds):
                    uvloop.run(run_round(mesh.url, args.streams, samples))
                    mesh.wait_until_idle()
                if mesh.total("kv_bytes_received", "decode") < args.rounds * KV_BYTES:
                    raise RuntimeError("The decode worker computed some of the KV instead of receiving it.")
            print(samples.row(ranks), flush=True)


if __name__ == "__main__":
    main()
