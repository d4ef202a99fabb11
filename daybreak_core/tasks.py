"""What asyncio leaves to its users."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable
from typing import Any, TypeVar, cast

T = TypeVar("T")


async def first_of(*works: Awaitable[object]) -> None:
    """Run them until one returns or raises, then cancel the others and wait for them."""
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
    """Cancel a task, or mark its failure as seen."""
    if not task.cancel() and not task.cancelled():
        task.exception()


def is_cancelling() -> bool:
    """A loop that calls Redis must ask, since the client may swallow a cancellation."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def closing_responses(call: AsyncIterable[T]) -> contextlib.aclosing[AsyncGenerator[T, None]]:
    """A gRPC call and its unfinished iterator hold each other, until a rare full collection."""
    return contextlib.aclosing(cast(AsyncGenerator[T, None], aiter(call)))
