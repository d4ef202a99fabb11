"""The thread that owns a model, as the event loop sees it."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from daybreak_core.settings import Settings
from daybreak_engine.watchdog import Watchdog, kernel_progress, step_timeout

T = TypeVar("T")

STOP_SECONDS = 2.0


class ModelThread:
    """Runs commands in order, and sleeps when there are none.

    Unlike an executor's thread, it does not keep the process alive while a model is still loading.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopping = False
        # The seconds of finished commands, and when the current one began. One value, so it changes at once.
        self._busy: tuple[float, float | None] = 0, None
        self._fault: asyncio.Future[None] = self._loop.create_future()
        self._watchdog: Watchdog | None = None
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    async def __aenter__(self) -> Self:
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping = True
        if self._watchdog:
            self._watchdog.stop()
        self.post(lambda: None)
        await asyncio.to_thread(self._thread.join, STOP_SECONDS)

    def start_watchdog(
        self, settings: Settings, device: str, progress: Callable[[], int] = kernel_progress
    ) -> None:
        """From now on, end the process if a command neither returns nor makes `progress` grow in time.

        Call this once the model is loaded, since loading may take any time.
        """

        def command_progress() -> tuple[float, int] | None:
            _, started_at = self._busy
            return None if started_at is None else (started_at, progress())

        self._watchdog = Watchdog(step_timeout(settings, device), command_progress)

    @property
    def busy_seconds(self) -> float:
        """How long it has run commands, the loading of its model among them."""
        seconds, since = self._busy
        return seconds if since is None else seconds + time.monotonic() - since

    def post(self, command: Callable[[], object]) -> None:
        """From any thread. If the command raises, the model's state is unknown, and `watch` raises too."""
        self._commands.put(command)

    async def call(self, function: Callable[[], T]) -> T:
        """Its result or exception, once all earlier commands have run."""
        future: asyncio.Future[T] = self._loop.create_future()

        def command() -> None:
            try:
                self.tell(_settle, future, function(), None)
            except Exception as error:
                self.tell(_settle, future, None, error)

        self.post(command)
        return await future

    def tell(self, callback: Callable[..., object], *args: object) -> None:
        """Have the event loop run `callback`."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def fail(self, error: BaseException) -> None:
        """From any thread: make `watch` raise."""
        self.tell(_settle, self._fault, None, error)

    async def watch(self) -> None:
        await self._fault

    def _run(self) -> None:
        try:
            while not self._stopping:
                command = self._commands.get()
                self._busy = self._busy[0], time.monotonic()
                command()
                del command  # It may hold a block, and the next may be long in coming.
                self._busy = self.busy_seconds, None
        except BaseException as error:
            self.fail(error)


def _settle(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
