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
    """Holds the stop conditions that involve special tokens, which the gateway must match by token id.

    Searching the reply's text would miss them, because special tokens are left out of that text.
    """

    # The tokens that end a reply, each with the stop string to report. None is for `stop_token_ids`.
    ending: Mapping[int, str | None] = field(default_factory=dict)
    # Whether those tokens are ignored inside a tool call, which a grammar enforces.
    calls_are_enforced: bool = False
    # For each hidden token within a longer stop string: the character that StopMatcher gets in its place.
    placeholders: Mapping[int, str] = field(default_factory=dict)
    # Those longer stop strings, keyed by their text with the placeholders put in.
    patterns: Mapping[str, str] = field(default_factory=dict)


NO_STOP_TOKENS = StopTokens()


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
        """Work out which token ids the gateway must watch for, to honour a request's stop conditions.

        A string in `stops` may be a special token or contain some. `stop_token_ids` are the stop tokens that
        the workers will not stop at themselves. `calls_are_enforced` says that a grammar enforces tool calls,
        in which case stop tokens are ignored inside a call.
        """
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
        if not (ending or patterns):
            return NO_STOP_TOKENS
        return StopTokens(ending, calls_are_enforced, placeholders, patterns)


class StopMatcher:
    """Finds the first stop string in a text that arrives in pieces, holding back text that may begin one."""

    def __init__(self, stops: Sequence[str], patterns: Mapping[str, str]) -> None:
        """Prepare to search for the strings in `stops`, and for stop strings that contain special tokens.

        `patterns` has the latter, keyed by their text with a placeholder character for each special token.
        Placeholders in the incoming text are matched, but are left out of the returned text.
        """
        self._stops = {stop: stop for stop in stops if stop} | dict(patterns)
        self._has_placeholders = bool(patterns)
        self._first_characters = {stop[0] for stop in self._stops}
        self._held = ""  # The end of the text, which may yet turn out to begin a stop string.
        # For each stop, the first place in `_held` where it can still begin. No place is ruled out twice.
        self._starts = [0] * len(self._stops)
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """Append a piece of text, and return the text that is now safe to send to the client.

        If a stop string is complete, this sets `found` and returns only the text before the stop string.
        """
        if not self._held and self._first_characters.isdisjoint(piece):  # No stop string begins here.
            return self._visible(piece)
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
        """Return and clear the text that was held back as a possible start of a stop string.

        Call this when no further text can complete a stop string, as at the end of the reply.
        """
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return self._visible(held)

    def skip(self, piece: str) -> str:
        """Return a piece of text, less any placeholders, without searching it for stop strings.

        This is for the text that comes before `min_tokens` is reached.
        """
        return self._visible(piece)

    def _visible(self, text: str) -> str:
        return text.translate(_WITHOUT_PLACEHOLDERS) if self._has_placeholders else text


def _partial_start(text: str, stop: str, earliest: int) -> int:
    """Return the index, at least `earliest`, of the longest suffix of `text` that is a prefix of `stop`.

    The result is `len(text)` if there is no such suffix.
    """
    start = text.find(stop[0], max(len(text) - len(stop), earliest))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
