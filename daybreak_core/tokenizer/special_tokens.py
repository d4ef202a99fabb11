"""Care of text on its way to a tokenizer."""

import re
from collections.abc import Collection, Iterable


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of them, as group 1. A tree, as a flat choice would try hundreds at every `<`."""
    return re.compile(f"({_tree(set(spellings)) or '(?!)'})")


def _tree(spellings: Collection[str]) -> str:
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        rests.setdefault(spelling[:1], []).append(spelling[1:])
    # The empty branch sorts last, so it is taken only if no longer spelling matches.
    branches = [first and re.escape(first) + _tree(rests[first]) for first in sorted(rests, reverse=True)]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
