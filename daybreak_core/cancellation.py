"""Runs work in a thread so that cancelling the task which awaits it also stops the work."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")

_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)


class _WorkCancelled(BaseException):
    """Unwinds cancelled work. It is not an `Exception`, so handlers for bad input do not catch it."""


def raise_if_cancelled() -> None:
    """Abort the calling thread's work if the asyncio task that awaits the work has been cancelled.

    Long work calls this between steps, because a thread cannot be interrupted from outside. It does nothing
    in code that `run_cancellable` did not start.
    """
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise _WorkCancelled


async def run_cancellable(work: Callable[[], T], executor: Executor | None = None) -> T:
    """Run `work` in a thread, and return its result.

    If the task is cancelled, the work stops at its next `raise_if_cancelled`. The cancellation propagates
    only after that, so a semaphore held around this call counts the threads that really run. The thread comes
    from `executor`, or from the event loop's default executor if that is None.
    """
    cancelled = threading.Event()

    def run() -> T:
        _cancelled.set(cancelled)
        raise_if_cancelled()
        return work()

    result = asyncio.get_running_loop().run_in_executor(executor, contextvars.copy_context().run, run)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        cancelled.set()
        with contextlib.suppress(_WorkCancelled, Exception):
            await result
        raise
    finally:
        del result  # Its exception refers to this frame. The cycle would keep the work's memory.
