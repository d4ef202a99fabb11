"""Who has which block. Redis keeps one set for each holder, and it is only ever a hint.

A set per holder, not an entry per block, means that one command keeps all of a holder's entries
alive, that a dead holder's entries are never read, and that a lost set is noticed and rebuilt.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable

from redis.asyncio import Redis
from redis.exceptions import RedisError

logger = logging.getLogger(__name__)

LIFETIME_SECONDS = 30
REFRESH_SECONDS = 5.0
# Blocks that arrive in a stream are published together.
PAUSE_SECONDS = 0.01
_BATCH = 4096
# In every set. Having to add it shows that Redis has lost the set.
_MARKER = b"whole"


def set_name(key_prefix: str, holder: str) -> str:
    """Its members are `Label.name`s."""
    return f"{key_prefix}blocks:{holder}"


class BlockIndex:
    """Publishes what one holder has."""

    def __init__(
        self, redis: Redis, key_prefix: str, holder: str, contents: Callable[[], Iterable[bytes]]
    ) -> None:
        self._redis = redis
        self._set = set_name(key_prefix, holder)
        self._contents = contents
        self._changes: dict[bytes, bool] = {}
        self._wake = asyncio.Event()
        self._in_step = False

    def note(self, name: bytes, present: bool) -> None:
        self._changes[name] = present
        self._wake.set()

    async def run(self) -> None:
        """Publish changes as they come and keep the set alive, until cancelled."""
        task = asyncio.current_task()
        assert task is not None
        while not task.cancelling():  # The Redis client may swallow a cancellation.
            await self.publish()
            await asyncio.sleep(PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await self._wake.wait()
        raise asyncio.CancelledError

    async def publish(self) -> None:
        """Write the changes, or the whole set if Redis may have missed any."""
        self._wake.clear()
        changes, self._changes = self._changes, {}
        try:
            if not (self._in_step and await self._write(changes)):
                await self._redis.unlink(self._set)
                await self._write(dict.fromkeys(self._contents(), True))
            self._in_step = True
        except RedisError as error:
            logger.debug("The index could not be written: %r", error)
            self._in_step = False

    async def _write(self, changes: dict[bytes, bool]) -> bool:
        """Whether the set was still there. Each batch is small, so that Redis keeps answering others."""
        entries = list(changes.items())
        intact = True
        for start in range(0, max(len(entries), 1), _BATCH):
            batch = entries[start : start + _BATCH]
            async with self._redis.pipeline() as pipeline:
                pipeline.sadd(self._set, _MARKER)
                if added := [entry for entry, present in batch if present]:
                    pipeline.sadd(self._set, *added)
                if removed := [entry for entry, present in batch if not present]:
                    pipeline.srem(self._set, *removed)
                pipeline.expire(self._set, LIFETIME_SECONDS)
                marker_was_new, *_ = await pipeline.execute()
            intact = intact and not marker_was_new
        return intact
