"""Guessing a sequence's next tokens from its own past.

A guess is only ever compared with the token that the sampler draws for that position, so guessing
changes how many steps a reply takes, and nothing else.
"""

import numpy as np
from numpy.typing import NDArray

from daybreak_core.settings import Speculation

Tokens = NDArray[np.int32]

# Bounds the cost of a look-up, which every step pays.
LOOKBACK = 1 << 16


def guess(tokens: Tokens, settings: Speculation, most: int) -> Tokens:
    """What followed the latest of the longest earlier matches of the sequence's end. Often nothing."""
    tokens = tokens[-LOOKBACK:]
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while len(ends) and length < settings.prompt_lookup_max:
        roomy = ends[ends >= length]
        longer = roomy[tokens[roomy - length] == tokens[-1 - length]] if len(roomy) else roomy
        if not len(longer):
            break
        ends, length = longer, length + 1
    if not len(ends) or length < settings.prompt_lookup_min:
        return tokens[:0]
    # A match close to the end is a loop, which would go round again.
    return np.resize(tokens[ends[-1] + 1 :][:most], most)


def next_allowance(allowance: int, guessed: int, confirmed: int, settings: Speculation) -> int:
    """A wrong guess costs a row of compute, so a sequence earns its longer guesses."""
    return (
        min(2 * allowance, settings.num_speculative_tokens)
        if confirmed == guessed
        else max(1, allowance // 2)
    )
