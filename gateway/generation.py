"""One request being answered, as a stream of deltas that any front can forward."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import Self

from daybreak.v1.inference_pb2 import Usage
from daybreak.v1.sequence_pb2 import SequenceUpdate
from gateway.choice import Choice, Delta
from gateway.dispatch import Dispatcher
from gateway.metrics import Metrics
from gateway.request import Request
from gateway.router import Router


class Generation:
    """Iterating gives all the deltas since the last turn, so a slow reader costs fewer, larger writes."""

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

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._deltas:
            if not self._unfinished:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        deltas, self._deltas = self._deltas, []
        return deltas

    async def _complete(self, choice: Choice) -> None:
        try:
            await self._dispatcher.complete(choice)
        except Exception as error:
            self.stop(error)

    def _report(self, choice: Choice, update: SequenceUpdate) -> None:
        delta = choice.absorb(update)
        if delta is None:
            return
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
