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
    """Propose `max_drafts` draft tokens by n-gram look-up in `tokens`, or return an empty array.

    This finds the longest suffix of `tokens`, from `prompt_lookup_min` to `prompt_lookup_max` tokens long,
    that also occurs earlier. The drafts are the tokens that followed the suffix's most recent earlier
    occurrence, repeated if there are fewer than `max_drafts`. The result is empty if there is no such suffix.
    Only the last MAX_LOOKBACK_TOKENS tokens are searched.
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
    """Return the most draft tokens to propose for a request in its next step.

    `draft_length` is doubled, up to `num_speculative_tokens`, if all `drafted` tokens of the last step were
    accepted. Otherwise it is halved, down to 1. Each rejected draft wastes one token's compute, so only
    requests that predict well get long drafts.
    """
    return (
        min(2 * draft_length, settings.num_speculative_tokens)
        if accepted == drafted
        else max(1, draft_length // 2)
    )
