"""Runs mixed traffic for a long time, and fails if a resource leaks.

    python -m benchmarks.reliability.soak [--model MODEL] [--minutes 20] [--rate 4]
        [-- FLAGS OF daybreak serve]

Requests arrive at random, now and then many at once, and include cancellations, resumed streams, missed
deadlines and invalid ones. Without --model, the server runs a tiny random hybrid model that takes images. Its
workers schedule a step ahead, as they do on an accelerator.

The mesh's memory, threads and file descriptors, and Redis's keys and memory are sampled 60 times. Caches fill
in the first third of the run, so the last third's median is compared with the middle third's: memory may grow
by 2%, threads and descriptors by 8, and Redis by a quarter.

A small object that each request leaves behind would not show in memory. So each process also counts its
Python objects, half-way and at the end. No type may gain more than 50 objects, plus one for every 20
requests in between.

The run also fails on a failed request, a restart, a traceback, a request, KV block or stream that is still
held at the end, or a decode worker that can then no longer run a full batch.
"""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import redis

import daybreak
from benchmarks.servers import named_processes, processes, stop_on_sigterm
from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.key_file import hash_key
from daybreak_core.tasks import first_of
from testkit.census import Census
from testkit.checkpoints import write_checkpoint
from testkit.mesh.processes import Mesh
from testkit.mesh.traffic import random_image, random_request

SAMPLES, RESUME_SECONDS, FULL_BATCH_SECONDS = 60, 10, 60
BURST_SHARE, BURST_REQUESTS = 0.02, 24  # The share of arrivals that are bursts, and the requests in each.
SPARE_OBJECTS, MAX_OBJECTS_PER_REQUEST = 50, 1 / 20
KEYS = f"""version = 1
[[keys]]
sha256 = "{hash_key(b"metered")}"
tenant = "metered"
[tenants.metered]
requests_per_minute = 60
tokens_per_minute = 30000
"""
# How far the last third's median may exceed the middle third's, as a factor and then an added constant.
MAX_GROWTH = {
    "memory MB": (1.02, 0),
    "threads": (1, 8),
    "descriptors": (1, 8),
    "Redis keys": (1.25, 4),
    "Redis MB": (1.25, 0),
}


class SoakTraffic:
    """Sends the soak test's requests. `one` picks one of the other public methods at random."""

    def __init__(self, http, client, takes_images):
        self._http, self._client = http, client
        self._rng = random.Random(0)
        self._images = [random_image(self._rng, "low") for _ in range(32 * takes_images)]
        self.outcomes = Counter()

    async def one(self, number):
        request = random_request(self._rng, number)
        request["images"] = self._rng.sample(self._images, 1) if request["images"] and self._images else []
        way = self._rng.choice((self.whole, self.cancelled, self.rest, self.resumed, self.late, self.invalid))
        try:
            await way(request)
            self.outcomes[way.__name__] += 1
        except Exception as error:
            print(f"{way.__name__} failed: {error!r}")
            self.outcomes["failed"] += 1

    async def whole(self, request):
        reply = await self._client.chat(**request)
        assert reply.usage.completion_tokens == request["n"] * request["max_tokens"]

    async def cancelled(self, request):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._client.chat(**request), self._rng.uniform(0, 0.05))

    async def rest(self, request):
        body = _body(request) | {"stream": request["resumable"]}
        response = await self._http.post(
            "/v1/chat/completions", json=body, headers={"authorization": "Bearer metered"}
        )
        assert response.status_code in (200, 429), response.text

    async def resumed(self, request):
        body = _body(request) | {"stream": True, "resumable": True}
        async with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = []
            async for line in response.aiter_lines():
                lines.append(line)
                if line.startswith("id: "):
                    break
        name, event_id = json.loads(lines[-2].removeprefix("data: "))["id"], lines[-1].removeprefix("id: ")
        rest = await self._http.get(f"/v1/streams/{name}", headers={"last-event-id": event_id})
        assert rest.text.count('"finish_reason":"length"') == request["n"], rest.text[-300:]

    async def late(self, request):
        body = _body(request) | {"resumable": False, "timeout": self._rng.uniform(0.001, 0.05)}
        assert (await self._http.post("/v1/chat/completions", json=body)).status_code in (200, 408)

    async def invalid(self, request):
        with contextlib.suppress(daybreak.InvalidRequestError):
            await self._client.chat(**request | {"images": [daybreak.Image(b"no image")]})
            raise AssertionError("It was served.")


def _body(request):
    urls = ("data:image/png;base64," + base64.b64encode(image.source).decode() for image in request["images"])
    content = [*({"image_url": {"url": url, "detail": "low"}} for url in urls), request["messages"]]
    shared = {name: value for name, value in request.items() if name not in ("images", "prompt_logprobs")}
    if output_format := shared.pop("output_format", None):
        shared["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "list", "schema": output_format["json_schema"]},
        }
    return shared | {"messages": [{"role": "user", "content": content}], "logprobs": True}


def memory_bytes(process):
    """Return a process's resident memory, with shared memory but without mapped files."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", status, re.MULTILINE)))


def sample(members, store):
    memory, threads = sum(map(memory_bytes, members)), sum(process.num_threads() for process in members)
    descriptors = sum(process.num_fds() for process in members)
    figures = (memory / 1e6, threads, descriptors, store.dbsize(), store.info("memory")["used_memory"] / 1e6)
    return dict(zip(MAX_GROWTH, figures, strict=True))


class Soak:
    """Sends the traffic to a mesh that started with `census.variables`, and judges what is left behind."""

    def __init__(self, mesh, store, census):
        self._mesh, self._store, self._census = mesh, store, census
        self._pids = {entry["pid"] for entry in mesh.services()}
        self._members, self._samples = processes(mesh), []
        self._counted = {
            name: each.pid for name, each in named_processes(mesh).items() if "redis" not in name
        }

    async def run(self, seconds, rate):
        """Run the traffic, and return each line of the report with whether that check passed."""
        mesh, headers = self._mesh, {"authorization": "Bearer operator"}
        async with (
            httpx.AsyncClient(base_url=mesh.url, headers=headers, trust_env=False, timeout=300) as http,
            daybreak.AsyncClient(mesh.grpc_address, api_key="operator", timeout=300) as client,
        ):
            traffic, numbers = SoakTraffic(http, client, bool(mesh.services("vision"))), itertools.count()
            halves = []
            for _ in range(2):
                await self._send_half(traffic, numbers, seconds / 2, rate)
                await asyncio.sleep(RESUME_SECONDS + 3)  # Abandoned resumable streams expire.
                halves.append(
                    (await asyncio.to_thread(self._census.take, self._counted), traffic.outcomes.total())
                )
            (objects_before, requests_before), (objects, requests) = halves
            return [
                (f"requests: {dict(traffic.outcomes)}", not traffic.outcomes["failed"]),
                *self._growth(),
                object_growth(objects - objects_before, requests - requests_before),
                *self._at_rest(),
                await self._full_batch(client),
                self._faults(),
            ]

    async def _send_half(self, traffic, numbers, seconds, rate):
        """Send requests for `seconds`, take half of the samples meanwhile, and wait for the replies."""
        start = time.monotonic()
        arrival_rate = rate / (1 + BURST_SHARE * (BURST_REQUESTS - 1))
        async with asyncio.TaskGroup() as tasks:
            for number in range(1, SAMPLES // 2 + 1):
                while time.monotonic() - start < seconds * number / (SAMPLES // 2):
                    for _ in range(BURST_REQUESTS if random.random() < BURST_SHARE else 1):
                        tasks.create_task(traffic.one(next(numbers)))
                    await asyncio.sleep(random.expovariate(arrival_rate))
                self._samples.append(sample(self._members, self._store))
                figures = (f"{name} {value:.5g}" for name, value in self._samples[-1].items())
                print(f"{len(self._samples):2}/{SAMPLES}", *figures, sep="  ", flush=True)

    def _growth(self):
        thirds = self._samples[SAMPLES // 3 : 2 * SAMPLES // 3], self._samples[2 * SAMPLES // 3 :]
        for name, (factor, constant) in MAX_GROWTH.items():
            middle, last = (statistics.median(entry[name] for entry in third) for third in thirds)
            yield (
                f"{name}: {middle:.5g} in the middle third, {last:.5g} in the last",
                last <= factor * middle + constant,
            )

    def _gateway(self):
        return self._mesh.http.get("/admin/console").raise_for_status().json()["gateway"]

    def _at_rest(self):
        gateway = self._gateway()
        held, streams = self._mesh.total("kv_blocks_held"), len(self._store.keys("*:stream:*"))
        requests = sum(self._mesh.total(name) + gateway[name] for name in ("running", "waiting"))
        requests += sum(gateway["calls"].values())
        yield (
            f"at rest: {requests} requests and {held} blocks held, {streams} streams kept",
            not (requests or held or streams),
        )

    async def _full_batch(self, client):
        """Check that no running slot, batch row or state slot has been lost, by needing all at once."""
        size = self._gateway()["max_num_seqs"]
        decoding, all_decoding = set(), asyncio.Event()

        async def stream(number):
            async for delta in client.generate_stream([number % 256], max_tokens=2000, ignore_eos=True):
                if delta.offset:  # The first token comes from the prefill worker.
                    decoding.add(number)
                if len(decoding) == size:
                    all_decoding.set()

        await first_of(all_decoding.wait(), asyncio.sleep(FULL_BATCH_SECONDS), *map(stream, range(size)))
        return f"a full batch: {len(decoding)} of {size} requests decoded at once", all_decoding.is_set()

    def _faults(self):
        restarted = len({entry["pid"] for entry in self._mesh.services()} - self._pids)
        tracebacks = self._mesh.output.count("Traceback")
        return f"{restarted} restarts, {tracebacks} tracebacks", not restarted and not tracebacks


def object_growth(gained, requests):
    """Return the report's line on the objects `gained` in `requests` requests, and whether they are few."""
    most = ", ".join(f"{count} {kind} in {name}" for (name, kind), count in gained.most_common(5))
    is_flat = max(gained.values(), default=0) <= SPARE_OBJECTS + MAX_OBJECTS_PER_REQUEST * requests
    return f"objects gained in {requests} requests: {most or 'none'}", is_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=4, help="Requests a second.")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    stop_on_sigterm()
    with tempfile.TemporaryDirectory() as name, PrivateRedis() as server, redis.from_url(server.url) as store:
        folder = Path(name)
        (folder / "keys.toml").write_text(KEYS)
        # A small pool is soon full, and from then on its memory must be flat too.
        flags = ["--kv-cache-memory-bytes", "256M"]
        if not args.model:
            flags = ["--kv-cache-memory-bytes", "16M", "--cache-dir", folder, "--threads", 1]
            flags += ["--max-model-len", 4096, "--max-num-seqs", 12]  # The pool has a state slot for each.
        flags += [
            "--redis",
            server.url,
            "--api-keys-file",
            folder / "keys.toml",
            "--async-scheduling",
            "--resume-timeout",
            RESUME_SECONDS,
        ]
        model = args.model or write_checkpoint("kimi_k31", folder / "model")
        census = Census(folder)
        with Mesh(model, *flags, *args.flags, api_key="operator", echo=False, **census.variables) as mesh:
            report = asyncio.run(Soak(mesh, store, census).run(60 * args.minutes, args.rate))
            for line, is_good in report:
                print("ok  " if is_good else "BAD ", line)
            if not all(is_good for _, is_good in report):
                sys.exit(f"The server's log ends:\n{mesh.output[-4000:]}")


if __name__ == "__main__":
    main()
