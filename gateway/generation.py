"""One request being answered, as a stream of deltas that any front can forward."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import Self

from daybreak.v1.inference_pb2 import Progress, Usage
from daybreak.v1.sequence_pb2 import SequenceUpdate
from gateway.choice import Choice, Delta
from gateway.dispatch import Dispatcher
from gateway.metrics import Metrics
from gateway.request import Request
from gateway.router import Router

PROGRESS_SECONDS = 1.0


class Generation:
    """Iterating gives all the deltas since the last turn, so a slow reader costs fewer, larger writes.

    While a worker is reading a prompt, an empty list comes every second: a time to report `progress`.
    """

    def __init__(
        self, request: Request, choices: Sequence[Choice], router: Router, metrics: Metrics, arrival: float
    ) -> None:
        self.id = secrets.token_hex(12)
        self.request = request
        self.choices = choices
        self.seed = choices[0].sampling.seed
        self._metrics = metrics
        self._arrival = arrival
        self._dispatcher = Dispatcher(self.id, router, metrics, self._report)
        self._tasks: list[asyncio.Task[None]] = []
        self._unfinished = len(choices)
        self._last_delta_at = [arrival] * len(choices)
        self._deltas: list[Delta] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()
        # By choice, for those whose prompts are being read: how many tokens have been.
        self._reading: dict[int, int] = {}
        self._clock: asyncio.TimerHandle | None = None
        self._progress_is_due = False

    @property
    def finished(self) -> bool:
        """Whether the last delta has been given out."""
        return not self._unfinished and not self._deltas

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._complete(choice)) for choice in self.choices]

    def stop(self, error: Exception | None = None) -> None:
        """End all work and every hold. Iteration raises `error` after the deltas so far."""
        for task in self._tasks:
            task.cancel()
        if self._clock:
            self._clock.cancel()
        self._dispatcher.release_images()
        self._error = self._error or error
        self._news.set()

    def usage(self) -> Usage:
        one_for_each_prompt = self.choices[:: self.request.n]
        return Usage(
            prompt_tokens=sum(len(choice.prompt.token_ids) for choice in one_for_each_prompt),
            completion_tokens=sum(len(choice.token_ids) for choice in self.choices),
            cached_tokens=sum(choice.cached_tokens or 0 for choice in one_for_each_prompt),
        )

    def progress(self) -> Progress:
        """A prompt has come as far as the foremost of its choices."""
        progress, n = Progress(), self.request.n
        for first in range(0, len(self.choices), n):
            length = len(self.choices[first].prompt.token_ids)
            counts = (
                self._reading.get(index, length if choice.token_ids or choice.finish_reason else 0)
                for index, choice in enumerate(self.choices[first : first + n], first)
            )
            progress.computed_tokens += min(max(counts), length)
            progress.prompt_tokens += length
        return progress

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._deltas:
            if not self._unfinished:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            if self._progress_is_due and self._reading:
                self._progress_is_due = False
                return []
            self._news.clear()
            await self._news.wait()
        deltas, self._deltas = self._deltas, []
        return deltas

    async def _complete(self, choice: Choice) -> None:
        try:
            await self._dispatcher.complete(choice)
        except Exception as error:
            self.stop(error)

    def _wind_clock(self) -> None:
        self._clock = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._tick)

    def _tick(self) -> None:
        self._clock, self._progress_is_due = None, bool(self._reading)
        if self._reading:
            self._news.set()
            self._wind_clock()

    def _report(self, choice: Choice, update: SequenceUpdate) -> None:
        delta = choice.absorb(update)
        if delta is None:
            if not update.token_ids:
                self._reading[choice.sampling.choice] = update.computed_tokens
                if not self._clock:
                    self._wind_clock()
            return
        self._reading.pop(delta.index, None)
        self._deltas.append(delta)
        self._news.set()

        metrics, now = self._metrics, time.monotonic()
        (metrics.token_gap if delta.offset else metrics.first_token).observe(
            now - self._last_delta_at[delta.index]
        )
        self._last_delta_at[delta.index] = now
        metrics.generated_tokens.inc(len(delta.token_ids))
        if delta.finish_reason:
            self._unfinished -= 1
            metrics.latency.observe(now - self._arrival)
            metrics.finished[delta.finish_reason].inc()
