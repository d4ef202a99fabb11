"""Proposes draft tokens for speculative decoding, by n-gram look-up in a request's own tokens.

A draft token is accepted only if it equals the token that the sampler picks for its position. Speculation
therefore changes how many steps an output takes, and never the output.
"""

import numpy as np
from numpy.typing import NDArray

from daybreak_core.settings import Speculation

Tokens = NDArray[np.int32]

MAX_LOOKBACK_TOKENS = 1 << 16
# The look-up runs for each decoding request in every step. These two bound its cost in a long context.
MAX_UNINDEXED_TOKENS = 4096
MAX_INDEXED_MATCHES = 1024


class NgramIndex:
    """Finds the earlier occurrences of a request's last token, at a cost that does not grow with the context.

    The newest tokens are scanned. Whenever they number MAX_UNINDEXED_TOKENS, the last MAX_LOOKBACK_TOKENS
    tokens are sorted into an index, so a short request never has one.
    """

    # Sorted values of token << 32 | position, for the positions before `_end`.
    _entries: NDArray[np.int64] = np.empty(0, np.int64)
    _end = 0

    def occurrences(self, tokens: Tokens) -> NDArray[np.int64]:
        """Return the ascending earlier positions of the last of `tokens`, which are the request's so far.

        Of those in the index, only the latest MAX_INDEXED_MATCHES are returned.
        """
        last = len(tokens) - 1
        if last - self._end >= MAX_UNINDEXED_TOKENS:
            first, self._end = max(0, last - MAX_LOOKBACK_TOKENS), last
            self._entries = np.sort(tokens[first:last].astype(np.int64) << 32 | np.arange(first, last))
        recent = np.flatnonzero(tokens[self._end : last] == tokens[last])
        if not self._end:
            return recent
        key = int(tokens[last]) << 32
        low, high = self._entries.searchsorted([key, key + (1 << 32)])
        indexed = self._entries[max(low, high - MAX_INDEXED_MATCHES) : high]
        return np.concatenate([indexed - key, recent + self._end])


def propose_drafts(tokens: Tokens, index: NgramIndex, settings: Speculation, max_drafts: int) -> Tokens:
    """Propose `max_drafts` draft tokens by n-gram look-up in `tokens`, or return an empty array.

    This finds the longest suffix of `tokens`, from `prompt_lookup_min` to `prompt_lookup_max` tokens long,
    that also ends at one of the earlier positions that the request's `index` returns. The drafts are the
    tokens that followed the suffix's most recent such occurrence, repeated if there are fewer than
    `max_drafts`. The result is empty if there is no such suffix.
    """
    ends = index.occurrences(tokens)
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
