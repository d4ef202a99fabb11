"""Sending a round of streamed requests, and timing what comes back."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

from cli.bench.workload import Arrival, Workload
from mesh.errors import SetupError

SILENCE_SECONDS = 600


@dataclass
class Outcome:
    """Times are in seconds from when the request was sent."""

    chunk_times: list[float] = field(default_factory=list)
    seconds: float = 0.0  # Until the reply's end, which may come after its last text.
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Round:
    seconds: float
    outcomes: Sequence[Outcome]


class _ServerError(Exception):
    pass


class Server:
    def __init__(self, url: str, api_key: str | None, model: str | None, flags: tuple[str, str]) -> None:
        """`flags` spell the options that gave the address and the key."""
        self.url, self.model, self._flags = url, model, flags
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            self._http = httpx.AsyncClient(
                base_url=f"{root}/v1",
                headers=headers,
                timeout=httpx.Timeout(SILENCE_SECONDS, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=False,
            )
        except (httpx.InvalidURL, UnicodeError):
            raise SetupError(
                f"{flags[0]} must look like http://HOST:PORT, and {flags[1]} be ASCII."
            ) from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def warm_up(self, workload: Workload) -> None:
        """Find the model, and make sure that a request works at all."""
        try:
            if self.model is None:
                response = await self._http.get("/models", timeout=30)
                await _check(response)
                self.model = str(response.json()["data"][0]["id"])
            await self._stream("Hello", min(workload.output_len, 4), workload, Outcome())
        except _FAILURES as error:
            raise SetupError(
                f"{self.url} does not serve the benchmark's requests: {_reason(error)}. "
                f"Check {', '.join(self._flags)} and --model, or try --chat or --no-ignore-eos."
            ) from error

    async def run(self, arrivals: Sequence[Arrival], workload: Workload) -> Round:
        seats, start = asyncio.Semaphore(workload.max_concurrency), time.perf_counter()

        async def request(arrival: Arrival) -> Outcome:
            await asyncio.sleep(arrival.seconds)
            outcome = Outcome()
            async with seats:
                try:
                    await self._stream(arrival.prompt, workload.output_len, workload, outcome)
                except _FAILURES as error:
                    outcome.error = _reason(error)
            return outcome

        outcomes = await asyncio.gather(*map(request, arrivals))
        return Round(time.perf_counter() - start, outcomes)

    async def _stream(self, prompt: str, output_len: int, workload: Workload, outcome: Outcome) -> None:
        body: dict[str, Any] = (
            {"messages": [{"role": "user", "content": prompt}]} if workload.chat else {"prompt": prompt}
        )
        body |= {"model": self.model, "max_tokens": output_len, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if workload.ignore_eos:
            body["ignore_eos"] = True
        start, finished = time.perf_counter(), False
        async with self._http.stream(
            "POST", "/chat/completions" if workload.chat else "/completions", json=body
        ) as response:
            await _check(response)
            async for line in _lines(response):
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                event = json.loads(line[5:])
                if "error" in event:
                    raise _ServerError(_message(event))
                for choice in event.get("choices") or []:
                    finished |= bool(choice.get("finish_reason"))
                    if _has_text(choice) or (finished and not outcome.chunk_times):
                        outcome.chunk_times.append(time.perf_counter() - start)
                if usage := event.get("usage"):
                    outcome.prompt_tokens, outcome.output_tokens = (
                        int(usage["prompt_tokens"]),
                        int(usage["completion_tokens"]),
                    )
        outcome.seconds = time.perf_counter() - start
        if not finished:
            raise _ServerError("the stream ended before the reply")
        outcome.output_tokens = outcome.output_tokens or len(outcome.chunk_times)


# The last four are what an answer of another shape raises.
_FAILURES = (httpx.HTTPError, _ServerError, ValueError, LookupError, TypeError, AttributeError)


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    """httpx's own reader also breaks at U+2028 and the like, which JSON may hold."""
    rest = b""
    async for piece in response.aiter_bytes():
        *lines, rest = re.split(b"[\r\n]", rest + piece)
        for line in lines:
            yield line.decode(errors="replace")


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(map(delta.get, ("content", "reasoning", "reasoning_content"))))


async def _check(response: httpx.Response) -> None:
    if response.status_code != httpx.codes.OK:
        await response.aread()
        try:
            detail = _message(response.json())
        except _FAILURES:
            detail = response.reason_phrase
        raise _ServerError(f"HTTP {response.status_code}, {detail}")


def _message(body: dict[str, Any]) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error).rstrip(".")


def _reason(error: Exception) -> str:
    if isinstance(error, httpx.LocalProtocolError):  # Its text would show the key.
        return "the key cannot be sent in a header"
    if isinstance(error, httpx.HTTPError | _ServerError):
        return str(error).rstrip(".") or type(error).__name__
    return "its answer is not in OpenAI's format"
