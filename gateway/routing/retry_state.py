"""Tracks one choice's failed attempts, and whether it has since got past the point where they failed."""

import asyncio
from dataclasses import dataclass, field, replace

from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.membership import Member
from gateway.requests.prompts import Prompt

LOSSES_BEFORE_ISOLATION = 2
# Recomputing a sequence yields one token without a decode step, so one token proves nothing.
PROGRESS_TOKENS = 4
# Prompt chunks that count as progress. A dying worker may not have reported its last few chunks.
PROGRESS_CHUNKS = 4
MAX_FAILURES_WITHOUT_PROGRESS = 32


@dataclass(frozen=True)
class Suspicion:
    """Holds the evidence that a prompt breaks workers, which outlives a request whose client gives up."""

    losses: int = 0  # The failures in which a worker died or its model raised.
    failed_in_isolation: bool = False
    # Where the last failure happened: in reply tokens, and in all computed tokens.
    reply_tokens: int = 0
    computed_tokens: int = 0


@dataclass
class Attempt:
    """Records how far the present attempt at a choice has got, and on which workers."""

    workers: list[Member] = field(default_factory=list)  # The workers that are running the choice.
    passed_control: set[Member] = field(default_factory=set)
    reply_tokens: int = 0  # Including withheld ones. It is 0 until this attempt samples one.
    computed_tokens: int = 0
    chunks_past_failure: int = 0


@dataclass(eq=False)
class RetryState:
    """Tracks one choice's attempts. Progress resets the failure counts, but not the attempt `number`."""

    tenant: str
    prompt: Prompt
    number: int = 0
    failures: int = 0
    suspicion: Suspicion = field(default_factory=Suspicion)
    attempt: Attempt = field(default_factory=Attempt)
    excluded: set[str] = field(default_factory=set)  # Workers whose model raised on this choice.
    turned_away_by: set[str] = field(default_factory=set)
    # The task that finds out whether the last attempt broke its worker. It outlives a cancelled request.
    verdict: asyncio.Task[bool] | None = None

    @property
    def key(self) -> tuple[str, bytes]:
        """The key under which the quarantine remembers the prompt: its tenant and its digest."""
        return self.tenant, self.prompt.digest()

    @property
    def is_suspect(self) -> bool:
        return self.suspicion.losses >= LOSSES_BEFORE_ISOLATION

    @property
    def is_exhausted(self) -> bool:
        return self.failures >= MAX_FAILURES_WITHOUT_PROGRESS

    def needs_worker_check(self, worker: Member) -> bool:
        """Return whether the worker must pass a control request before this suspect is tried on it."""
        return self.suspicion.failed_in_isolation and worker not in self.attempt.passed_control

    def has_progressed(self, tokens: int) -> bool:
        """Return whether a reply of `tokens` tokens is well past the point of the last failure."""
        return tokens >= self.suspicion.reply_tokens + PROGRESS_TOKENS

    def must_withhold(self, update: SequenceUpdate) -> bool:
        """Return whether the update has tokens of a suspect, and too few to clear it."""
        if not self.is_suspect or not update.token_ids or update.finish_reason:
            return False
        return not self.has_progressed(update.offset + len(update.token_ids))

    def record_update(self, update: SequenceUpdate) -> None:
        """Record how far the present attempt has got."""
        attempt = self.attempt
        if update.token_ids:
            attempt.reply_tokens = max(attempt.reply_tokens, update.offset + len(update.token_ids))
            attempt.computed_tokens = len(self.prompt.token_ids) + attempt.reply_tokens
        elif update.num_computed_tokens > attempt.computed_tokens:
            attempt.computed_tokens = update.num_computed_tokens
            attempt.chunks_past_failure += update.num_computed_tokens > self.suspicion.computed_tokens

    def record_failure_point(self, tokens: int) -> None:
        """Record how far the failed attempt got. `tokens` is the length of the reply that was delivered."""
        if 0 < self.attempt.reply_tokens <= self.suspicion.reply_tokens - PROGRESS_TOKENS:
            self.suspicion = Suspicion()  # An earlier request failed at another token, so by another cause.
        self.suspicion = replace(
            self.suspicion,
            reply_tokens=max(self.suspicion.reply_tokens, tokens),
            computed_tokens=self.attempt.computed_tokens or self.suspicion.computed_tokens,
        )
