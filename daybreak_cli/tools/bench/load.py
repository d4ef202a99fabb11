"""Sends a round of streamed requests, and times each chunk that comes back."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from daybreak_cli.http import CALL_ERRORS, HttpClient, ServerError, auth_header, reason_of, resolve_api_key
from daybreak_cli.tools.bench.workload import Arrival, BenchWorkload
from daybreak_core.errors import SetupError

FAILED_REASONS = ("abort", "error")  # How vLLM and SGLang end a failed stream, with status 200.


@dataclass
class RequestTiming:
    """Holds the measurements of one benchmark request: token counts, chunk arrival times, and any error.

    Times are in seconds from when the request was sent, so they exclude any wait for the concurrency limit.
    `chunk_times` lists the chunks that had text.
    """

    chunk_times: list[float] = field(default_factory=list)
    seconds: float = 0.0  # When the reply ended, which may be after its last text.
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class RoundTiming:
    """Holds the duration of one benchmark round (one set of prompts), and each request's timing."""

    seconds: float
    outcomes: Sequence[RequestTiming]


class BenchClient(HttpClient):
    """Sends a benchmark's requests to one server."""

    async def warm_up(self, workload: BenchWorkload) -> None:
        """Send one short, untimed request, and raise a SetupError if the server cannot run the benchmark.

        If no model was named, the first one that the server lists is used.
        """
        # Looking up a generated key scans the host's sockets, which must not be part of any timing.
        self._auth = self._auth or auth_header(resolve_api_key(self.url, None))
        try:
            if self.model is None:
                await self.find_model()
            await self._stream("Hello", min(workload.output_len, 4), workload, RequestTiming())
        except CALL_ERRORS as error:
            raise SetupError(
                f"{self.url} does not serve the benchmark's requests: {reason_of(error)}. "
                f"Check {', '.join(self.flags)} and --model, or try --chat or --no-ignore-eos."
            ) from error

    async def run(self, arrivals: Sequence[Arrival], workload: BenchWorkload) -> RoundTiming:
        """Send each request at its arrival time, within the concurrency limit, and time the round.

        A request that fails is not raised: its timing holds the reason in `error`.
        """
        slots, start = asyncio.Semaphore(workload.max_concurrency), time.perf_counter()

        async def request(arrival: Arrival) -> RequestTiming:
            await asyncio.sleep(arrival.seconds)
            outcome = RequestTiming()
            async with slots:
                try:
                    await self._stream(arrival.prompt, workload.output_len, workload, outcome)
                except CALL_ERRORS as error:
                    outcome.error = reason_of(error)
            return outcome

        outcomes = await asyncio.gather(*map(request, arrivals))
        return RoundTiming(time.perf_counter() - start, outcomes)

    async def _stream(
        self, prompt: str, output_len: int, workload: BenchWorkload, outcome: RequestTiming
    ) -> None:
        """Stream one completion, and fill in `outcome` with its chunk times and token counts.

        If the server reports no usage, each chunk with text counts as one token, and the prompt as 0. A reply
        that is aborted, cut short or empty raises `ServerError`.
        """
        body: dict[str, Any] = (
            {"messages": [{"role": "user", "content": prompt}]} if workload.chat else {"prompt": prompt}
        )
        body |= {"model": self.model, "max_tokens": output_len, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if workload.ignore_eos:
            body["ignore_eos"] = True
        start, finished = time.perf_counter(), False
        async for event in self.events("/v1/chat/completions" if workload.chat else "/v1/completions", body):
            for choice in event.get("choices") or []:
                if (reason := choice.get("finish_reason")) in FAILED_REASONS:
                    raise ServerError(f"the reply ended with the reason {reason}")
                finished |= bool(reason)
                if _has_text(choice):
                    outcome.chunk_times.append(time.perf_counter() - start)
            if usage := event.get("usage"):
                outcome.prompt_tokens, outcome.output_tokens = (
                    int(usage["prompt_tokens"]),
                    int(usage["completion_tokens"]),
                )
        outcome.seconds = time.perf_counter() - start
        if not finished:
            raise ServerError("the stream ended before the reply")
        outcome.output_tokens = outcome.output_tokens or len(outcome.chunk_times)
        if not outcome.output_tokens:
            raise ServerError("the reply has no tokens")
        # A reply of only special tokens has no text, so its end counts as its first token.
        outcome.chunk_times = outcome.chunk_times or [outcome.seconds]


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(map(delta.get, ("content", "reasoning", "reasoning_content"))))
