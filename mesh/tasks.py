"""Two things that asyncio leaves to its users."""

import asyncio
from collections.abc import Awaitable
from typing import Any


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
