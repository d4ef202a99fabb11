"""Lets one task end a block of code that another task is running."""

import asyncio
from typing import Any


class Interrupt:
    """Lets one task interrupt others: `fire` raises `error_type` in every task that is inside `scope()`.

    This works like `asyncio.timeout` with a trigger instead of a clock: the block is cancelled at its current
    `await`, and its task then handles an ordinary exception. `fire` only schedules that, so none of the
    interrupted code runs during the call.
    """

    def __init__(self, error_type: type[Exception]) -> None:
        self._error_type = error_type
        self._scopes: dict[InterruptScope, None] = {}  # A set that keeps the order of entry.

    @property
    def is_idle(self) -> bool:
        """Whether no task is inside `scope()`."""
        return not self._scopes

    def scope(self) -> "InterruptScope":
        """Return an async context manager whose block `fire` can interrupt."""
        return InterruptScope(self)

    def fire(self) -> None:
        """Interrupt the blocks that are running now. Blocks that begin later are not affected."""
        for scope in self._scopes:
            scope.schedule_cancellation()


class InterruptScope:
    """Runs one `async with` block that an `Interrupt` can end.

    Every request enters several of these, so this is a class and not a slower `asynccontextmanager`.
    """

    _task: asyncio.Task[Any]
    _earlier_cancellations: int
    _scheduled: asyncio.Handle | None = None
    _has_cancelled = False

    def __init__(self, interrupt: Interrupt) -> None:
        self._interrupt = interrupt

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancellations = task, task.cancelling()
        self._interrupt._scopes[self] = None

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        del self._interrupt._scopes[self]
        task = self._task
        del self._task  # A failed task refers to the frame that holds this object.
        if self._scheduled:
            self._scheduled.cancel()
            self._scheduled = None
        # If something else has cancelled the task too, that cancellation must go on.
        is_only_cause = self._has_cancelled and task.uncancel() <= self._earlier_cancellations
        del task
        if is_only_cause and error_type is asyncio.CancelledError:
            raise self._interrupt._error_type from None

    def schedule_cancellation(self) -> None:
        """Cancel the block soon, unless it ends first. It is cancelled at most once."""
        self._scheduled = self._scheduled or self._task.get_loop().call_soon(self._cancel)

    def _cancel(self) -> None:
        self._has_cancelled = True
        self._task.cancel()
