"""Measures this worker's prefill throughput, which gateways use for routing."""

import time

# A shorter chunk's time is mostly that of reading the weights, and says little about a long prompt.
MIN_CHUNK_TOKENS = 32
HALF_LIFE_TOKENS = 1024
# A measurement expires, because a worker that was slow once would get no more prompts, and so no new
# measurement.
LIFETIME_SECONDS = 300.0


class PrefillRateMeter:
    """Keeps an exponential moving average of the prompt tokens that steps compute per second.

    Steps with fewer than MIN_CHUNK_TOKENS prompt tokens are ignored.
    """

    def __init__(self) -> None:
        self._tokens = self._seconds = self._expires_at = 0.0

    @property
    def tokens_per_second(self) -> float:
        """The average prefill rate, or 0 if there is no recent measurement."""
        return self._tokens / self._seconds if time.monotonic() < self._expires_at else 0

    def record_step(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens >= MIN_CHUNK_TOKENS:
            kept = 0.5 ** (prompt_tokens / HALF_LIFE_TOKENS) if self.tokens_per_second else 0
            self._tokens, self._seconds = kept * self._tokens + prompt_tokens, kept * self._seconds + seconds
            self._expires_at = time.monotonic() + LIFETIME_SECONDS
