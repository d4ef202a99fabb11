"""A hold that ends by itself, so that a peer's death never strands memory."""

import asyncio


class Lease:
    """Whoever holds the memory awaits `wait`, and then lets go. The clock starts at the first `renew`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._ended = asyncio.Event()

    def renew(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._ended.is_set():
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self.end)

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._ended.set()

    async def wait(self) -> None:
        await self._ended.wait()
