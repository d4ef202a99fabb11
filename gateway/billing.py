"""Charges one request to its tenant's quotas: in advance, as its reply grows, and at its end."""

import asyncio
from dataclasses import replace

from gateway.generation import Generation
from gateway.quotas import Cost, Quotas
from gateway.tenants import Tenant

# What each choice pays in advance if the request has no `max_tokens`.
LIKELY_REPLY_TOKENS = 256
# Beyond that, it pays for this many tokens at a time. Each payment is one call to Redis.
TOP_UP_TOKENS = 64


class Bill:
    """What a request has paid. A resumed stream has paid for its prompt and its reply so far."""

    def __init__(self, quotas: Quotas, tenant: Tenant, generation: Generation) -> None:
        self._quotas, self._tenant, self._generation = quotas, tenant, generation
        self._is_resumed = generation.journal is not None and generation.journal.is_resumed
        self._paid = self._owed(is_over=self._is_resumed and not self._unfinished_choices())
        self._metering: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Take the advance, or raise OverloadedError. A resumption is never refused for its quota."""
        if not self._is_resumed:
            tokens = self._generation.usage().prompt_tokens + self._paid.tokens
            await self._quotas.take(self._tenant, replace(self._paid, requests=1, tokens=tokens))
        if self._tenant.terms.tokens_per_minute:
            self._metering = asyncio.create_task(self._meter())

    def close(self) -> None:
        """Settle the difference between what was paid and what was used."""
        if self._metering:
            self._metering.cancel()
        generation = self._generation
        self._pay(self._owed(is_over=not generation.journal or not self._unfinished_choices()))
        if not self._is_resumed:
            usage, metrics = generation.usage(), generation.revision.shared.metrics
            metrics.prompt_tokens.inc(usage.prompt_tokens)
            metrics.cached_tokens.inc(usage.cached_tokens)

    async def _meter(self) -> None:
        """Pay ahead whenever the reply outgrows what was paid, and pause it while the quota is overdrawn."""
        generation = self._generation
        while True:
            await generation.wait_for_tokens(self._paid.tokens + 1)
            if not (unfinished := self._unfinished_choices()):
                return
            owed = self._owed(is_over=False)
            if payment := self._pay(replace(owed, tokens=owed.tokens + TOP_UP_TOKENS * unfinished)):
                await asyncio.shield(payment)
            if seconds := self._quotas.overdrawn_seconds(self._tenant):
                await generation.throttle(seconds)

    def _pay(self, total: Cost) -> asyncio.Task[bool] | None:
        paid, self._paid = self._paid, total
        return self._quotas.settle(
            self._tenant, Cost(0, total.tokens - paid.tokens, total.stored - paid.stored)
        )

    def _owed(self, *, is_over: bool) -> Cost:
        """Return the cost of the reply so far. One that may yet go on owes at least its likely length."""
        generation = self._generation
        tokens = generation.generated_tokens
        if not is_over:
            likely = generation.request.max_tokens or LIKELY_REPLY_TOKENS
            tokens = max(
                tokens, sum(min(choice.sampling.max_tokens, likely) for choice in generation.choices)
            )
        return Cost(0, tokens, generation.journal.size if generation.journal else 0)

    def _unfinished_choices(self) -> int:
        return sum(not choice.finish_reason for choice in self._generation.choices)
