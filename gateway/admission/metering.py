"""Charges a request's tokens to its tenant's quotas as the reply grows, and refunds what goes unused."""

import asyncio

from gateway.admission.quotas import MINUTE, QuotaCost, Quotas
from gateway.admission.tenants import Tenant
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Choice

# The tokens that each choice pays for in advance if the request has no `max_tokens`.
LIKELY_REPLY_TOKENS = 256
# After the advance, a choice pays for this many tokens at a time. Each payment is one call to Redis.
TOP_UP_TOKENS = 64
# A throttled request rereads the quota this often, because a refund may end its wait early.
RECHECK_SECONDS = 1.0


class QuotaMeter:
    """Charges one request's reply tokens to its tenant's quota shortly before they are generated.

    Whenever the reply outgrows what was paid for, the meter charges for more. If that leaves the tenant over
    its token quota, the request is paused until the quota has refilled enough. Constructing a meter charges
    nothing: the caller charges `initial_cost` for a new request.
    """

    def __init__(self, quotas: Quotas, tenant: Tenant, generation: Generation, *, is_resumed: bool) -> None:
        self._quotas, self._tenant, self._generation = quotas, tenant, generation
        self._is_resumed = is_resumed
        self._prompt_tokens = generation.usage().prompt_tokens
        likely = generation.request.max_tokens or LIKELY_REPLY_TOKENS
        advance = sum(min(choice.sampling.max_tokens, likely) for choice in generation.choices)
        # What admission is about to charge for, or what a resumed stream paid on its earlier connections.
        self._paid_reply_tokens = generation.num_generated_tokens if is_resumed else advance
        self._paid_journal_bytes = self._journal_bytes()
        # What a new request must pay to be admitted.
        self.initial_cost = QuotaCost(1, self._prompt_tokens + advance, self._paid_journal_bytes)
        self._metering: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start charging for the reply in the background, if the tenant has a token quota."""
        if quota := self._tenant.terms.tokens_per_minute:
            # A request larger than the whole quota is admitted when the quota is full. The overdraft that
            # this causes holds up later requests, and not its own reply.
            allowed_overdraft = max(self.initial_cost.tokens - quota, 0)
            self._metering = asyncio.create_task(self._meter(quota, allowed_overdraft))

    def close(self) -> None:
        """Stop metering, and correct the charges to the number of tokens that were actually generated.

        Unless the stream was resumed, this also adds its prompt tokens and cached tokens to the metrics.
        """
        if self._metering:
            self._metering.cancel()
        generation = self._generation
        self._pay_for(generation.num_generated_tokens)
        if not self._is_resumed:
            metrics = generation.revision.metrics
            metrics.prompt_tokens.inc(self._prompt_tokens)
            metrics.cached_tokens.inc(generation.usage().cached_tokens)

    async def _meter(self, quota: int, allowed_overdraft: int) -> None:
        """Charge for more tokens whenever the reply outgrows what was charged, and pause it while over quota.

        `quota` is the tenant's tokens per minute. The quota is checked after each charge, and the request is
        then paused while the tenant is more than `allowed_overdraft` tokens over that quota.
        """
        generation, quotas, tenant = self._generation, self._quotas, self._tenant
        while True:
            await generation.wait_for_tokens(self._paid_reply_tokens + 1)
            if not (ahead := sum(map(_top_up, generation.choices))):
                return
            if payment := self._pay_for(generation.num_generated_tokens + ahead):
                await asyncio.shield(payment)
            if quotas.overdraft(tenant) > allowed_overdraft:
                generation.throttle()
                while (excess := quotas.overdraft(tenant) - allowed_overdraft) > 0:
                    await asyncio.sleep(min(MINUTE * excess / quota, RECHECK_SECONDS))
                    await quotas.refresh(tenant)
                generation.unthrottle()

    def _pay_for(self, reply_tokens: int) -> asyncio.Task[bool] | None:
        """Charge or refund the tenant so that this request's total comes to `reply_tokens` reply tokens.

        The bytes that a resumable stream stores in Redis are brought up to date too. Returns the background
        task that updates the quotas, or None if there is nothing to update.
        """
        journal_bytes = self._journal_bytes()
        difference = QuotaCost(
            0, reply_tokens - self._paid_reply_tokens, journal_bytes - self._paid_journal_bytes
        )
        self._paid_reply_tokens, self._paid_journal_bytes = reply_tokens, journal_bytes
        return self._quotas.settle(self._tenant, difference)

    def _journal_bytes(self) -> int:
        return self._generation.journal.size if self._generation.journal else 0


def _top_up(choice: Choice) -> int:
    """Return how many of the choice's future tokens to charge next, up to TOP_UP_TOKENS.

    The result is 0 for a choice that has finished, and never takes the choice past its `max_tokens`.
    """
    left = 0 if choice.finish_reason else choice.sampling.max_tokens - len(choice.token_ids)
    return min(left, TOP_UP_TOKENS)
