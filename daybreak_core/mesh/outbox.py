"""Batches what many requests have to send on one gRPC stream into as few messages as possible."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

# A message takes no more entries once it is this large, so that its reader is never kept busy for long. An
# entry that is larger by itself gets a message of its own.
MAX_BATCH_BYTES = 64 << 10

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    """Holds the protobuf messages that wait for a stream's writer task. Adding to it never blocks.

    There is no timer. The first entry wakes the writer, which runs on the event loop's next turn. So a
    message has all that was added in the same turn, or while the previous message was being written.
    """

    def __init__(self, new_message: Callable[[], Message]) -> None:
        self._new_message = new_message
        self._messages: deque[Message] = deque()
        self._last_size = 0
        self._ready = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._messages)

    def reserve(self, size: int) -> Message:
        """Return the message to which the caller must now add an entry of about `size` bytes."""
        if not self._messages or self._last_size + size > MAX_BATCH_BYTES:
            self._messages.append(self._new_message())
            self._last_size = 0
            self.wake()
        self._last_size += size
        return self._messages[-1]

    def wake(self) -> None:
        """Make `wait` return, even if there is no message."""
        self._ready.set()

    async def wait(self) -> None:
        """Wait until there is a message, or until `wake` is called."""
        if not self._messages:
            await self._ready.wait()
        self._ready.clear()

    def pop(self) -> Message:
        """Remove and return the oldest message."""
        return self._messages.popleft()
