"""Lets one task end a block of code that another task is running."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Interrupt:
    """Lets one task interrupt others: `fire` raises `error_type` in every task that is inside `scope()`.

    This works like `asyncio.timeout` with a trigger instead of a clock: the block is cancelled at its current
    `await`, and its task then handles an ordinary exception. `fire` only schedules that, so none of the
    interrupted code runs during the call.
    """

    def __init__(self, error_type: type[Exception]) -> None:
        self._error_type = error_type
        self._scopes: dict[asyncio.Timeout, None] = {}  # A set that keeps the order of entry.

    @property
    def is_idle(self) -> bool:
        """Whether no task is inside `scope()`."""
        return not self._scopes

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        """Run a block that `fire` can interrupt."""
        timeout = asyncio.timeout(None)
        self._scopes[timeout] = None
        try:
            async with timeout:
                yield
        except TimeoutError:
            if timeout.expired():
                raise self._error_type from None
            raise
        finally:
            del self._scopes[timeout]

    def fire(self) -> None:
        """Interrupt the blocks that are running now. Blocks that begin later are not affected."""
        for timeout in self._scopes:
            if not timeout.expired():
                timeout.reschedule(0)
