"""Gathers the pictures of all requests into passes of the vision tower.

A picture is what the tower attends within: a tile, or an image that its family keeps whole.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from daybreak_engine.worker.model_thread import ModelThread

Array = NDArray[np.float32]

# Two and eight tiles of 512 x 512. A pass ends for all its pictures at once, so a larger one delays the
# first, and on a CPU one such tile already keeps the cores busy.
CPU_BATCH_PIXELS, DEVICE_BATCH_PIXELS = 2**19, 2**21


class Encoder(Protocol):
    """`daybreak_engine.runner.vision_encoder.VisionEncoder`, which cannot be imported without torch."""

    @property
    def fingerprint(self) -> bytes: ...
    @property
    def device(self) -> str: ...
    @property
    def backend(self) -> str: ...
    @property
    def fallbacks(self) -> Sequence[str]: ...
    @property
    def peak_device_bytes(self) -> int | None: ...
    def encode(self, pictures: Sequence[Array]) -> Iterator[list[Array] | None]: ...


@dataclass(eq=False)
class _Job:
    picture: Array
    turn: int
    rows: asyncio.Future[bytes]  # Cancelled if nobody wants them any more.


class Batcher:
    """Pictures too large to share a pass have a lane of their own. The lanes take turns layer by layer."""

    def __init__(self, thread: ModelThread, encoder: Encoder) -> None:
        self._shared, self._oversized = _Lane(thread, encoder), _Lane(thread, encoder)

    async def encode(self, pixels: Array) -> list[bytes]:
        """Little-endian float32 rows for each picture of an image, from [..., 3, height, width]."""
        pictures = list(pixels.reshape(-1, *pixels.shape[-3:]))
        futures = (self._oversized if _area(pixels) > self._shared.budget else self._shared).add(pictures)
        try:
            return await asyncio.gather(*futures)
        finally:
            for future in futures:
                future.cancel()


class _Lane:
    """Images take turns picture by picture, so one of many tiles does not hold up one of few."""

    def __init__(self, thread: ModelThread, encoder: Encoder) -> None:
        self._thread = thread
        self._encoder = encoder
        self.budget = CPU_BATCH_PIXELS if encoder.device == "cpu" else DEVICE_BATCH_PIXELS
        self._waiting: list[_Job] = []
        self._turn = 0
        self._task: asyncio.Task[None] | None = None

    def add(self, pictures: Sequence[Array]) -> list[asyncio.Future[bytes]]:
        jobs = [_Job(picture, turn, asyncio.Future()) for turn, picture in enumerate(pictures, self._turn)]
        self._waiting += jobs
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._work())
        return [job.rows for job in jobs]

    async def _work(self) -> None:
        while batch := self._take():
            await self._run(batch)

    def _take(self) -> list[_Job]:
        waiting = sorted((job for job in self._waiting if not job.rows.done()), key=lambda job: job.turn)
        totals = np.cumsum([_area(job.picture) for job in waiting])
        count = max(int(np.count_nonzero(totals <= self.budget)), 1)
        batch, self._waiting = waiting[:count], waiting[count:]
        self._turn = batch[-1].turn if batch else 0
        return batch

    async def _run(self, batch: Sequence[_Job]) -> None:
        try:
            steps = await self._thread.call(partial(self._encoder.encode, [job.picture for job in batch]))
            results = None
            while results is None:
                if all(job.rows.done() for job in batch):
                    return
                results = await self._thread.call(partial(next, steps))
            for job, rows in zip(batch, results, strict=True):
                if not job.rows.done():
                    job.rows.set_result(rows.astype("<f4", copy=False).tobytes())
        except Exception as error:
            for job in batch:
                if len(batch) > 1:  # Only the picture at fault may fail.
                    await self._run([job])
                elif not job.rows.done():
                    job.rows.set_exception(error)


def _area(pixels: Array) -> int:
    return int(pixels.shape[-2] * pixels.shape[-1])
