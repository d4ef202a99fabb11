"""Measures the overhead of tracing, JSON logs and metric scrapes.

    python -m benchmarks.serving.monitoring [MODEL] [--rounds 10]

Three meshes get each round in a random order: one without spans (OTEL_SDK_DISABLED), one with the defaults,
and one that exports every trace, logs JSON and is scraped every second. Counters cannot be turned off, so all
three include them. A round is 16 requests from 8 clients, each with 16 prompt and 16 new tokens, since short
requests to a small model show the overhead most.

Figures are medians over the rounds. Throughput may vary more between rounds than between setups, so the
gateway's CPU time per request is the better guide. The CPU time of a scrape is the mean of 100.
"""

import argparse
import contextlib
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import timed
from testkit.collector import Collector
from testkit.mesh.processes import SMOLLM, Mesh

CLIENTS, REQUESTS, PROMPT_TOKENS, REPLY_TOKENS = 8, 16, 16, 16
SCRAPES = 100


def run_round(mesh: Mesh) -> tuple[float, float]:
    """Run one round, and return its output tokens per second and the gateway's CPU seconds per request."""

    def ask(_: int) -> int:
        prompt = random.choices(range(256), k=PROMPT_TOKENS)
        return timed(mesh.http, prompt=prompt, max_tokens=REPLY_TOKENS, ignore_eos=True).tokens

    before, start = mesh.total("cpu_seconds", "gateway"), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        rate = sum(clients.map(ask, range(REQUESTS))) / (time.perf_counter() - start)
    return rate, (mesh.total("cpu_seconds", "gateway") - before) / REQUESTS


@contextlib.contextmanager
def scraping(mesh: Mesh) -> Iterator[None]:
    """Scrape /metrics once a second during the block, which is 15 times as often as is usual."""
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(1):
            mesh.http.get("/metrics").raise_for_status()

    with ThreadPoolExecutor(1) as thread:
        scraper = thread.submit(scrape)
        try:
            yield
        finally:
            done.set()
        scraper.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    with Collector("http/protobuf") as collector, contextlib.ExitStack() as stack:
        meshes = {
            "no spans": Mesh(args.model, echo=False, OTEL_SDK_DISABLED="true"),
            "default": Mesh(args.model, echo=False),
            "everything": Mesh(args.model, "--log-format", "json", echo=False, **collector.variables),
        }
        for mesh in meshes.values():
            run_round(stack.enter_context(mesh))
        stack.enter_context(scraping(meshes["everything"]))
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in meshes}
        for _ in range(args.rounds):
            for name in random.sample(list(meshes), len(meshes)):
                results[name].append(run_round(meshes[name]))
        for name, rounds in results.items():
            ratios = [own[0] / base[0] for own, base in zip(rounds, results["no spans"], strict=True)]
            low, middle, high = statistics.quantiles(ratios, n=4)
            rate, cpu = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{name:11} {rate:.0f} tokens/s, {middle:.1%} (quartiles {low:.1%} to {high:.1%}); "
                f"gateway {1000 * cpu:.1f} ms of CPU a request"
            )
        mesh = meshes["default"]
        before = mesh.total("cpu_seconds")
        (size,) = {len(mesh.http.get("/metrics").text.splitlines()) for _ in range(SCRAPES)}
        cpu = (mesh.total("cpu_seconds") - before) / SCRAPES
        print(f"A scrape: {size} lines, {1000 * cpu:.1f} ms of CPU. Spans received: {len(collector.spans())}")


if __name__ == "__main__":
    main()
