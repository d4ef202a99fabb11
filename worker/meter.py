"""How fast this worker computes prompts, for gateways to route by."""

# A shorter chunk's time is that of reading the weights, and says little of a long prompt's.
FEWEST_TOKENS = 32
HALF_LIFE_TOKENS = 1024


class Meter:
    def __init__(self) -> None:
        self.prompt_tokens_a_second = 0.0
        self._tokens = self._seconds = 0.0

    def note_step(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens >= FEWEST_TOKENS:
            kept = 0.5 ** (prompt_tokens / HALF_LIFE_TOKENS)
            self._tokens = kept * self._tokens + prompt_tokens
            self._seconds = kept * self._seconds + seconds
            self.prompt_tokens_a_second = self._tokens / self._seconds
