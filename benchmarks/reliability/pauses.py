"""Measures how long streams pause when a service is killed, frozen, cut off or drained.

    python -m benchmarks.reliability.pauses [MODEL] [--rounds 1] [--only decode ...]

The mesh has two of each service, and prompts have 160 words. Each request runs undisturbed and then with a
fault, and must give the same tokens. For decode, the gateway and Redis, the pause is the longest gap between
two tokens in four streams. For prefill and vision, it is how much later the first token came.

The run fails if a pause exceeds 1 s after a kill, 5 s after a freeze or a cut, or 0.5 s during a drain.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from daybreak_core.architectures.registry import open_model
from daybreak_core.hub.source import fetch_weights
from daybreak_core.settings import Settings
from testkit.mesh.cluster import KEY, OTHER_KEY, Cluster
from testkit.mesh.processes import SMOLVLM
from testkit.mesh.traffic import random_image, words

# Each kind of fault, and the longest pause that it may cause, in seconds.
KINDS = {"kill": 1, "freeze": 5, "cut": 5, "drain": 0.5}
# The stage of a request during which each role's fault is injected.
STAGES = {
    "decode": "decode",
    "gateway": "decode",
    "redis": "decode",
    "prefill": "prefill",
    "vision": "encode",
}
STREAMS, PROMPT_WORDS, REPLY_TOKENS = 4, 160, 64


async def arrivals(client, request):
    """Stream a chat, and return its token ids and the time in seconds at which each delta arrived."""
    start, tokens, times = time.perf_counter(), [], []
    async for delta in client.chat_stream(**request):
        tokens += delta.token_ids
        times.append(time.perf_counter() - start)
    return tokens, times


def longest_gap(times):
    return max(later - earlier for earlier, later in itertools.pairwise(times))


async def measure(cluster, rng, target, kind):
    """Inject one fault, and return the pause that it caused and the undisturbed figure, in seconds.

    During decode, the figure is the longest gap between two tokens. Before decode, it is the time to first
    token, and the pause is its increase.
    """
    stage = STAGES[target]
    request = {
        "messages": words(rng, PROMPT_WORDS),
        "images": [random_image(rng, "low")] if target == "vision" else [],
        "max_tokens": REPLY_TOKENS if stage == "decode" else 2,
        "ignore_eos": True,
        "temperature": 1,
        "resumable": target in ("gateway", "redis"),
    }
    # The streams share a prompt, so that none is slowed by another's prefill.
    requests = [request | {"seed": seed} for seed in range(STREAMS if stage == "decode" else 1)]
    async with cluster.client(OTHER_KEY) as client:
        undisturbed = await asyncio.gather(*(arrivals(client, request) for request in requests))
    cluster.arm(stage)
    async with cluster.client(KEY) as client:
        streams = asyncio.gather(*(arrivals(client, request) for request in requests))
        async with cluster.fault(target, kind):
            faulted = await streams
    assert [tokens for tokens, _ in faulted] == [tokens for tokens, _ in undisturbed]
    if stage == "decode":
        return tuple(max(longest_gap(times) for _, times in run) for run in (faulted, undisturbed))
    return faulted[0][1][0] - undisturbed[0][1][0], undisturbed[0][1][0]


async def run(args):
    model, rng = open_model(Settings(model=args.model)), random.Random(0)
    fetch_weights(args.model)
    roles = {"gateway": 2, "prefill": 2, "decode": 2}
    if model.architecture.image_token_id is not None:
        roles["vision"] = 2
    too_long = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"step_seconds": 0, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 256 << 20}
        async with Cluster(model.folder, Path(folder), roles, **settings) as cluster:
            print("service  fault   pause: median  worst   undisturbed gap or first token")
            for target, kind in itertools.product(args.only or [*roles, "redis"], KINDS):
                if (target, kind) != ("redis", "drain"):
                    rounds = [await measure(cluster, rng, target, kind) for _ in range(args.rounds)]
                    pauses, usual = zip(*rounds, strict=True)
                    figures = (statistics.median(pauses), max(pauses), statistics.median(usual))
                    print(f"{target:8} {kind:12}", *(f"{figure:6.2f} s" for figure in figures), flush=True)
                    if max(pauses) > KINDS[kind]:
                        too_long.append(f"{kind} {target}")
    if too_long:
        sys.exit(f"Over the limit: {', '.join(too_long)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLVLM)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=STAGES)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
