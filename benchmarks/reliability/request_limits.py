"""Measures the gateway's CPU time, memory and stalls for requests that are oversize or wrongly typed.

    python -m benchmarks.reliability.request_limits [--only REGEX]

The benchmark serves SmolLM2-135M, caps the gateway's memory, keeps a reply streaming to another process, and
sends the cases of `benchmarks.reliability.limit_cases` one at a time, including those at a field's limit. The
exit status is 1 if any case exceeds its bound. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import grpc
import httpx

from benchmarks.reliability.limit_cases import Case, RestCases, compact_json, grpc_cases
from daybreak.v1.inference_pb2 import GenerateRequest
from gateway.requests.limits import MAX_REQUEST_BYTES
from testkit.mesh.processes import SMOLLM, Mesh

MB = 1e6
MEMORY_CAP_BYTES = 2**30  # In addition to the gateway's memory at the start of the run.
MAX_GAP_SECONDS = 0.3
# A field at its limit may cost four times as much as at a quarter of it, plus these allowances for noise.
LINEAR_SLACK, NOISE_SECONDS, NOISE_BYTES = 1.5, 0.05, 20 * MB
# Makes malloc return freed memory at once. Memory that it kept would hide the next request's peak.
FREE_MEMORY_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "131072", "MALLOC_TRIM_THRESHOLD_": "131072"}
REJECTION_STATUSES = ("400", "413", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")


@dataclass(frozen=True)
class CaseCost:
    """Records what one case cost the gateway. `gap` is the longest stall of another stream, in seconds."""

    case: Case
    status: str
    body_bytes: int
    seconds: float
    memory_bytes: int
    gap: float

    @property
    def cpu_share(self) -> float:
        """Return the CPU time as a fraction of a rejection's bound: 0.1 s, plus 10 ms per megabyte."""
        return self.seconds / (0.1 + 0.01 * self.body_bytes / MB)

    @property
    def memory_share(self) -> float:
        """Return the peak memory as a fraction of a rejection's bound: 50 MB, plus four times the body."""
        return self.memory_bytes / (50 * MB + 4 * self.body_bytes)

    def __str__(self) -> str:
        return (
            f"{self.body_bytes / MB:5.1f} MB body, {self.seconds * 1000:4.0f} ms ({self.cpu_share:4.0%}), "
            f"{self.memory_bytes / MB:4.0f} MB ({self.memory_share:4.0%}), gap {self.gap * 1000:3.0f} ms, "
            f"{self.status}: {self.case}"
        )


class CostMeter:
    """Sends requests to a mesh, and measures the gateway process's CPU time and peak memory for each."""

    def __init__(self, mesh: Mesh, max_gap: Synchronized) -> None:
        self._http, self._max_gap = mesh.http, max_gap
        self._channel = grpc.insecure_channel(mesh.grpc_address, [("grpc.enable_http_proxy", 0)])
        pid = mesh.services("gateway")[0]["pid"]
        self._proc = Path(f"/proc/{pid}")
        self._cpu_clock = (~pid << 3) | 2  # What clock_getcpuclockid(3) gives: all threads, in nanoseconds.
        cap = self.memory("VmData") + MEMORY_CAP_BYTES
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))

    def memory(self, name: str) -> int:
        """Return a memory figure of the gateway's /proc status file, such as VmRSS, in bytes."""
        lines = (self._proc / "status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))

    def measure(self, case: Case, body: bytes) -> CaseCost:
        (self._proc / "clear_refs").write_text("5")  # Resets the peak.
        self._max_gap.value = 0
        memory, seconds = self.memory("VmRSS"), time.clock_gettime(self._cpu_clock)
        status, text = self._send(case.route, body)
        seconds = time.clock_gettime(self._cpu_clock) - seconds
        if status in REJECTION_STATUSES and not names_cause(case, text):
            status += " for another reason"
        time.sleep(0.02 if seconds > 0.02 else 0)  # Let the stream's next token end any gap.
        return CaseCost(case, status, len(body), seconds, self.memory("VmHWM") - memory, self._max_gap.value)

    def _send(self, route: str, body: bytes) -> tuple[str, str]:
        """Return the reply's status, and the start of its text."""
        if not route.startswith("/daybreak."):
            response = self._http.post(route, content=body)
            return str(response.status_code), response.text[:500]
        try:
            list(self._channel.unary_stream(route)(body))
        except grpc.RpcError as error:
            return error.code().name, error.details()
        return "OK", ""


def names_cause(case: Case, text: str) -> bool:
    """Return whether an error's text names the case's field, or a limit on the request as a whole."""
    subject = f"`[^`]*{case.field}" if case.field else "not valid"
    whole = "JSON values|tools in all|maximum context length|no word ends|over 64 MiB|larger than max"
    return bool(re.search(f"{subject}|{whole}", text))


def stream_forever(url: str, max_gap: Synchronized) -> None:
    """Keep a reply streaming, and record in `max_gap` the longest time between two of its events."""
    body = {
        "prompt": "Once",
        "stream": True,
        "ignore_eos": True,
        "max_tokens": 1000,
        "return_token_ids": True,
    }
    while True:
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60, trust_env=False) as reply:
            last = None
            for _ in reply.raise_for_status().iter_raw():
                now = time.monotonic()
                max_gap.value, last = max(max_gap.value, now - (last or now)), now


def hard_cases() -> Iterator[Case]:
    """Yield the costliest known bodies for their size, which varying a single field does not produce."""
    room, message = MAX_REQUEST_BYTES - 1000, {"role": "user", "content": "a"}
    parts = message | {"content": [{"type": "text", "text": "a"}]}
    function, empty_parts = {"name": "f", "arguments": json.dumps([{}] * 1_000_000)}, [{"text": ""}] * 4096
    call = {"role": "assistant", "tool_calls": [{"function": function}]}
    long_message, images = message | {"content": "a" * 16_000_000 + "🙂"}, [{"image_url": ""}] * 4096
    strings, spaces = message | {"content": [""] * 4096}, "a" + " " * 16_000_000 + "a"
    functions = [{"type": "function", "name": f"f{i}", "description": "A."} for i in range(1000)]
    namespace = {"type": "namespace", "name": "n", "tools": functions}
    chats = {
        "500,000 messages": lambda: {"messages": [message] * 500_000},
        "30 million token ids": lambda: {"stop_token_ids": [1] * 30_000_000},
        "20 million lists in an unknown field": lambda: {"other": [[]] * 20_000_000},
        "64 MiB of letters": lambda: {"model": "a" * room},
        "64 MiB of line breaks": lambda: {"model": "\n" * (room // 2)},
        "64 MiB of Chinese": lambda: {"model": "日" * (room // 3)},
        "a million exponents": lambda: {"stop_token_ids": [1.2345678901234567e-300] * 1_000_000},
        "a million objects in a call's arguments": lambda: {"messages": [call]},
        "40 MiB of letters and one emoji": lambda: {"model": "a" * 40 * 2**20 + "🙂"},
        "the last after 16 million letters and one emoji": lambda: {"messages": [long_message, 1]},
        "the last after 64 MiB of such texts": lambda: {"messages": [long_message] * 4 + [1]},
        "the last after 28,000 images": lambda: {"messages": [message | {"content": images}] * 7 + [1]},
        "the last after 70,000 parts": lambda: {"messages": [message | {"content": empty_parts}] * 17 + [1]},
        "the last of 16,384 messages with parts": lambda: {"messages": [parts] * 16_383 + [1]},
        "the last after 368,640 parts that are strings": lambda: {"messages": [strings] * 90 + [1]},
    }
    responses = {
        "a 1 MB description for 1,000 functions": lambda: {
            "input": "a",
            "tools": [namespace | {"description": "a " * 500_000}],
        },
        "25,000 functions in namespaces": lambda: {"input": "a", "tools": [namespace] * 25},
    }
    routes = {
        "/v1/chat/completions": chats,
        "/v1/responses": responses,
        "/v1/completions": {"16 million spaces": lambda: {"prompt": spaces}},
        "/tokenize": {"16 million spaces": lambda: {"prompt": spaces}},
        "/v1/messages/count_tokens": {
            "16 million spaces": lambda: {"messages": [message | {"content": spaces}]}
        },
    }
    for route, bodies in routes.items():
        for name, make in bodies.items():
            yield Case(route, "", "", "hard", name, lambda make=make: compact_json(make()))
    request = GenerateRequest(messages=[{"role": "user", "parts": [{"text": "a"}] * 4000}] * 10)
    yield Case("/daybreak.v1.Inference/Generate", "", "", "hard", "40,000 parts", request.SerializeToString)


def report_rejections(title: str, costs: list[CaseCost]) -> int:
    """Print the costliest cases and each miss (accepted, or over a bound), and return the misses' count."""
    missed = [
        cost
        for cost in costs
        if cost.status not in REJECTION_STATUSES
        or max(cost.cpu_share, cost.memory_share, cost.gap / MAX_GAP_SECONDS) > 1
    ]
    print(f"\n{title}: {len(costs):,} requests, {len(missed)} beyond a bound")
    for name in ("cpu_share", "memory_share", "gap") if costs else ():
        print(f"  worst {name:12} {max(costs, key=lambda cost: getattr(cost, name))}")
    for cost in missed:
        print(f"  MISSED {cost}")
    return len(missed)


def report_growth(pairs: list[tuple[CaseCost, CaseCost]]) -> int:
    """Print the costliest fields at their limits, and return how many grow faster than linearly or fail."""
    missed = [
        (quarter, full)
        for quarter, full in pairs
        if full.status in ("500", "UNKNOWN", "INTERNAL")
        or full.seconds > 4 * LINEAR_SLACK * quarter.seconds + NOISE_SECONDS
        or full.memory_bytes > 4 * LINEAR_SLACK * max(quarter.memory_bytes, quarter.body_bytes) + NOISE_BYTES
    ]
    print(f"\nAt a quarter of each limit, and just under it: {len(pairs):,} fields, {len(missed)} not linear")
    for name in ("seconds", "memory_bytes", "gap") if pairs else ():
        quarter, full = max(pairs, key=lambda pair: getattr(pair[1], name))
        print(f"  worst {name:12} {full}\n  {'a quarter':18} {quarter}")
    for quarter, full in missed:
        print(f"  MISSED {full}\n  a quarter {quarter}")
    return len(missed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Send only the cases whose description matches.")
    only, spawn = parser.parse_args().only, multiprocessing.get_context("spawn")
    max_gap = spawn.Value("d", 0)
    flags = ("--prefill", 0, "--threads", 1, "--tool-call-parser", "hermes")
    with Mesh(SMOLLM, *flags, echo=False, **FREE_MEMORY_AT_ONCE) as mesh:
        stream = spawn.Process(target=stream_forever, args=(mesh.url, max_gap), daemon=True)
        stream.start()
        cases = [*RestCases(mesh.http.get("/openapi.json").json()), *grpc_cases(), *hard_cases()]
        cases = [case for case in cases if re.search(only, str(case))]
        meter = CostMeter(mesh, max_gap)
        before, misses = meter.memory("VmRSS"), 0
        for kind in ("oversize", "wrong type", "hard"):
            costs = [meter.measure(case, case.make()) for case in cases if case.kind == kind]
            misses += report_rejections(kind.capitalize(), costs)
        # Some room is left for the rest of the body, where a field may take a whole request.
        pairs = [
            (meter.measure(case, case.make(0.2497)), meter.measure(case, case.make(0.999)))
            for case in cases
            if case.kind == "at limit"
        ]
        misses += report_growth(pairs)
        print(
            f"\nThe gateway had {before / MB:.0f} MB before, and {meter.memory('VmRSS') / MB:.0f} MB after."
        )
        assert stream.is_alive(), "The stream failed."
        stream.kill()
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
