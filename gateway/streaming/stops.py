"""Finds a request's stop strings and stop tokens in a reply as it is generated."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from daybreak_core.chat.parsers.scanner import PLACEHOLDERS
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.special_tokens import longest_match_pattern
from daybreak_core.tokenizer.tokenizer import Tokenizer

_WITHOUT_PLACEHOLDERS = dict.fromkeys(PLACEHOLDERS)


@dataclass(frozen=True)
class StopTokens:
    """Holds the stops that the gateway finds by token id, because a reply's text does not show them."""

    # The tokens that end a reply, each with the stop string to report. None is for `stop_token_ids`.
    ending: Mapping[int, str | None] = field(default_factory=dict)
    # Whether those tokens are ignored inside a tool call, which a grammar enforces.
    calls_are_enforced: bool = False
    # For each hidden token within a longer stop string: the character that StopMatcher gets in its place.
    placeholders: Mapping[int, str] = field(default_factory=dict)
    # Those longer stop strings, keyed by their text with the placeholders put in.
    patterns: Mapping[str, str] = field(default_factory=dict)


class StopTokenFinder:
    """Finds the special tokens that a request's stop strings contain, for one model's tokenizer."""

    def __init__(self, tokenizer: Tokenizer, reply_markers: Mapping[str, int]) -> None:
        """Index the special tokens, and `reply_markers`: the tokens that mark reasoning and tool calls."""
        self._tokens = {**tokenizer.special_tokens, **reply_markers}
        self._hidden = longest_match_pattern(
            text for text, i in tokenizer.special_tokens.items() if i in tokenizer.skipped_token_ids
        )

    def find(
        self, stops: Sequence[str], stop_token_ids: Collection[int], *, calls_are_enforced: bool
    ) -> StopTokens:
        """Return the StopTokens for these stop strings, and for token ids that workers will not stop at."""
        ending: dict[int, str | None] = dict.fromkeys(stop_token_ids)
        placeholders: dict[int, str] = {}
        patterns = {}
        for stop in stops:
            if stop in self._tokens:
                ending[self._tokens[stop]] = stop
            elif len(pieces := self._hidden.split(stop)) > 1:
                for index in range(1, len(pieces), 2):
                    if len(placeholders) == len(PLACEHOLDERS):
                        raise RequestError(
                            f"`stop` spells {len(PLACEHOLDERS):,} or more control tokens. Give fewer.",
                            param="stop",
                        )
                    unused = chr(PLACEHOLDERS[len(placeholders)])
                    pieces[index] = placeholders.setdefault(self._tokens[pieces[index]], unused)
                patterns["".join(pieces)] = stop
        return StopTokens(ending, calls_are_enforced, placeholders, patterns)


class StopMatcher:
    """Finds the first stop string in a text that arrives in pieces, holding back text that may begin one."""

    def __init__(self, stops: Sequence[str], patterns: Mapping[str, str]) -> None:
        """Look for `stops` and for `StopTokens.patterns`, whose placeholders are left out of the output."""
        self._stops = {stop: stop for stop in stops if stop} | dict(patterns)
        self._has_placeholders = bool(patterns)
        self._held = ""  # The end of the text, which may yet turn out to begin a stop string.
        # For each stop, the first place in `_held` where it can still begin. No place is ruled out twice.
        self._starts = [0] * len(self._stops)
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """Take the next piece, and return the text that is now certain to come before any stop string."""
        if not self._stops:
            return piece
        text, candidates = self._held + piece, list(zip(self._stops, self._starts, strict=True))
        matches = [(at + len(stop), at) for stop, start in candidates if (at := text.find(stop, start)) >= 0]
        if matches:
            end, start = min(matches)
            self._held, self.found = "", self._stops[text[start:end]]
            return self._visible(text[:start])
        starts = [_partial_start(text, stop, start) for stop, start in candidates]
        certain = min(starts)
        self._held, self._starts = text[certain:], [start - certain for start in starts]
        return self._visible(text[:certain])

    def release(self) -> str:
        """Return the text that was held back, when no more text can complete a stop string."""
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return self._visible(held)

    def skip(self, piece: str) -> str:
        """Return a piece of text without searching it for stop strings, as is needed before `min_tokens`."""
        return self._visible(piece)

    def _visible(self, text: str) -> str:
        return text.translate(_WITHOUT_PLACEHOLDERS) if self._has_placeholders else text


def _partial_start(text: str, stop: str, earliest: int) -> int:
    """Return the index, at least `earliest`, of the longest suffix of `text` that is a prefix of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop), earliest))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
