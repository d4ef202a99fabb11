"""Times requests to a running server, and lists a mesh's processes."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from testkit.mesh.processes import Mesh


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


def processes(mesh: Mesh) -> list[psutil.Process]:
    """Return the processes of a mesh: the launcher, its services and its Redis."""
    return [psutil.Process(mesh.process.pid), *mesh.descendants()]
