"""Compares the speed of two OpenAI-compatible servers on the same workloads.

    python -m benchmarks.serving.race OURS_URL PEER_URL TEXT_FILE [--only prefill,decode] [--rounds 3]
        [--json OUT]

Both servers serve the same model and stay up, and they are given work in turns. Prompts are token ids of real
text, such as WikiText-2's test text. None is repeated, so neither side gains from a prefix cache except in
`followup`. Requests are greedy and streamed. The workloads are:

    prefill        prompt tokens/s   one client, 512 tokens
    long_prefill   prompt tokens/s   one client, 4,096 tokens
    decode         new tokens/s      one client, 32 in and 128 out
    serving        new tokens/s      16 clients at once, 128 in and 64 out, by the total time
    followup       requests/s        8 clients behind one cached 1,024-token prefix, 32 in and 32 out

A ratio is the median over the rounds, and above 1 means that OURS is faster. The published figures run
llama.cpp, built for the processor, as `llama-server -np 16 -c 81920 -t 2`, and ik_llama.cpp with `-rtr`.
Speculative decoding is off.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from daybreak_core.text import read_text


@dataclass(frozen=True)
class Latency:
    first_token: float
    total: float


class Endpoint:
    def __init__(self, url: str, corpus: list[int], seed: int) -> None:
        self.http = httpx.AsyncClient(base_url=url, timeout=180, trust_env=False)
        self.model = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"]
        self.corpus = corpus
        self.random = random.Random(seed)

    def fresh(self, length: int) -> list[int]:
        """Return a prompt of real text that begins with four random tokens, so that no cache holds it."""
        start = self.random.randrange(len(self.corpus) - length)
        return self.random.choices(self.corpus, k=4) + self.corpus[start : start + length - 4]

    async def complete(self, prompt: list[int], new_tokens: int) -> Latency:
        body = {
            "model": self.model, "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True,
            "temperature": 0, "stream": True, "stream_options": {"include_usage": True},
        }  # fmt: skip
        start, first, usage = time.perf_counter(), None, None
        async with self.http.stream("POST", "/v1/completions", json=body) as reply:
            reply.raise_for_status()
            async for line in reply.aiter_lines():
                if line == "data: [DONE]":
                    break
                if line.startswith("data: {"):
                    event = json.loads(line[6:])
                    usage = event.get("usage") or usage
                    if first is None and any(c.get("text") for c in event.get("choices", [])):
                        first = time.perf_counter() - start
        total = time.perf_counter() - start
        if not usage or usage["completion_tokens"] != new_tokens:
            raise RuntimeError(f"{self.http.base_url} gave {usage}, not {new_tokens} new tokens")
        return Latency(first or total, total)


async def prefill(server: Endpoint) -> float:
    """Return the prompt tokens per second for one client with 512 tokens."""
    return 512 / (await server.complete(server.fresh(512), 1)).total


async def long_prefill(server: Endpoint) -> float:
    """Return the prompt tokens per second for one client with 4,096 tokens."""
    return 4096 / (await server.complete(server.fresh(4096), 1)).total


async def decode(server: Endpoint) -> float:
    """Return the new tokens per second, after the first, for one client with 32 in and 128 out."""
    timing = await server.complete(server.fresh(32), 128)
    return 127 / (timing.total - timing.first_token)


async def serving(server: Endpoint) -> float:
    """Return the new tokens per second for 16 concurrent clients, each with 128 in and 64 out."""
    start = time.perf_counter()
    await asyncio.gather(*(server.complete(server.fresh(128), 64) for _ in range(16)))
    return 16 * 64 / (time.perf_counter() - start)


async def followup(server: Endpoint) -> float:
    """Return the requests per second for 8 concurrent clients that share a cached 1,024-token prefix."""
    prefix = server.fresh(1024)
    await server.complete(prefix + server.fresh(32), 2)
    start = time.perf_counter()
    await asyncio.gather(*(server.complete(prefix + server.fresh(32), 32) for _ in range(8)))
    return 8 / (time.perf_counter() - start)


WORKLOADS: dict[str, Callable[[Endpoint], Awaitable[float]]] = {
    work.__name__: work for work in (prefill, long_prefill, decode, serving, followup)
}


async def race(
    urls: list[str], text: str, tokenizer: str, names: list[str], rounds: int
) -> dict[str, dict[str, float]]:
    corpus = Tokenizer.from_pretrained(tokenizer).encode(text, add_special_tokens=False).ids
    seed = time.time_ns()
    servers = [Endpoint(url, corpus, seed) for url in urls]
    for server in servers:
        await server.complete(server.fresh(64), 8)
    results = {}
    for name in names:
        pairs = [[await WORKLOADS[name](server) for server in servers] for _ in range(rounds)]
        ours, peer = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratio = statistics.median(a / b for a, b in pairs)
        results[name] = {"ours": ours, "peer": peer, "ratio": ratio}
        print(f"{name:13} ours {ours:8.2f}   peer {peer:8.2f}   ratio {ratio:.2f}", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs=2, metavar="URL")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    text = read_text(args.text, "the text")[:400_000].replace(" <unk>", "")
    results = asyncio.run(race(args.urls, text, args.tokenizer, args.only.split(","), args.rounds))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
