"""Block keys."""

BLOCK_TOKENS = 32
