"""Times requests to a running server, and measures the CPU time of a mesh's processes."""

import json
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from testkit.mesh.processes import Mesh

ROLES = ("gateway", "vision", "prefill", "decode", "kvstore", "api-server")


@dataclass(frozen=True)
class Timing:
    """Holds one request's output, with the seconds to its first token and to its end."""

    first_token: float
    total: float
    tokens: int
    text: str
    token_ids: Sequence[int] = ()  # Empty unless the request asked for them.
    logprobs: Sequence[float] = ()  # Empty unless a completion request asked for them.

    @property
    def decode_rate(self) -> float:
        """The output tokens per second, after the first token."""
        return (self.tokens - 1) / (self.total - self.first_token)


def timed(http: httpx.Client, **body: Any) -> Timing:
    """Send a greedy, streamed request and time it. It is a chat if `body` has `messages`."""
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    start, first, tokens, text = time.perf_counter(), None, 0, ""
    token_ids, logprobs = [], []
    with http.stream("POST", route, json=body, timeout=None) as response:
        response.raise_for_status()
        for event in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for choice in event["choices"]:
                text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                token_ids += choice.get("token_ids") or []
                logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or []
                if first is None and (text or "text" in choice or choice["finish_reason"]):
                    first = time.perf_counter() - start
    assert first is not None
    return Timing(first, time.perf_counter() - start, tokens, text, token_ids, logprobs)


def stop_on_sigterm() -> None:
    """Make SIGTERM act as Ctrl-C does, so that a benchmark that is told to stop stops its servers too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def processes(mesh: Mesh) -> list[psutil.Process]:
    """Return the processes of a mesh: the launcher, its services and its Redis."""
    return [psutil.Process(mesh.process.pid), *mesh.descendants()]


def named_processes(mesh: Mesh) -> dict[str, psutil.Process]:
    """Return a mesh's processes by names such as "gateway", "gateway 2", "decode rank 1" and "redis"."""
    launcher, *others = processes(mesh)
    names, seen = {launcher: "launcher"}, Counter[str]()
    for process in others:  # A parent comes before its children.
        command, parent = process.cmdline(), names[process.parent()]
        if "redis" in process.name():
            kind = "redis"
        elif "daybreak_engine.executor.rank" in command:
            kind = f"{parent} rank {command[-1]}"
        else:
            kind = next((role for role in ROLES if role in command), f"{parent} child")
        seen[kind] += 1
        names[process] = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
    return {name: process for process, name in names.items()}


class CpuMeter:
    """Measures the CPU time, user plus system, that each of a mesh's processes uses from now on."""

    def __init__(self, mesh: Mesh) -> None:
        self._processes = named_processes(mesh)
        self.reset()

    def reset(self) -> None:
        self._start = self._totals()

    def seconds(self) -> dict[str, float]:
        """Return the CPU seconds so far, by the names of `named_processes`."""
        return {name: total - self._start[name] for name, total in self._totals().items()}

    def _totals(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}
