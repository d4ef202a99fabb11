"""Provides the thread that owns a model, and lets the asyncio event loop run commands on it."""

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
    """Runs queued commands in order on one thread, which sleeps while the queue is empty.

    `async with` starts the thread. Leaving the block drops the queued commands, and waits up to STOP_SECONDS
    for the current one. It is a daemon thread. Unlike a `ThreadPoolExecutor` thread, it does not keep the
    process alive while a model is still loading.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopping = False
        # The total seconds of finished commands, and the start time of the current one. They are one tuple,
        # so that other threads see both change at once.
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
        """Start a watchdog that exits the process if a command on this thread hangs.

        A command hangs if it runs for the step timeout while the counter `progress()` does not change. Call
        this after the model is loaded, since loading may take any time.
        """

        def command_progress() -> tuple[float, int] | None:
            _, started_at = self._busy
            return None if started_at is None else (started_at, progress())

        self._watchdog = Watchdog(step_timeout(settings, device), command_progress)

    @property
    def busy_seconds(self) -> float:
        """The total seconds that the thread has spent running commands, including loading the model."""
        seconds, since = self._busy
        return seconds if since is None else seconds + time.monotonic() - since

    def post(self, command: Callable[[], object]) -> None:
        """Queue a command, from any thread, without waiting for it.

        If the command raises, the model's state is unknown, so the thread ends and `watch` raises the
        exception.
        """
        self._commands.put(command)

    async def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the thread after all earlier commands, and return its result or re-raise."""
        future: asyncio.Future[T] = self._loop.create_future()

        def command() -> None:
            try:
                self.call_on_loop(_resolve, future, function(), None)
            except Exception as error:
                self.call_on_loop(_resolve, future, None, error)

        self.post(command)
        return await future

    def call_on_loop(self, callback: Callable[..., object], *args: object) -> None:
        """Schedule `callback(*args)` on the event loop, from any thread.

        Nothing happens if the loop has closed.
        """
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)

    def fail(self, error: BaseException) -> None:
        """Report a fatal error from any thread. The `watch` coroutine raises it, which ends the service."""
        self.call_on_loop(_resolve, self._fault, None, error)

    async def watch(self) -> None:
        """Wait until the thread has a fatal error, and raise it."""
        await self._fault

    def _run(self) -> None:
        try:
            while not self._stopping:
                command = self._commands.get()
                self._busy = self._busy[0], time.monotonic()
                command()
                # The command may refer to a large KV block, and the next one may be long in coming.
                del command
                self._busy = self.busy_seconds, None
        except BaseException as error:
            self.fail(error)


def _resolve(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
