"""Maintains the Redis index from KV block hashes to the services that hold them.

The index is only a hint: a service may have evicted a block that the index still lists.

Each worker and store node has one Redis set, `daybreak:1:DEPLOYMENT:blocks:SERVICE_ID`. The set lists the
names (a kind's byte and a hash) of everything that the service caches, so the cache budgets bound the set's
size. The service writes changes in the background, and renews the set's 30-second lifetime at least every 5
seconds.

With a set per service, instead of an entry per block, one command keeps all of a service's entries alive, a
dead service's entries are never read, and a lost set is noticed and rebuilt.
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
# The pause between writes, so that blocks that arrive in a stream are published together.
PAUSE_SECONDS = 0.01
_BATCH = 4096
# A marker that is in every set. If adding it succeeds, Redis has lost the set, which is then written again.
_MARKER = b"whole"


def set_name(key_prefix: str, member_id: str) -> str:
    """Return the key of the Redis set that lists the KV blocks cached by the service `member_id`."""
    return f"{key_prefix}blocks:{member_id}"


class BlockIndex:
    """Publishes to a Redis set which KV blocks this service has cached, so that peers can find them.

    The constructor's `contents` returns the names of all cached blocks, for when the set has to be rebuilt.
    """

    def __init__(
        self, redis: Redis, key_prefix: str, member_id: str, contents: Callable[[], Iterable[bytes]]
    ) -> None:
        self._redis = redis
        self._set = set_name(key_prefix, member_id)
        self._contents = contents
        self._changes: dict[bytes, bool] = {}
        self._wake = asyncio.Event()
        self._is_synced = False

    def record(self, name: bytes, present: bool) -> None:
        """Queue an index update: this service has cached (`present`) or evicted the KV block `name`."""
        self._changes[name] = present
        self._wake.set()

    async def run(self) -> None:
        """Keep this service's list of cached KV blocks in Redis current and unexpired, until cancelled."""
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
        """Write the queued additions and removals of KV blocks to this service's set in Redis.

        If Redis has lost the set or an earlier write failed, rewrite the whole set. A Redis failure is not
        raised, and leaves that rewrite to the next call.
        """
        self._wake.clear()
        changes, self._changes = self._changes, {}
        try:
            if not (self._is_synced and await self._write(changes)):
                await self._redis.unlink(self._set)
                await self._write(dict.fromkeys(self._contents(), True))
            self._is_synced = True
        except RedisError as error:
            logger.debug("The index could not be written: %r", error)
            self._is_synced = False

    async def _write(self, changes: dict[bytes, bool]) -> bool:
        """Add (True) or remove (False) block names in this service's Redis set, and renew its expiry.

        Return False if Redis had lost the set. The changes go in small batches, so that Redis keeps answering
        other clients.
        """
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
