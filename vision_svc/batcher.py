"""Batches the image tiles of all requests into forward passes of the vision encoder.

A tile is a crop of an image that the encoder processes independently. For a model that does not crop images,
the whole image is one tile.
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

# The pixels in one batch: two tiles of 512 x 512 on a CPU, and eight on an accelerator. All tiles of a batch
# finish together, so a larger batch delays the first. On a CPU, one such tile already keeps the cores busy.
CPU_BATCH_PIXELS, DEVICE_BATCH_PIXELS = 2**19, 2**21


class Encoder(Protocol):
    """Declares the interface of the engine's `VisionEncoder`, which cannot be imported without torch."""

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
    def encode(self, tiles: Sequence[Array]) -> Iterator[list[Array] | None]: ...


@dataclass(eq=False)
class _QueuedTile:
    tile: Array
    turn: int
    rows: asyncio.Future[bytes]  # The tile's embeddings. Cancelled if nobody wants them any more.


class Batcher:
    """Runs the vision encoder on the model thread, and batches the image tiles of concurrent requests.

    Tiles that alone exceed a batch's pixel budget go to a second queue. The two queues take turns, one
    encoder layer at a time, so a huge image does not block the others.
    """

    def __init__(self, thread: ModelThread, encoder: Encoder) -> None:
        self._shared, self._oversized = _Lane(thread, encoder), _Lane(thread, encoder)

    async def encode(self, pixels: Array) -> list[bytes]:
        """Encode one image, and return the embeddings of each of its tiles (crops).

        `pixels` is [..., 3, height, width]. Each result is a little-endian float32 matrix with a row per
        token.
        """
        tiles = list(pixels.reshape(-1, *pixels.shape[-3:]))
        futures = (self._oversized if _area(pixels) > self._shared.budget else self._shared).add(tiles)
        try:
            return await asyncio.gather(*futures)
        finally:
            for future in futures:
                future.cancel()


class _Lane:
    """Queues image tiles and runs the vision encoder on them, one batch at a time.

    Images take turns tile by tile, so an image with many tiles does not keep an image with few waiting until
    it has finished.
    """

    def __init__(self, thread: ModelThread, encoder: Encoder) -> None:
        self._thread = thread
        self._encoder = encoder
        self.budget = CPU_BATCH_PIXELS if encoder.device == "cpu" else DEVICE_BATCH_PIXELS
        self._waiting: list[_QueuedTile] = []
        self._turn = 0
        self._task: asyncio.Task[None] | None = None

    def add(self, tiles: Sequence[Array]) -> list[asyncio.Future[bytes]]:
        """Queue one image's tiles, and return a future for each tile's embeddings."""
        queued_tiles = [
            _QueuedTile(tile, turn, asyncio.Future()) for turn, tile in enumerate(tiles, self._turn)
        ]
        self._waiting += queued_tiles
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._work())
        return [queued.rows for queued in queued_tiles]

    async def _work(self) -> None:
        while batch := self._take():
            await self._run(batch)

    def _take(self) -> list[_QueuedTile]:
        """Dequeue the next batch: as many waiting image tiles as fit the pixel budget, but at least one."""
        waiting = sorted(
            (queued for queued in self._waiting if not queued.rows.done()), key=lambda queued: queued.turn
        )
        totals = np.cumsum([_area(queued.tile) for queued in waiting])
        count = max(int(np.count_nonzero(totals <= self.budget)), 1)
        batch, self._waiting = waiting[:count], waiting[count:]
        self._turn = batch[-1].turn if batch else 0
        return batch

    async def _run(self, batch: Sequence[_QueuedTile]) -> None:
        """Encode a batch one layer at a time, and stop early if all its tiles have been cancelled.

        If the batch fails, each tile is retried alone, and a tile that fails alone gets the exception in its
        future.
        """
        try:
            steps = await self._thread.call(partial(self._encoder.encode, [queued.tile for queued in batch]))
            results = None
            while results is None:
                if all(queued.rows.done() for queued in batch):
                    return
                results = await self._thread.call(partial(next, steps))
            for queued, rows in zip(batch, results, strict=True):
                if not queued.rows.done():
                    queued.rows.set_result(rows.astype("<f4", copy=False).tobytes())
        except Exception as error:
            for queued in batch:
                if len(batch) > 1:  # Retry each tile alone, so that only the one at fault fails.
                    await self._run([queued])
                elif not queued.rows.done():
                    queued.rows.set_exception(error)


def _area(pixels: Array) -> int:
    return int(pixels.shape[-2] * pixels.shape[-1])
