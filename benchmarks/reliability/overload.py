"""Throughput, refusals and fairness when far more is asked than can be served. It fails if one is poor.

python -m benchmarks.reliability.overload [MODEL] [--seconds 15] [--seats 16]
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
# Of the peak throughput, of the milliseconds that any refusal takes, and of a tenant's even share.
LEAST_THROUGHPUT, SLOWEST_REFUSAL, LEAST_SHARE = 0.85, 100, 0.8


class Load:
    """Speaks HTTP by hand, since a client library would take more of the cores than the gateway does."""

    def __init__(self, mesh, keys):
        self._mesh, self._keys = mesh, keys
        self._port = int(mesh.url.rpartition(":")[2])
        self.served, self.refusals = Counter(), []
        self.misses = []

    @contextlib.asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            yield reader, writer

    async def ask(self, connection, tenant, priority=0):
        """The seconds to wait, if it was refused."""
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
            self.refusals.append(time.perf_counter() - start)
            return int(re.search(r"retry-after-ms: (\d+)", reply)[1]) / 1000
        assert reply.startswith("HTTP/1.1 200"), reply
        self.served[tenant] += 1
        return 0

    async def clients(self, count, tenant):
        """Each asks again when it is answered, or when a refusal's hint has passed."""

        async def client():
            await asyncio.sleep(random.uniform(0, WARM_UP_SECONDS / 2))
            async with self.connection() as connection:
                while True:
                    hint = await self.ask(connection, tenant)
                    await asyncio.sleep(hint * random.uniform(1, 1.5))

        await asyncio.gather(*(client() for _ in range(count)))

    async def flood(self, rate, tenant):
        """Poisson arrivals over many open connections, which heed no hint and claim to be urgent."""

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
        """Reply tokens a second."""
        gc.collect()
        gc.disable()  # This process's own pauses would count as the gateway's.
        running = asyncio.gather(*loads)
        await asyncio.sleep(WARM_UP_SECONDS)
        self.served.clear()
        self.refusals.clear()
        before, start = await self._tokens(), time.perf_counter()
        await asyncio.sleep(seconds)
        rate = (await self._tokens() - before) / (time.perf_counter() - start)
        assert not running.done(), running.exception()
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
        line = f"{name:42}{rate:5.0f} tokens/s" + (f" ({rate / peak:.0%})" if peak else "")
        if self.refusals:
            median, p99, worst = 1000 * np.percentile(self.refusals, [50, 99, 100])
            line += (
                f"; {len(self.refusals)} refusals: median {median:.1f}, p99 {p99:.0f}, worst {worst:.0f} ms"
            )
            if worst > SLOWEST_REFUSAL:
                self.misses.append(f"refusals with {name}")
        if peak and rate < LEAST_THROUGHPUT * peak:
            self.misses.append(f"throughput with {name}")
        print(line + (f"; served {dict(self.served)}" if len(self.served) > 1 else ""), flush=True)
        await asyncio.to_thread(self._mesh.wait_until_idle)
        return rate

    async def _tokens(self):
        text = (await asyncio.to_thread(self._mesh.http.get, "/metrics")).text
        return float(re.search(r"\ndaybreak_generation_tokens_total\S* (\S+)", text)[1])


async def run(load, seats, seconds):
    rates = [
        await load.measure(f"{n} clients", seconds, load.clients(n, "polite")) for n in (seats, 2 * seats)
    ]
    peak = max(rates)
    rate = OVERLOAD * peak / REPLY_TOKENS
    for name, loads in {
        f"{CONNECTIONS} clients": lambda: [load.clients(CONNECTIONS, "polite")],
        f"{rate:.0f} requests/s on {CONNECTIONS} connections": lambda: [load.flood(rate, "flood")],
        f"the same, beside a tenant of {seats} clients": lambda: [
            load.flood(rate, "flood"),
            load.clients(seats, "polite"),
        ],
    }.items():
        await load.measure(name, seconds, *loads(), peak=peak)
    if load.served["polite"] < LEAST_SHARE * load.served.total() / 2:
        load.misses.append("the other tenant's share")
    if load.misses:
        sys.exit(f"Outside the limits: {'; '.join(load.misses)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seats", type=int, default=16)
    args = parser.parse_args()
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4 * CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "keys.toml"
        keys = {name: daybreak("key", file, "--tenant", name).stdout.strip() for name in ("polite", "flood")}
        flags = ("--api-keys-file", file, "--max-num-seqs", args.seats)
        with Mesh(args.model, *flags, api_key="operator", echo=False) as mesh:
            asyncio.run(run(Load(mesh, keys), args.seats, args.seconds))


if __name__ == "__main__":
    main()
