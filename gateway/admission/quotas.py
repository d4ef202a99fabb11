"""Implements tenants' per-minute quotas as token buckets that all gateways share through Redis.

A bucket holds one minute's quota of requests, tokens or bytes, and refills evenly. Its whole state is one
number, called its debt: the seconds until the bucket is full again. While Redis is unreachable, each gateway
uses its local copy of the buckets. With several API servers, that is the coordinator's copy.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from redis.exceptions import RedisError

from daybreak_core.mesh.node import Node
from gateway.admission.tenants import Tenant
from gateway.api_servers.client import CoordinatorClient
from gateway.api_servers.messages import ChargeOffline
from gateway.errors import OverloadedError

MINUTE = 60.0
# Keeps a rounding error from rejecting the last request of a burst.
SLACK = 1e-6

# Charges all the buckets or none, by Redis's clock. If Redis has lost a bucket, or the bucket was charged
# while Redis was away, its debt is raised to that of the caller's local copy.
_CHARGE = f"""
local clock = redis.call('TIME')
local now, must_fit, was_offline = clock[1] + clock[2] / 1e6, ARGV[1] == '1', ARGV[2] == '1'
local debts, fits = {{}}, true
for i, key in ipairs(KEYS) do
    local full_at, cost = redis.call('GET', key), tonumber(ARGV[2 * i + 1])
    local copy = (was_offline or not full_at) and tonumber(ARGV[2 * i + 2]) or 0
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
class QuotaCost:
    """Holds an amount to charge to each of a tenant's three quotas. A negative amount is a refund."""

    requests: int
    tokens: int
    journal_bytes: int  # Only a resumable stream has any.


@dataclass
class _LocalBucket:
    """Holds this gateway's copy of one quota's token bucket, as the monotonic time when it will be full."""

    full_at: float = 0

    @property
    def debt(self) -> float:
        return max(self.full_at - time.monotonic(), 0)

    def set(self, debt: float) -> None:
        self.full_at = time.monotonic() + debt


@dataclass(frozen=True)
class _Charge:
    """Describes a charge to one quota's token bucket. `seconds` is the time to refill the charged amount."""

    unit: str
    limit: int
    seconds: float
    bucket: _LocalBucket

    @property
    def wait(self) -> float:
        """The seconds until the token bucket has refilled enough for this charge.

        The value is zero or negative if the charge fits now. A charge that is larger than the whole bucket
        needs only a full bucket.
        """
        return _wait(self.bucket.debt, self.seconds)


def _wait(debt: float, seconds: float) -> float:
    return debt + min(seconds, MINUTE) - MINUTE


class Quotas:
    """Charges and refunds tenants' per-minute quotas: requests, tokens, and bytes saved to resume streams."""

    def __init__(self, node: Node, coordinator: CoordinatorClient | None = None) -> None:
        self._node, self._coordinator = node, coordinator
        self._script = node.redis.register_script(_CHARGE)
        self._buckets: dict[tuple[str, str], _LocalBucket] = {}
        self._charged_offline: set[str] = set()
        self._settling: set[asyncio.Task[bool]] = set()

    async def take(self, tenant: Tenant, cost: QuotaCost) -> None:
        """Charge the whole cost, or charge nothing and raise OverloadedError if any quota lacks room.

        A cost that is larger than a whole quota is accepted when that quota is entirely unused, and overdraws
        it. Redis is not called if the tenant has no quota on any part of the cost.
        """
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

    def settle(self, tenant: Tenant, difference: QuotaCost) -> asyncio.Task[bool] | None:
        """Charge or refund `difference` in the background, even if that puts the tenant over its quota.

        Returns the background task, or None if no quota of the tenant is affected.
        """
        if not (charges := self._charges(tenant, difference)):
            return None
        task = asyncio.create_task(self._charge(tenant, charges, must_fit=False))
        self._settling.add(task)
        task.add_done_callback(self._settling.remove)
        return task

    def overdraft(self, tenant: Tenant) -> float:
        """Return by how many tokens the tenant is over its quota, as far as this gateway knows.

        The result is 0 if the tenant is within its token quota, or has none.
        """
        seconds = self._bucket(tenant.name, "tokens").debt - MINUTE
        return max(seconds, 0) / MINUTE * (tenant.terms.tokens_per_minute or 0)

    async def refresh(self, tenant: Tenant) -> None:
        """Read the token quota from Redis, to learn of other gateways' charges and refunds."""
        nothing = _Charge(
            "tokens", tenant.terms.tokens_per_minute or 0, 0, self._bucket(tenant.name, "tokens")
        )
        await self._charge(tenant, [nothing], must_fit=False)

    def charge_offline(
        self, tenant: str, amounts: Sequence[tuple[str, float, float]], *, must_fit: bool
    ) -> tuple[bool, list[float]]:
        """Charge the local buckets as Redis would charge its own. Return whether that fit, and the debts.

        Each amount is a unit, the seconds to charge, and a debt that the bucket is known to have at least. It
        is charged once for each ready gateway, as if each of the others were charging as much.
        """
        buckets = [self._bucket(tenant, unit) for unit, _, _ in amounts]
        debts = [max(bucket.debt, known) for bucket, (_, _, known) in zip(buckets, amounts, strict=True)]
        costs = [seconds for _, seconds, _ in amounts]
        fits = not must_fit or max(map(_wait, debts, costs)) <= SLACK
        times = max(len(self._node.members.ready("gateway")), 1) if fits else 0
        for bucket, debt, cost in zip(buckets, debts, costs, strict=True):
            bucket.set(debt + times * cost)
        return fits, [bucket.debt for bucket in buckets]

    def _bucket(self, tenant: str, unit: str) -> _LocalBucket:
        return self._buckets.setdefault((tenant, unit), _LocalBucket())

    def _charges(self, tenant: Tenant, cost: QuotaCost) -> list[_Charge]:
        quotas = (
            ("requests", tenant.terms.requests_per_minute, cost.requests),
            ("tokens", tenant.terms.tokens_per_minute, cost.tokens),
            ("resumable_bytes", tenant.terms.resumable_bytes_per_minute, cost.journal_bytes),
        )
        return [
            _Charge(unit, limit, MINUTE * count / limit, self._bucket(tenant.name, unit))
            for unit, limit, count in quotas
            if limit and count
        ]

    async def _charge(self, tenant: Tenant, charges: Sequence[_Charge], *, must_fit: bool) -> bool:
        """Apply the charges and return True, or return False if `must_fit` and one of them does not fit.

        Nothing is charged if the result is False. While Redis is unreachable, `charge_offline` is used.
        """
        keys = [f"{self._node.key_prefix}quota:{tenant.name}:{charge.unit}" for charge in charges]
        was_offline = tenant.name in self._charged_offline
        arguments: list[float] = [int(must_fit), int(was_offline)]
        arguments += [number for charge in charges for number in (charge.seconds, charge.bucket.debt)]
        try:
            fits, debts = await self._node.ask_redis(lambda: self._script(keys, arguments))
            self._charged_offline.discard(tenant.name)
        except RedisError:
            self._charged_offline.add(tenant.name)
            # Only the first charge passes on what Redis last said. Later, that would undo others' refunds.
            amounts = [(each.unit, each.seconds, 0 if was_offline else each.bucket.debt) for each in charges]
            if self._coordinator:
                fits, debts = await self._coordinator.link.call(ChargeOffline(tenant.name, amounts, must_fit))
            else:
                fits, debts = self.charge_offline(tenant.name, amounts, must_fit=must_fit)
        for charge, debt in zip(charges, debts, strict=True):
            charge.bucket.set(float(debt))
        return bool(fits)
