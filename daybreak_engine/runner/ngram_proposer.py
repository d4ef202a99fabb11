"""Proposes draft tokens for speculative decoding, by n-gram look-up in a request's own tokens.

A draft token is accepted only if it equals the token that the sampler picks for its position. Speculation
therefore changes how many steps an output takes, and never the output.
"""

import numpy as np
from numpy.typing import NDArray

from daybreak_core.settings import Speculation

Tokens = NDArray[np.int32]

# Bounds the cost of the look-up, which runs for each decoding request in every step.
MAX_LOOKBACK_TOKENS = 1 << 16


def propose_drafts(tokens: Tokens, settings: Speculation, max_drafts: int) -> Tokens:
    """Return `max_drafts` draft tokens, or none if the end of `tokens` has not occurred before.

    The drafts are what followed the longest earlier match of that end, and the latest among equals. A match
    has from `prompt_lookup_min` to `prompt_lookup_max` tokens.
    """
    tokens = tokens[-MAX_LOOKBACK_TOKENS:]
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while len(ends) and length < settings.prompt_lookup_max:
        long_enough = ends[ends >= length]
        longer = (
            long_enough[tokens[long_enough - length] == tokens[-1 - length]]
            if len(long_enough)
            else long_enough
        )
        if not len(longer):
            break
        ends, length = longer, length + 1
    if not len(ends) or length < settings.prompt_lookup_min:
        return tokens[:0]
    # A match close to the end means that the text is looping, so repeat the loop to fill the draft.
    return np.resize(tokens[ends[-1] + 1 :][:max_drafts], max_drafts)


def next_draft_length(draft_length: int, drafted: int, accepted: int, settings: Speculation) -> int:
    """Return a request's next draft length: doubled if all its drafts were accepted, and otherwise halved.

    Each rejected draft wastes a row of compute, so only requests that predict well get long drafts.
    """
    return (
        min(2 * draft_length, settings.num_speculative_tokens)
        if accepted == drafted
        else max(1, draft_length // 2)
    )
