"""Which worker has which block. Redis keeps one set for each holder, and it is only ever a hint.

A set per holder, not an entry per block, means that one command keeps all of a worker's entries
alive, that a dead worker's entries are never read, and that a lost set is noticed and rebuilt.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from redis.asyncio import Redis
from redis.exceptions import RedisError

from kvstore.frame import Kind
from kvstore.keys import KEY_BYTES

logger = logging.getLogger(__name__)

LIFETIME_SECONDS = 30
REFRESH_SECONDS = 5.0
LOOKUP_SECONDS = 0.5
_BATCH = 4096
# In every set. Having to add it shows that Redis has lost the set.
_MARKER = b"whole"

# Holders evict a chain from its end, so bisection finds how much of it each one has. A hole makes
# the answer too long, which the fetch then finds out.
_LOOKUP = f"""
local chain, needs_snapshot = ARGV[1], ARGV[2] == '1'
local size = {KEY_BYTES}
local count, best, holder = #chain / size, 0, 0
local function has(set, kind, n)
    return redis.call('SISMEMBER', set, string.char(kind) .. chain:sub((n - 1) * size + 1, n * size)) == 1
end
for i, set in ipairs(KEYS) do
    if best < count and has(set, {Kind.BLOCK:d}, best + 1) then
        local low, high = best + 1, count
        while low < high do
            local middle = math.ceil((low + high) / 2)
            if has(set, {Kind.BLOCK:d}, middle) then low = middle else high = middle - 1 end
        end
        while needs_snapshot and low > best and not has(set, {Kind.SNAPSHOT:d}, low) do low = low - 1 end
        if low > best then best, holder = low, i end
    end
end
return {{holder, best}}
"""


@dataclass(frozen=True)
class Hit:
    holder: str
    blocks: int  # How many of the keys that were looked up it has, from the first.


class BlockIndex:
    """Publishes one holder's keys, and looks up those of others. While Redis is away, all is a miss."""

    def __init__(
        self, redis: Redis, key_prefix: str, holder: str, contents: Callable[[], Iterable[tuple[Kind, bytes]]]
    ) -> None:
        self._redis = redis
        self._prefix = f"{key_prefix}blocks:"
        self._set = self._prefix + holder
        self._contents = contents
        self._lookup = redis.register_script(_LOOKUP)
        self._changes: dict[bytes, bool] = {}
        self._wake = asyncio.Event()
        self._away = False

    def note(self, kind: Kind, key: bytes, present: bool) -> None:
        self._changes[bytes([kind]) + key] = present
        self._wake.set()

    async def find(self, keys: Sequence[bytes], holders: Sequence[str], *, with_snapshot: bool) -> Hit | None:
        """The holder with the longest run of `keys`, the earliest among equals, in one round trip."""
        if self._away or not keys or not holders:
            return None
        sets = [self._prefix + holder for holder in holders]
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                number, blocks = await self._lookup(sets, (b"".join(keys), int(with_snapshot)))
        except (RedisError, TimeoutError) as error:
            logger.debug("An index look-up failed: %r", error)
            self._away = (
                True  # Later requests do not wait for Redis. The publisher finds out when it is back.
            )
            self._wake.set()
            return None
        return Hit(holders[number - 1], blocks) if blocks else None

    async def run(self) -> None:
        """Publish changes as they come and keep the set alive, until cancelled."""
        task = asyncio.current_task()
        assert task is not None
        in_step = False
        while not task.cancelling():  # The Redis client may swallow a cancellation.
            self._wake.clear()
            changes, self._changes = self._changes, {}
            try:
                if not (in_step and await self._write(changes)):
                    await self._redis.unlink(self._set)
                    await self._write({bytes([kind]) + key: True for kind, key in self._contents()})
                in_step, self._away = True, False
            except RedisError as error:
                logger.debug("The index could not be written: %r", error)
                in_step, self._away = False, True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_SECONDS):
                    await self._wake.wait()
        raise asyncio.CancelledError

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
