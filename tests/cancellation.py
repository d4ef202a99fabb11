"""Checks that long work gives up when the task that awaits it is cancelled."""

import asyncio
import threading

from daybreak_core.cancellation import run_cancellable


def stops_when_cancelled(work):
    """Start `work` in a thread, cancel it at once, and return whether it ended before it was done."""
    started, finished = threading.Event(), threading.Event()

    def run():
        started.set()
        work()
        finished.set()

    async def cancel():
        task = asyncio.create_task(run_cancellable(run))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    return not finished.is_set()
