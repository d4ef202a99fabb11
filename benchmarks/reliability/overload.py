"""Measures throughput, rejection latency and fairness under far more load than can be served.

    python -m benchmarks.reliability.overload [MODEL] [--seconds 15] [--max-num-seqs 16]

Each request has 32 prompt tokens and 64 new ones, and this process makes the load on the server's own host.
The peak is the better throughput of --max-num-seqs clients and of twice as many. Three overloads follow:
1,000 clients that start within 2 s and obey the retry hint; Poisson arrivals at ten times the peak rate and
priority -100, on 1,000 connections; and those arrivals beside a second tenant with --max-num-seqs clients.

Each load is measured after a warm-up of 4 s. The run fails if throughput falls below 85% of the peak, if a
rejection takes over 100 ms, or if the second tenant gets under 80% of an even share.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np

from testkit.mesh.processes import SMOLLM, Mesh, daybreak

CONNECTIONS, OVERLOAD = 1000, 10
PROMPT_TOKENS, REPLY_TOKENS = 32, 64
WARM_UP_SECONDS = 4
# The limits: a share of the peak throughput, milliseconds for any rejection, and a part of a tenant's even
# share.
MIN_THROUGHPUT, MAX_REJECTION_MS, MIN_SHARE = 0.85, 100, 0.8


class LoadGenerator:
    """Generates load over raw HTTP, since a client library would take more CPU than the gateway does."""

    def __init__(self, mesh, keys):
        self._mesh, self._keys = mesh, keys
        self._port = int(mesh.url.rpartition(":")[2])
        self.served, self.rejections = Counter(), []
        self.misses = []

    @contextlib.asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            yield reader, writer

    async def ask(self, connection, tenant, priority=0):
        """Send one request. Return the retry hint in seconds if it was rejected, or else 0."""
        reader, writer = connection
        prompt = random.choices(range(1000), k=PROMPT_TOKENS)
        body = json.dumps(
            {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "priority": priority}
        )
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self._keys[tenant]}\r\n"
        start = time.perf_counter()
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        reply = (await reader.readuntil(b"\r\n\r\n")).decode()
        await reader.readexactly(int(re.search(r"content-length: (\d+)", reply)[1]))
        if reply.startswith("HTTP/1.1 429"):
            self.rejections.append(time.perf_counter() - start)
            return int(re.search(r"retry-after-ms: (\d+)", reply)[1]) / 1000
        assert reply.startswith("HTTP/1.1 200"), reply
        self.served[tenant] += 1
        return 0

    async def clients(self, count, tenant):
        """Run closed-loop clients, each of which sends again after a reply or after the retry hint."""

        async def client():
            await asyncio.sleep(random.uniform(0, WARM_UP_SECONDS / 2))
            async with self.connection() as connection:
                while True:
                    hint = await self.ask(connection, tenant)
                    await asyncio.sleep(hint * random.uniform(1, 1.5))

        await asyncio.gather(*(client() for _ in range(count)))

    async def flood(self, rate, tenant):
        """Send high-priority requests as Poisson arrivals over many connections, ignoring retry hints."""

        async def ask(connection):
            await self.ask(connection, tenant, priority=-100)
            idle.append(connection)

        async with contextlib.AsyncExitStack() as stack:
            idle = deque([await stack.enter_async_context(self.connection()) for _ in range(CONNECTIONS)])
            async with asyncio.TaskGroup() as tasks:
                due = time.perf_counter()
                while True:
                    due += random.expovariate(rate)
                    await asyncio.sleep(due - time.perf_counter())
                    tasks.create_task(ask(idle.popleft()))

    async def measure(self, name, seconds, *loads, peak=None):
        """Run the loads together, print their figures, and return the output tokens per second."""
        gc.collect()
        gc.disable()  # This process's own pauses would count as the gateway's.
        running = asyncio.gather(*loads)
        await asyncio.sleep(WARM_UP_SECONDS)
        self.served.clear()
        self.rejections.clear()
        before, start = await self._tokens(), time.perf_counter()
        await asyncio.sleep(seconds)
        rate = (await self._tokens() - before) / (time.perf_counter() - start)
        assert not running.done(), running.exception()
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        line = f"{name:42}{rate:5.0f} tokens/s" + (f" ({rate / peak:.0%})" if peak else "")
        if self.rejections:
            median, p99, worst = 1000 * np.percentile(self.rejections, [50, 99, 100])
            line += (
                f"; {len(self.rejections)} rejections: "
                f"median {median:.1f}, p99 {p99:.0f}, worst {worst:.0f} ms"
            )
            if worst > MAX_REJECTION_MS:
                self.misses.append(f"rejections with {name}")
        if peak and rate < MIN_THROUGHPUT * peak:
            self.misses.append(f"throughput with {name}")
        print(line + (f"; served {dict(self.served)}" if len(self.served) > 1 else ""), flush=True)
        await asyncio.to_thread(self._mesh.wait_until_idle)
        return rate

    async def _tokens(self):
        text = (await asyncio.to_thread(self._mesh.http.get, "/metrics")).text
        return float(re.search(r"\ndaybreak_generation_tokens_total\S* (\S+)", text)[1])


async def run(load, max_num_seqs, seconds):
    rates = [
        await load.measure(f"{n} clients", seconds, load.clients(n, "polite"))
        for n in (max_num_seqs, 2 * max_num_seqs)
    ]
    peak = max(rates)
    rate = OVERLOAD * peak / REPLY_TOKENS
    for name, loads in {
        f"{CONNECTIONS} clients": lambda: [load.clients(CONNECTIONS, "polite")],
        f"{rate:.0f} requests/s on {CONNECTIONS} connections": lambda: [load.flood(rate, "flood")],
        f"the same, beside a tenant of {max_num_seqs} clients": lambda: [
            load.flood(rate, "flood"),
            load.clients(max_num_seqs, "polite"),
        ],
    }.items():
        await load.measure(name, seconds, *loads(), peak=peak)
    if load.served["polite"] < MIN_SHARE * load.served.total() / 2:
        load.misses.append("the other tenant's share")
    if load.misses:
        sys.exit(f"Outside the limits: {'; '.join(load.misses)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--max-num-seqs", type=int, default=16)
    args = parser.parse_args()
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4 * CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "keys.toml"
        keys = {name: daybreak("key", file, "--tenant", name).stdout.strip() for name in ("polite", "flood")}
        flags = ("--api-keys-file", file, "--max-num-seqs", args.max_num_seqs)
        with Mesh(args.model, *flags, api_key="operator", echo=False) as mesh:
            asyncio.run(run(LoadGenerator(mesh, keys), args.max_num_seqs, args.seconds))


if __name__ == "__main__":
    main()
