"""Charges one request to its tenant's quotas: in advance, as its reply grows, and at its end."""

import asyncio

from gateway.admission.quotas import MINUTE, Cost, Quotas
from gateway.admission.tenants import Tenant
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Choice

# What each choice pays in advance if the request has no `max_tokens`.
LIKELY_REPLY_TOKENS = 256
# Beyond that, it pays for this many tokens at a time. Each payment is one call to Redis.
TOP_UP_TOKENS = 64
# A throttled request rereads the quota this often, because a refund may end its wait early.
RECHECK_SECONDS = 1.0


class Bill:
    """Keeps one request's payments ahead of its reply, and throttles it while its tenant is over quota."""

    def __init__(self, quotas: Quotas, tenant: Tenant, generation: Generation) -> None:
        self._quotas, self._tenant, self._generation = quotas, tenant, generation
        self._is_resumed = generation.journal is not None and generation.journal.is_resumed
        self._prompt_tokens = generation.usage().prompt_tokens
        likely = generation.request.max_tokens or LIKELY_REPLY_TOKENS
        self._advance_tokens = sum(min(choice.sampling.max_tokens, likely) for choice in generation.choices)
        # What `open` is about to pay for, or what a resumed stream paid for on its earlier connections.
        self._paid_reply_tokens = generation.generated_tokens if self._is_resumed else self._advance_tokens
        self._paid_journal_bytes = self._journal_bytes()
        self._metering: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Charge the prompt and the advance, or raise OverloadedError. A resumed stream is never refused."""
        tokens = self._prompt_tokens + self._advance_tokens
        if not self._is_resumed:
            await self._quotas.take(self._tenant, Cost(1, tokens, self._paid_journal_bytes))
        if quota := self._tenant.terms.tokens_per_minute:
            # A request larger than the whole quota is admitted when the quota is full. The overdraft that
            # this causes holds up later requests, and not its own reply.
            self._metering = asyncio.create_task(self._meter(quota, allowed_overdraft=max(tokens - quota, 0)))

    def close(self) -> None:
        """Settle the difference between what was paid and what was used."""
        if self._metering:
            self._metering.cancel()
        generation = self._generation
        self._pay_for(generation.generated_tokens)
        if not self._is_resumed:
            metrics = generation.revision.shared.metrics
            metrics.prompt_tokens.inc(self._prompt_tokens)
            metrics.cached_tokens.inc(generation.usage().cached_tokens)

    async def _meter(self, quota: int, allowed_overdraft: int) -> None:
        """Pay ahead whenever the reply outgrows what was paid, and then wait until the quota covers that."""
        generation, quotas, tenant = self._generation, self._quotas, self._tenant
        while True:
            await generation.wait_for_tokens(self._paid_reply_tokens + 1)
            if not (ahead := sum(map(_top_up, generation.choices))):
                return
            if payment := self._pay_for(generation.generated_tokens + ahead):
                await asyncio.shield(payment)
            if quotas.overdraft(tenant) > allowed_overdraft:
                generation.throttle()
                while (excess := quotas.overdraft(tenant) - allowed_overdraft) > 0:
                    await asyncio.sleep(min(MINUTE * excess / quota, RECHECK_SECONDS))
                    await quotas.refresh(tenant)
                generation.unthrottle()

    def _pay_for(self, reply_tokens: int) -> asyncio.Task[bool] | None:
        """Charge or refund in the background, so that this many tokens and the journal are paid for."""
        journal_bytes = self._journal_bytes()
        difference = Cost(0, reply_tokens - self._paid_reply_tokens, journal_bytes - self._paid_journal_bytes)
        self._paid_reply_tokens, self._paid_journal_bytes = reply_tokens, journal_bytes
        return self._quotas.settle(self._tenant, difference)

    def _journal_bytes(self) -> int:
        return self._generation.journal.size if self._generation.journal else 0


def _top_up(choice: Choice) -> int:
    """Return how many more of a choice's tokens to pay for."""
    left = 0 if choice.finish_reason else choice.sampling.max_tokens - len(choice.token_ids)
    return min(left, TOP_UP_TOKENS)
