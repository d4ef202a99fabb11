"""Race two OpenAI-compatible servers on the same work, in turns, and print the ratios.

    python -m benchmarks.serving.race OURS_URL PEER_URL TEXT_FILE [--only prefill,decode] [--rounds 3]
        [--json OUT]

Both servers serve the same model and stay up; only one is given work at a time. Prompts are
token ids of real text, never repeated, so neither side gains from a cache except in `followup`.
A ratio above 1 means that OURS is faster.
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


@dataclass(frozen=True)
class Timing:
    first_token: float
    total: float


class Server:
    def __init__(self, url: str, corpus: list[int], seed: int) -> None:
        self.http = httpx.AsyncClient(base_url=url, timeout=180, trust_env=False)
        self.model = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"]
        self.corpus = corpus
        self.random = random.Random(seed)

    def fresh(self, length: int) -> list[int]:
        start = self.random.randrange(len(self.corpus) - length)
        return self.random.choices(self.corpus, k=4) + self.corpus[start : start + length - 4]

    async def complete(self, prompt: list[int], new_tokens: int) -> Timing:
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
        return Timing(first or total, total)


async def prefill(server: Server) -> float:
    """Prompt tokens a second: one client, 512 tokens."""
    return 512 / (await server.complete(server.fresh(512), 1)).total


async def long_prefill(server: Server) -> float:
    """Prompt tokens a second: one client, 4,096 tokens."""
    return 4096 / (await server.complete(server.fresh(4096), 1)).total


async def decode(server: Server) -> float:
    """New tokens a second after the first: one client, 32 in, 128 out."""
    timing = await server.complete(server.fresh(32), 128)
    return 127 / (timing.total - timing.first_token)


async def serving(server: Server) -> float:
    """New tokens a second: 16 clients at once, 128 in, 64 out each."""
    start = time.perf_counter()
    await asyncio.gather(*(server.complete(server.fresh(128), 64) for _ in range(16)))
    return 16 * 64 / (time.perf_counter() - start)


async def followup(server: Server) -> float:
    """Requests a second: 8 clients at once behind one known 1,024-token prefix, 32 in, 32 out."""
    prefix = server.fresh(1024)
    await server.complete(prefix + server.fresh(32), 2)
    start = time.perf_counter()
    await asyncio.gather(*(server.complete(prefix + server.fresh(32), 32) for _ in range(8)))
    return 8 / (time.perf_counter() - start)


WORKLOADS: dict[str, Callable[[Server], Awaitable[float]]] = {
    work.__name__: work for work in (prefill, long_prefill, decode, serving, followup)
}


async def race(
    urls: list[str], text: str, tokenizer: str, names: list[str], rounds: int
) -> dict[str, dict[str, float]]:
    corpus = Tokenizer.from_pretrained(tokenizer).encode(text, add_special_tokens=False).ids
    seed = time.time_ns()
    servers = [Server(url, corpus, seed) for url in urls]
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
    text = args.text.read_text()[:400_000].replace(" <unk>", "")
    results = asyncio.run(race(args.urls, text, args.tokenizer, args.only.split(","), args.rounds))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
