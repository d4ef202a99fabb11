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
    """Counts the worker crashes that happened while one prompt was running, and where the last one was.

    The quarantine keeps this record after the request ends, so sending the prompt again does not reset it.
    """

    losses: int = 0  # The failures in which a worker died or its model raised.
    failed_in_isolation: bool = False
    # Where the last failure happened: in reply tokens, and in all computed tokens.
    reply_tokens: int = 0
    computed_tokens: int = 0


@dataclass
class Attempt:
    """Records the workers of the current try at generating a choice, and how many tokens they computed."""

    workers: list[Member] = field(default_factory=list)  # The workers that are running the choice.
    passed_control: set[Member] = field(default_factory=set)
    reply_tokens: int = 0  # Including withheld ones. It is 0 until this attempt samples one.
    computed_tokens: int = 0
    chunks_past_failure: int = 0


@dataclass(eq=False)
class RetryState:
    """Tracks the retries of one choice (one of a request's `n` outputs), and the workers that failed it.

    The failure counts are reset when the choice gets past its point of failure. `number`, which counts the
    attempts, is never reset.
    """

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
        """Return whether `worker` must pass a harmless test request before this choice is retried on it.

        That is required once the choice has failed while running alone, since another failure bans its
        prompt.
        """
        return self.suspicion.failed_in_isolation and worker not in self.attempt.passed_control

    def has_progressed(self, tokens: int) -> bool:
        """Return whether a reply of `tokens` tokens is well past the point of the last failure."""
        return tokens >= self.suspicion.reply_tokens + PROGRESS_TOKENS

    def must_withhold(self, update: SequenceUpdate) -> bool:
        """Return whether to hold back the update's tokens from the client for now.

        Tokens are held back while the choice is suspected of crashing workers, and has neither finished nor
        got well past the point of its last failure.
        """
        if not self.is_suspect or not update.token_ids or update.finish_reason:
            return False
        return not self.has_progressed(update.offset + len(update.token_ids))

    def record_update(self, update: SequenceUpdate) -> None:
        """Update `attempt` with the numbers of computed and generated tokens that a worker has reported."""
        attempt = self.attempt
        if update.token_ids:
            self.record_reply_tokens(update.offset + len(update.token_ids))
        elif update.num_computed_tokens > attempt.computed_tokens:
            attempt.computed_tokens = update.num_computed_tokens
            attempt.chunks_past_failure += update.num_computed_tokens > self.suspicion.computed_tokens

    def record_reply_tokens(self, count: int) -> None:
        """Record in `attempt` that a worker has generated the reply up to `count` tokens."""
        attempt = self.attempt
        attempt.reply_tokens = max(attempt.reply_tokens, count)
        attempt.computed_tokens = len(self.prompt.token_ids) + attempt.reply_tokens

    def record_failure_point(self, tokens: int) -> None:
        """Remember the token position at which the attempt failed, so that later progress can be recognized.

        `tokens` is the length of the reply so far, not counting tokens that were held back.

        The recorded reply position is the furthest one so far. But if this attempt failed well before it, the
        earlier crashes had another cause, and the whole `suspicion` is reset first.
        """
        if 0 < self.attempt.reply_tokens <= self.suspicion.reply_tokens - PROGRESS_TOKENS:
            self.suspicion = Suspicion()  # An earlier request failed at another token, so by another cause.
        self.suspicion = replace(
            self.suspicion,
            reply_tokens=max(self.suspicion.reply_tokens, tokens),
            computed_tokens=self.attempt.computed_tokens or self.suspicion.computed_tokens,
        )
