"""Which tokens a reply may have next, by its grammar and its budget for thinking.

A guide knows nothing but the reply's tokens, so any worker can build one at any point of a reply.
"""

from collections.abc import Sequence as Values
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from daybreak_core.errors import RequestError
from daybreak_engine.scheduler.step import Masks

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from daybreak_core.tokenizer.grammar_vocabulary import GrammarVocabulary


@dataclass(frozen=True)
class ThinkingBudget:
    """ThinkingBudget in sequence.proto says what each field means."""

    tokens: int
    start: bytes
    end_token_ids: Values[int]


class Guide:
    """Made on any thread but the engine's. From then on, only the engine's mask thread calls it."""

    def __init__(
        self,
        vocabulary: "GrammarVocabulary",
        grammar: "str | LLMatcher",
        budget: ThinkingBudget | None = None,
        reply: Values[int] = (),
    ) -> None:
        """`grammar` is a text to compile, or a compiled matcher, which is copied and left as it is."""
        self._vocabulary, self._budget = vocabulary, budget
        if isinstance(grammar, str):
            self._matcher = vocabulary.matcher(grammar) if grammar else None
        else:
            self._matcher = grammar.deep_copy()
        self._followed = 0
        self._blank = 0  # How many tokens of whitespace come before the thinking's start, if it has one.
        self._follow(np.array(reply, np.int32))
        if error := self.error:
            raise error

    @property
    def error(self) -> RequestError | None:
        if not (self._matcher and self._matcher.is_error()):
            return None
        reason = self._matcher.get_error().splitlines()[0]
        return RequestError(
            f"The reply's grammar cannot be followed any further ({reason:.200}). Simplify it.",
            code="grammar_failed",
        )

    def masks(self, reply: NDArray[np.int32], guesses: Values[int] = ()) -> Masks:
        """A row for the token after `reply`, and after each allowed guess. No rows after an error."""
        self._follow(reply)
        if self._budget and len(reply) >= self._budget.tokens and self._is_thinking(reply) is False:
            self._budget = None
        matcher, rows = self._matcher, []
        for count in range(len(guesses) + 1):
            row = self._allowed(matcher)
            if matcher and matcher.is_error():
                break
            if self._budget and len(reply) + count >= self._budget.tokens:
                row = self._closing(row, np.append(reply, np.array(guesses[:count], np.int32)))
            rows.append(row)
            if count == len(guesses) or not _allows(row, guesses[count]):
                break
            if matcher:
                matcher = matcher if count else matcher.deep_copy()  # Not every grammar can roll back.
                matcher.consume_token(guesses[count])
        return np.array(rows, np.uint8)

    def _follow(self, reply: NDArray[np.int32]) -> None:
        if self._budget and self._budget.start:
            while self._blank < len(reply) and not self._vocabulary.tokens[reply[self._blank]].strip():
                self._blank += 1
        if self._matcher:
            for token in reply[self._followed :].tolist():
                self._matcher.consume_token(token)
        self._followed = len(reply)

    def _allowed(self, matcher: "LLMatcher | None") -> NDArray[np.uint8]:
        width = -(-self._vocabulary.size // 8)
        if matcher is None:
            return np.full(width, 0xFF, np.uint8)
        return np.frombuffer(matcher.compute_bitmask(), np.uint8, width)

    def _closing(self, row: NDArray[np.uint8], reply: NDArray[np.int32]) -> NDArray[np.uint8]:
        """Only the next token of the phrase that ends the thinking, as soon as the grammar allows it."""
        assert self._budget is not None
        end = list(self._budget.end_token_ids)
        done = max(n for n in range(len(end)) if reply[len(reply) - n :].tolist() == end[:n])
        if not self._is_thinking(reply) or not _allows(row, end[done]):
            return row
        only = np.zeros_like(row)
        only[end[done] // 8] = 1 << end[done] % 8
        return only

    def _is_thinking(self, reply: NDArray[np.int32]) -> bool | None:
        """None while it may yet begin to."""
        assert self._budget is not None
        spell = self._vocabulary.tokens.__getitem__
        said = reply[self._blank :].tolist()
        text, end = (b"".join(map(spell, ids)) for ids in (said, self._budget.end_token_ids))
        if text.lstrip().startswith(self._budget.start):
            return end not in text
        return None if self._budget.start.startswith(text.lstrip()) else False


def _allows(row: NDArray[np.uint8], token: int) -> bool:
    return bool(row[token // 8] >> token % 8 & 1)
