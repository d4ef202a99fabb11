"""Tenants' quotas, which all gateways draw on through Redis.

A quota is a bucket that holds a minute's worth and refills evenly. Its whole state is a debt: the
seconds until it is full again.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from redis.exceptions import RedisError

from daybreak_core.mesh.node import Node
from gateway.admission.tenants import Tenant
from gateway.errors import OverloadedError

MINUTE = 60.0
# Keeps rounding from refusing the last request of a burst.
SLACK = 1e-6

# Draws on all the buckets or none, by Redis's clock. A bucket that Redis has lost, or that was drawn on
# while it was away, is raised to the caller's copy.
_CHARGE = f"""
local clock = redis.call('TIME')
local now, must_fit, was_alone = clock[1] + clock[2] / 1e6, ARGV[1] == '1', ARGV[2] == '1'
local debts, fits = {{}}, true
for i, key in ipairs(KEYS) do
    local full_at, cost = redis.call('GET', key), tonumber(ARGV[2 * i + 1])
    local copy = (was_alone or not full_at) and tonumber(ARGV[2 * i + 2]) or 0
    debts[i] = math.max((full_at or 0) - now, copy)
    fits = fits and not (must_fit and debts[i] + math.min(cost, {MINUTE}) > {MINUTE + SLACK})
end
for i, key in ipairs(KEYS) do
    local debt = math.max(debts[i] + (fits and ARGV[2 * i + 1] or 0), 0)
    redis.call('SET', key, string.format('%.6f', now + debt), 'EX', math.ceil(debt + {MINUTE}))
    debts[i] = tostring(debt)
end
return {{fits and 1 or 0, debts}}
"""


@dataclass(frozen=True)
class Cost:
    requests: int
    tokens: int
    stored: int  # Bytes of a resumable stream's journal.


@dataclass
class _Mirror:
    """This gateway's copy of a bucket."""

    full_at: float = 0

    @property
    def debt(self) -> float:
        return max(self.full_at - time.monotonic(), 0)

    def set(self, debt: float) -> None:
        self.full_at = time.monotonic() + debt


@dataclass(frozen=True)
class _Charge:
    unit: str
    limit: int
    seconds: float
    mirror: _Mirror

    @property
    def wait(self) -> float:
        """Until it fits. One that is larger than the bucket fits a full one."""
        return self.mirror.debt + min(self.seconds, MINUTE) - MINUTE


class Quotas:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._script = node.redis.register_script(_CHARGE)
        self._mirrors: dict[tuple[str, str], _Mirror] = {}
        self._charged_alone: set[str] = set()
        self._settling: set[asyncio.Task[bool]] = set()

    async def take(self, tenant: Tenant, cost: Cost) -> None:
        """Takes all or nothing. A request that no quota covers costs no round trip."""
        charges = self._charges(tenant, cost)
        if charges and not await self._charge(tenant, charges, must_fit=True):
            worst = max(charges, key=lambda charge: charge.wait)
            wait, unit = max(worst.wait, 0.001), worst.unit.replace("_", " ")
            raise OverloadedError(
                f"The tenant {tenant.name} has used its {worst.limit:,} {unit} a minute. "
                f"Try again in {wait:.1f} s.",
                "rate_limit_exceeded",
                wait,
            )

    def settle(self, tenant: Tenant, difference: Cost) -> asyncio.Task[bool] | None:
        """Add, or give back, the difference between what was used and what was taken, in the background."""
        if not (charges := self._charges(tenant, difference)):
            return None
        task = asyncio.create_task(self._charge(tenant, charges, must_fit=False))
        self._settling.add(task)
        task.add_done_callback(self._settling.remove)
        return task

    def overdraft(self, tenant: Tenant) -> float:
        """Return by how many tokens the tenant is over its quota, as far as this gateway knows."""
        seconds = self._mirror(tenant, "tokens").debt - MINUTE
        return max(seconds, 0) / MINUTE * (tenant.terms.tokens_per_minute or 0)

    async def refresh(self, tenant: Tenant) -> None:
        """Read the token quota from Redis, to learn of other gateways' charges and refunds."""
        nothing = _Charge("tokens", tenant.terms.tokens_per_minute or 0, 0, self._mirror(tenant, "tokens"))
        await self._charge(tenant, [nothing], must_fit=False)

    def _mirror(self, tenant: Tenant, unit: str) -> _Mirror:
        return self._mirrors.setdefault((tenant.name, unit), _Mirror())

    def _charges(self, tenant: Tenant, cost: Cost) -> list[_Charge]:
        quotas = (
            ("requests", tenant.terms.requests_per_minute, cost.requests),
            ("tokens", tenant.terms.tokens_per_minute, cost.tokens),
            ("resumable_bytes", tenant.terms.resumable_bytes_per_minute, cost.stored),
        )
        return [
            _Charge(unit, limit, MINUTE * count / limit, self._mirror(tenant, unit))
            for unit, limit, count in quotas
            if limit and count
        ]

    async def _charge(self, tenant: Tenant, charges: Sequence[_Charge], *, must_fit: bool) -> bool:
        keys = [f"{self._node.key_prefix}quota:{tenant.name}:{charge.unit}" for charge in charges]
        arguments: list[float] = [int(must_fit), int(tenant.name in self._charged_alone)]
        arguments += [number for charge in charges for number in (charge.seconds, charge.mirror.debt)]
        with contextlib.suppress(RedisError):
            fits, debts = await self._node.ask_redis(lambda: self._script(keys, arguments))
            self._charged_alone.discard(tenant.name)
            for charge, debt in zip(charges, debts, strict=True):
                charge.mirror.set(float(debt))
            return bool(fits)
        # Alone, a gateway assumes that each of the others is drawing as much.
        self._charged_alone.add(tenant.name)
        if must_fit and any(charge.wait > SLACK for charge in charges):
            return False
        gateways = max(len(self._node.members.ready("gateway")), 1)
        for charge in charges:
            charge.mirror.set(charge.mirror.debt + gateways * charge.seconds)
        return True
