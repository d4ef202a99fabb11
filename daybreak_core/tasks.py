"""Provides small helpers for racing, cancelling and cleaning up asyncio tasks."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable
from typing import Any, TypeVar, cast

T = TypeVar("T")


async def first_of(*works: Awaitable[object]) -> None:
    """Run the awaitables concurrently until one finishes, then cancel the others and wait for them.

    If the one that finished raised an exception, it is raised here.
    """
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            discard(task)
        await asyncio.wait(tasks)
    for task in ended:
        task.result()


def discard(task: asyncio.Future[Any]) -> None:
    """Cancel a task. If it has already failed, retrieve its exception so that asyncio does not log it."""
    if not task.cancel() and not task.cancelled():
        task.exception()


def is_cancelling() -> bool:
    """Return whether the current task has been asked to cancel.

    A loop that calls Redis must check this, because the Redis client may swallow the CancelledError. Outside
    a task, the result is False.
    """
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def closing_responses(call: AsyncIterable[T]) -> contextlib.aclosing[AsyncGenerator[T, None]]:
    """Return a context manager that gives a streaming gRPC call's response iterator, and closes it on exit.

    A call and its unfinished iterator form a reference cycle, which only a full garbage collection frees.
    """
    return contextlib.aclosing(cast(AsyncGenerator[T, None], aiter(call)))
