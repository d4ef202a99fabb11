"""Implements service discovery: each service renews a signed record in Redis, and reads all the others."""

import asyncio
import contextlib
import hmac
import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from redis.asyncio import Redis
from redis.exceptions import RedisError, ResponseError

from daybreak_core.mesh.addresses import is_loopback
from daybreak_core.mesh.redis_client import key_prefix
from daybreak_core.mesh.rpc import PROTOCOL_VERSION
from daybreak_core.mesh.traffic_split import TrafficSplit, TrafficSplits
from daybreak_core.mesh.zones import TLS_REMEDY, may_leave_zone, reaches
from daybreak_core.settings import DEFAULT_REVISION, Role, Settings
from daybreak_core.tasks import is_cancelling

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
EXPIRY_SECONDS = 5.0
# A record says when it was signed. One older than this many expiry periods is ignored as a replay.
MAX_RECORD_AGE_PERIODS = 3

State = Literal["starting", "ready", "draining"]

# This script renews one record, drops the expired ones and returns the rest. It reads only Redis's clock, so
# the hosts' clocks need not agree. A new or changed record is announced on the pub/sub channel.
_HEARTBEAT_SCRIPT = """
local records, deadlines = KEYS[1], KEYS[2]
local id, record, lifetime, channel, has_changed = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
    redis.call('HDEL', records, expired)
    redis.call('ZREM', deadlines, expired)
end
local before = redis.call('HGET', records, id)
redis.call('HSET', records, id, record)
redis.call('ZADD', deadlines, now + lifetime, id)
redis.call('PEXPIRE', records, lifetime)
redis.call('PEXPIRE', deadlines, lifetime)
if has_changed or not before then redis.call('PUBLISH', channel, id) end
return {before and 1 or 0, redis.call('HVALS', records), now}
"""


@dataclass(frozen=True)
class Member:
    """Holds the record that one service publishes about itself in Redis.

    The fields after `revision` are filled in by the time that the service is ready. Those that do not apply
    to its role stay empty or 0.
    """

    id: str
    role: Role
    pid: int
    address: str
    zone: str = ""
    state: State = "starting"
    model: str = ""
    # Empty for a gateway or a store node, since they serve every revision.
    revision: str = DEFAULT_REVISION
    # The fingerprint of the weights and numerics, in hexadecimal. Only workers with equal ones exchange KV.
    fingerprint: str = ""
    max_model_len: int = 0
    max_num_seqs: int = 0
    device: str = ""
    backend: str = ""
    # The sizes of one KV block, and of one checkpoint of recurrent state, which is 0 for a model with none.
    block_bytes: int = 0
    state_checkpoint_bytes: int = 0
    # For a decode worker, the digest of the tokenizer and chat template that it can send to a gateway.
    bundle: str = ""
    # For a store node: the id that is hashed to assign KV blocks to it, and the number of replicas per block.
    placement: str = ""
    replicas: int = 0
    # For one of a gateway's several API server processes, the id of that gateway. Such a record publishes
    # traffic splits, but is not listed as a service.
    parent: str = ""

    @property
    def service_id(self) -> str:
        """Return the id under which operators and other services know this process."""
        return self.parent or self.id

    @cached_property
    def site(self) -> tuple[str, str]:
        """Return the service's zone and host, which together identify its machine."""
        return self.zone, self.address.rpartition(":")[0]

    def serves(self, model: str, revision: str) -> bool:
        return self.revision == revision and self.model == model


class Membership:
    """Registers this service in Redis, and tracks which services (members) are alive, including this one.

    The attribute `me` is this service's own record. While Redis is unreachable, the last known list is kept.
    """

    def __init__(self, redis: Redis, settings: Settings, me: Member) -> None:
        self.me = me
        self._redis = redis
        self._token = (settings.mesh_token or "").encode()
        prefix = key_prefix(settings.deployment)
        self._records, self._deadlines = f"{prefix}members", f"{prefix}members:deadlines"
        self._channel = f"{prefix}members:changes"
        self._heartbeat_script = redis.register_script(_HEARTBEAT_SCRIPT)
        self._members: dict[str, Member] = {}
        self.splits = TrafficSplits()
        self._may_leave_zone = may_leave_zone(settings)
        # The reasons for ignoring records at the last heartbeat, so that each is logged once.
        self._ignore_reasons: set[str] = set()
        # What the last heartbeat published, and Redis's clock minus this host's monotonic one.
        self._published: dict[str, Any] = {}
        self._clock_offset: float | None = None
        # Until this monotonic time, a member that is missing from Redis is still kept.
        self._trust_absence_from = 0.0
        self.redis_away = False
        self.redis_error = ""  # The error with which Redis last failed.
        self._refresh_lock = asyncio.Lock()
        self._refresh_needed = asyncio.Event()
        self._changed = asyncio.Event()

    def all(self) -> list[Member]:
        return list(self._members.values())

    def ready(self, role: Role) -> list[Member]:
        """Return the live services of `role` that are in the state "ready" and that this service may call."""
        return [
            m for m in self._members.values() if m.role == role and m.state == "ready" and self.reaches(m)
        ]

    def reaches(self, member: Member) -> bool:
        """Return whether this service is allowed to call the service `member`.

        It is not if `member` is in another network zone (--zone) that is an edge zone, or that would have to
        be called without the required TLS.
        """
        return reaches(self.me.zone, member.zone) and not self.lacks_tls_to(member)

    def lacks_tls_to(self, member: Member) -> bool:
        """Return whether this service may not call `member` only because the call would need TLS.

        That is so if `member` is at a non-loopback address in another zone that is not an edge zone, and this
        service has neither mutual TLS nor --insecure.
        """
        if self._may_leave_zone or member.zone == self.me.zone or not reaches(self.me.zone, member.zone):
            return False
        return not is_loopback(member.site[1].strip("[]"))

    def find(self, name: str) -> Member | None:
        """Return the record of the live service whose id is `name`, or None."""
        return self._members.get(name)

    async def changed(self) -> None:
        """Wait until the list of live services changes, or Redis goes down.

        A change to a service's record counts, and so does a change to a model's traffic split between
        revisions.
        """
        await self._changed.wait()

    async def announce(self, me: Member) -> None:
        """Set this service's discovery record to `me`, and try to write it to Redis at once.

        The same round trip refreshes the list of live services. A Redis failure is not raised: it sets
        `redis_away`, and later heartbeats try again.
        """
        self.me = me
        await self._refresh()

    def announce_soon(self, me: Member) -> None:
        """Set this service's discovery record to `me`, and have it written to Redis in the background."""
        self.me = me
        self._refresh_needed.set()

    def describe(self, **facts: Any) -> None:
        """Set `Member` fields of this service's discovery record. The next heartbeat writes them to Redis."""
        self.me = replace(self.me, **facts)

    def propose(self, split: TrafficSplit) -> None:
        """Apply a new division of a model's traffic between revisions, and publish it to the other services.

        `split` is ignored unless it supersedes the one that is known for its model. It is written to Redis in
        the background, and a concurrent change from another gateway may still supersede it.
        """
        self.splits.adopt(split)
        self._publish_splits()

    def record_redis_failure(self, error: Exception) -> None:
        """Mark Redis as unreachable (`redis_away`) until a heartbeat next succeeds."""
        self.redis_error = str(error).rstrip(".")
        if not self.redis_away:
            logger.warning("Redis is away (%s). Going on with the last known members.", error)
            self.redis_away = True
            self._wake_waiters()

    async def run(self) -> None:
        """Keep this service registered in Redis, and keep the list of live services up to date.

        Sends a heartbeat each second, and whenever a service announces a change. Runs until cancelled.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while not is_cancelling():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._refresh_needed.wait()
                self._refresh_needed.clear()
                await self._refresh()
            raise asyncio.CancelledError

    async def leave(self) -> None:
        """Remove this service's record from Redis, and notify the other services.

        If Redis is unreachable, no error is raised and the record is left to expire.
        """
        if self.redis_away:
            return
        with contextlib.suppress(RedisError):  # The record then expires.
            async with self._redis.pipeline() as pipeline:
                pipeline.hdel(self._records, self.me.id)
                pipeline.zrem(self._deadlines, self.me.id)
                pipeline.publish(self._channel, self.me.id)
                await pipeline.execute()

    async def _listen(self) -> None:
        """Refresh the list of live services whenever a service announces a change over Redis pub/sub.

        If a message is lost, the next periodic heartbeat finds the change.
        """
        while not is_cancelling():
            with contextlib.suppress(RedisError):
                async with self._redis.pubsub() as subscription:
                    await subscription.subscribe(self._channel)
                    while not is_cancelling():
                        if await subscription.get_message(timeout=60):
                            self._refresh_needed.set()
            if not is_cancelling():
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _refresh(self) -> None:
        """Send one heartbeat to Redis, and update the live services and traffic splits from the reply.

        If Redis fails, the last known services are kept. Once Redis is back, services that it does not list
        are kept for `EXPIRY_SECONDS` more, so that they can register again.
        """
        async with self._refresh_lock:
            try:
                was_listed, records, now = await self._send_heartbeat()
            except RedisError as error:
                self.record_redis_failure(error)
                if isinstance(error, ResponseError):
                    # After a failover, open connections still lead to the old primary, which answers
                    # READONLY. New ones resolve the host name again.
                    with contextlib.suppress(RedisError):
                        await self._redis.connection_pool.disconnect(inuse_connections=False)
                self._update(self._members | {self.me.id: self.me})
                return
            if self.redis_away:
                logger.info("Redis is back.")
            if self.redis_away or (not was_listed and self._members):
                # Redis may have lost the records of live members, which need time to write them again.
                self._trust_absence_from = time.monotonic() + EXPIRY_SECONDS
            self.redis_away = False
            changes = self.splits.changes
            found = self._read_records(records, now)
            if self.splits.changes != changes:
                self._publish_splits()
            self._update(found if time.monotonic() >= self._trust_absence_from else self._members | found)

    async def _send_heartbeat(self) -> tuple[bool, list[bytes], float]:
        """Write this service's record to Redis with a new expiry time.

        Return whether Redis still had the previous record, the signed records of all live services, and
        Redis's clock in seconds.
        """
        if self._clock_offset is None or self.redis_away:
            seconds, microseconds = await self._redis.time()
            self._clock_offset = seconds + microseconds / 1e6 - time.monotonic()
        splits = self.splits.records(None if self.me.role == "gateway" else self.me.model)
        facts = {"protocol": PROTOCOL_VERSION, **asdict(self.me), "splits": splits}
        record = self.signed(
            json.dumps(facts | {"signed_at": time.monotonic() + self._clock_offset}).encode()
        )
        has_changed = int(facts != self._published)
        arguments = (self.me.id, record, int(EXPIRY_SECONDS * 1000), self._channel, has_changed)
        was_listed, records, milliseconds = await self._heartbeat_script(
            (self._records, self._deadlines), arguments
        )
        now = milliseconds / 1000
        # A late reply makes Redis's clock seem behind, so a new estimate lowers the old one only gradually.
        self._clock_offset = max(now - time.monotonic(), self._clock_offset - HEARTBEAT_SECONDS)
        self._published = facts
        return bool(was_listed), records, now

    def _publish_splits(self) -> None:
        self._refresh_needed.set()
        self._wake_waiters()

    def _update(self, members: dict[str, Member]) -> None:
        members = {name: member for name, member in members.items() if not member.parent}
        if members != self._members:
            self._members = dict(sorted(members.items()))
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _signature(self, body: bytes) -> bytes:
        return hmac.new(self._token, body, "sha256").hexdigest().encode()

    def signed(self, body: bytes) -> bytes:
        """Return `body` prefixed with its HMAC, keyed by the secret that the services share (--mesh-token).

        Someone who can write to Redis but lacks the secret therefore cannot forge a record.
        """
        return self._signature(body) + b" " + body

    def verified_body(self, record: bytes) -> bytes | None:
        """Check the HMAC that `signed` put before a record. Return the rest, or None if the HMAC is wrong."""
        signature, _, body = record.partition(b" ")
        return body if hmac.compare_digest(signature, self._signature(body)) else None

    def _read_records(self, records: list[bytes], now: float) -> dict[str, Member]:
        """Parse and verify the services' records from Redis, and return the valid ones by service id.

        The reason for ignoring a record is logged once. `now` is Redis's clock in seconds.
        """
        members, reasons = {}, set()
        for record in records:
            member = self._read_record(record, now)
            if isinstance(member, str):
                reasons.add(member)
                continue
            members[member.id] = member
            if self.lacks_tls_to(member):
                reasons.add(f"{member.id!r} in zone {member.zone!r}: that link needs TLS. {TLS_REMEDY}")
        for reason in reasons - self._ignore_reasons:
            logger.warning("Ignoring %s.", reason)
        self._ignore_reasons = reasons
        return members

    def _read_record(self, record: bytes, now: float) -> Member | str:
        """Parse and verify one service's record from Redis. Return it, or the reason for ignoring it.

        A valid record's traffic splits are adopted if they are newer. `now` is Redis's clock in seconds.
        """
        try:
            facts = json.loads(record.partition(b" ")[2])
            name = f"{facts['id']!r} at {facts['address']!r}"
            if facts["protocol"] != PROTOCOL_VERSION:
                return f"{name}: it speaks another protocol version. Run one release of Daybreak everywhere"
            if self.verified_body(record) is None:
                return (
                    f"{name}: it has another mesh token. Give every service the same --mesh-token. Without "
                    "one, all must run as one user on one host, or all have --insecure"
                )
            # Otherwise whoever can write to Redis could restore a dead worker's record and take its address.
            if now - facts["signed_at"] > MAX_RECORD_AGE_PERIODS * EXPIRY_SECONDS:
                return f"{name}: its record is a copy of an old one"
            self.splits.merge(facts.get("splits", ()))
            return Member(**{key: facts[key] for key in Member.__dataclass_fields__ if key in facts})
        except (ValueError, KeyError, TypeError, RecursionError):
            return "a record in Redis: it cannot be read"
