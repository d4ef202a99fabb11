"""Pauses generation for a request whose client reads too slowly or whose tenant is over its quota."""

import asyncio
from typing import Literal

from gateway.interrupt import Interrupt, InterruptScope

# "backlog": the client reads too slowly. "quota": the tenant's quota is overdrawn. "ended": for good.
PauseReason = Literal["backlog", "quota", "ended"]


class PausedError(Exception):
    """Signals to a running or queued choice that its request has been paused."""


class PauseGate:
    """Pauses a request's generation while its client is behind, its quota is overdrawn, or it has ended.

    A paused request's choices neither run on a worker nor wait in the queue.
    """

    def __init__(self) -> None:
        self.reasons: set[PauseReason] = set()
        self._unpaused = asyncio.Event()
        self._interrupt = Interrupt(PausedError)

    @property
    def is_idle(self) -> bool:
        """Whether none of the request's choices is running on a worker or waiting in the queue."""
        return self._interrupt.is_idle

    def add(self, reason: PauseReason) -> None:
        """Pause the request, and interrupt the choices that are running or queued."""
        if not self.reasons:
            self._unpaused.clear()
            self._interrupt.fire()
        self.reasons.add(reason)

    def remove(self, reason: PauseReason) -> None:
        """Withdraw a reason to pause. The choices go on once none is left."""
        self.reasons.discard(reason)
        if not self.reasons:
            self._unpaused.set()

    def while_unpaused(self) -> InterruptScope:
        """Return an async context manager that waits until the request is not paused, then runs its block.

        If the request is paused again meanwhile, the block is interrupted with PausedError.
        """
        return _WhileUnpaused(self)


class _WhileUnpaused(InterruptScope):
    """Implements the context manager of `PauseGate.while_unpaused`."""

    def __init__(self, gate: PauseGate) -> None:
        super().__init__(gate._interrupt)
        self._gate = gate

    async def __aenter__(self) -> None:
        while self._gate.reasons:
            await self._gate._unpaused.wait()
        await super().__aenter__()
