"""How fast this worker computes prompts, for gateways to route by."""

import time

# A shorter chunk's time is that of reading the weights, and says little of a long prompt's.
FEWEST_TOKENS = 32
HALF_LIFE_TOKENS = 1024
# A worker that was slow once gets no more prompts, and so no new figure, until it forgets that.
LIFETIME_SECONDS = 300.0


class Meter:
    def __init__(self) -> None:
        self._tokens = self._seconds = self._expires_at = 0.0

    @property
    def prompt_tokens_a_second(self) -> float:
        """0 if it is not known."""
        return self._tokens / self._seconds if time.monotonic() < self._expires_at else 0

    def note_step(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens >= FEWEST_TOKENS:
            kept = 0.5 ** (prompt_tokens / HALF_LIFE_TOKENS) if self.prompt_tokens_a_second else 0
            self._tokens, self._seconds = kept * self._tokens + prompt_tokens, kept * self._seconds + seconds
            self._expires_at = time.monotonic() + LIFETIME_SECONDS
