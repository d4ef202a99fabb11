"""Sending a round of streamed requests, and timing what comes back."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from daybreak_cli.endpoint import FAILURES, Endpoint, ServerError, reason_of
from daybreak_cli.tools.bench.workload import Arrival, Workload
from daybreak_core.errors import SetupError

FAILED_REASONS = ("abort", "error")  # vLLM and SGLang end a stream so, with status 200.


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


class Server(Endpoint):
    async def warm_up(self, workload: Workload) -> None:
        """Find the model, and make sure that a request works at all."""
        try:
            if self.model is None:
                await self.find_model()
            await self._stream("Hello", min(workload.output_len, 4), workload, Outcome())
        except FAILURES as error:
            raise SetupError(
                f"{self.url} does not serve the benchmark's requests: {reason_of(error)}. "
                f"Check {', '.join(self.flags)} and --model, or try --chat or --no-ignore-eos."
            ) from error

    async def run(self, arrivals: Sequence[Arrival], workload: Workload) -> Round:
        seats, start = asyncio.Semaphore(workload.max_concurrency), time.perf_counter()

        async def request(arrival: Arrival) -> Outcome:
            await asyncio.sleep(arrival.seconds)
            outcome = Outcome()
            async with seats:
                try:
                    await self._stream(arrival.prompt, workload.output_len, workload, outcome)
                except FAILURES as error:
                    outcome.error = reason_of(error)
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
        outcome.chunk_times = outcome.chunk_times or [outcome.seconds]  # Control tokens have no text.


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(map(delta.get, ("content", "reasoning", "reasoning_content"))))
