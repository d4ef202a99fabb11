"""Finds special-token strings in text."""

import re
from collections.abc import Collection, Iterable


def longest_match_pattern(strings: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the strings as group 1, preferring the longest.

    The pattern is a trie, because a flat alternation would try hundreds of strings at every `<`.
    """
    return re.compile(f"({_trie(set(strings)) or '(?!)'})")


def _trie(strings: Collection[str]) -> str:
    rests: dict[str, list[str]] = {}
    for string in strings:
        rests.setdefault(string[:1], []).append(string[1:])
    # The empty branch sorts last, so it is taken only if no longer string matches.
    branches = [first and re.escape(first) + _trie(rests[first]) for first in sorted(rests, reverse=True)]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
