"""Runs mixed traffic for a long time, and fails if a resource leaks.

    python -m benchmarks.reliability.soak [MODEL] [--minutes 20] [--rate 4]

Requests arrive at random, and include cancellations, resumed streams, missed deadlines and invalid ones.
Without MODEL, the server runs a tiny random hybrid model that takes images.

The mesh's private memory, its file descriptors, and Redis's keys and memory are sampled 60 times. Caches fill
in the first third of the run, so the last third's median is compared with the middle third's: memory may grow
by 2%, descriptors by 8, and Redis by a quarter. The run also fails on a failed request, a restart, a
traceback, or a KV block or stream that is still held at the end.
"""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import redis

import daybreak
from benchmarks.servers import processes
from daybreak_cli.launcher.private_redis import PrivateRedis
from daybreak_core.key_file import hash_key
from testkit.checkpoints import write_checkpoint
from testkit.mesh.processes import Mesh
from testkit.mesh.traffic import random_image, random_request

SAMPLES, RESUME_SECONDS = 60, 10
KEYS = f"""version = 1
[[keys]]
sha256 = "{hash_key(b"metered")}"
tenant = "metered"
[tenants.metered]
requests_per_minute = 60
tokens_per_minute = 30000
"""
# How far the last third's median may exceed the middle third's, as a factor and then an added constant.
MAX_GROWTH = {"memory MB": (1.02, 0), "descriptors": (1, 8), "Redis keys": (1.25, 4), "Redis MB": (1.25, 0)}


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


def sample(members, store):
    memory = sum(process.memory_info().rss - process.memory_info().shared for process in members)
    descriptors = sum(process.num_fds() for process in members)
    figures = (memory / 1e6, descriptors, store.dbsize(), store.info("memory")["used_memory"] / 1e6)
    return dict(zip(MAX_GROWTH, figures, strict=True))


async def soak(mesh, store, seconds, rate):
    members, samples = processes(mesh), []
    headers = {"authorization": "Bearer operator"}
    async with (
        httpx.AsyncClient(base_url=mesh.url, headers=headers, trust_env=False, timeout=300) as http,
        daybreak.AsyncClient(mesh.grpc_address, api_key="operator", timeout=300) as client,
        asyncio.TaskGroup() as tasks,
    ):
        traffic, start = SoakTraffic(http, client, bool(mesh.services("vision"))), time.monotonic()
        numbers = itertools.count()
        while len(samples) < SAMPLES:
            tasks.create_task(traffic.one(next(numbers)))
            await asyncio.sleep(random.expovariate(rate))
            elapsed = time.monotonic() - start
            if elapsed > seconds * (len(samples) + 1) / SAMPLES:
                samples.append(sample(members, store))
                print(
                    f"{elapsed:6.0f} s",
                    *(f"{name} {value:.5g}" for name, value in samples[-1].items()),
                    sep="  ",
                    flush=True,
                )
    return samples, traffic.outcomes


def verdicts(mesh, store, samples, outcomes, pids):
    """Yield each line of the report, with whether that check passed."""
    yield f"requests: {dict(outcomes)}", not outcomes["failed"]
    for name, (factor, constant) in MAX_GROWTH.items():
        thirds = samples[SAMPLES // 3 : 2 * SAMPLES // 3], samples[2 * SAMPLES // 3 :]
        middle, last = (statistics.median(entry[name] for entry in third) for third in thirds)
        yield (
            f"{name}: {middle:.5g} in the middle third, {last:.5g} in the last",
            last <= factor * middle + constant,
        )
    time.sleep(RESUME_SECONDS + 3)
    held, streams = mesh.total("kv_blocks_held"), len(store.keys("*:stream:*"))
    yield f"at rest: {held} blocks held, {streams} streams kept", not held and not streams
    restarted, tracebacks = (
        len({entry["pid"] for entry in mesh.services()} - pids),
        mesh.output.count("Traceback"),
    )
    yield f"{restarted} restarts, {tracebacks} tracebacks", not restarted and not tracebacks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=4, help="Requests a second.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, PrivateRedis() as server, redis.from_url(server.url) as store:
        folder = Path(name)
        (folder / "keys.toml").write_text(KEYS)
        # A small pool is soon full, and from then on its memory must be flat too.
        flags = ["--kv-cache-memory-bytes", "256M"]
        if not args.model:
            flags = ["--kv-cache-memory-bytes", "16M", "--cache-dir", folder, "--threads", 1]
        flags += [
            "--redis",
            server.url,
            "--api-keys-file",
            folder / "keys.toml",
            "--resume-timeout",
            RESUME_SECONDS,
        ]
        model = args.model or write_checkpoint("kimi_k31", folder / "model")
        with Mesh(model, *flags, api_key="operator", echo=False) as mesh:
            pids = {entry["pid"] for entry in mesh.services()}
            samples, outcomes = asyncio.run(soak(mesh, store, 60 * args.minutes, args.rate))
            report = list(verdicts(mesh, store, samples, outcomes, pids))
            for line, is_good in report:
                print("ok  " if is_good else "BAD ", line)
            if not all(is_good for _, is_good in report):
                sys.exit(f"The server's log ends:\n{mesh.output[-4000:]}")


if __name__ == "__main__":
    main()
