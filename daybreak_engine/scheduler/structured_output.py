"""Computes grammar bitmasks, which restrict a request's next token by its grammar and its reasoning budget.

A matcher's state depends only on the output tokens so far. Any worker can therefore rebuild it in the middle
of an output, after a KV transfer or a failover.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from daybreak_core.errors import RequestError
from daybreak_engine.scheduler.step import GrammarBitmask

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from daybreak_core.tokenizer.grammar_vocabulary import GrammarVocabulary


@dataclass(frozen=True)
class ReasoningBudget:
    """Limits reasoning: an output still reasoning after `tokens` tokens is forced to emit `end_token_ids`.

    `start` is the text that opens the reasoning in the output, such as "<think>". It is empty if the prompt
    has already opened the reasoning.
    """

    tokens: int
    start: bytes
    end_token_ids: Sequence[int]


class GrammarMatcher:
    """Tells which tokens a request may sample next, under its grammar and its reasoning budget.

    Construction may compile a grammar, so do it off the engine's thread. Afterwards the engine's grammar
    thread advances the matcher.
    """

    def __init__(
        self,
        vocabulary: "GrammarVocabulary",
        grammar: "str | LLMatcher",
        budget: ReasoningBudget | None = None,
        output: Sequence[int] = (),
    ) -> None:
        """Build a matcher that has consumed `output`, or raise RequestError if the grammar rejects it.

        `grammar` is either text to compile, where empty text allows anything, or a compiled matcher, which is
        copied and left unchanged. With `budget=None`, reasoning is not limited.
        """
        self._vocabulary, self._budget = vocabulary, budget
        self.bitmask_bytes = -(-vocabulary.size // 8)  # Of one row.
        if isinstance(grammar, str):
            self._matcher = vocabulary.matcher(grammar) if grammar else None
        else:
            self._matcher = grammar.deep_copy()
        self._num_consumed = 0
        self._num_leading_blanks = 0  # Whitespace tokens that precede any opening of the reasoning.
        self._consume(np.array(output, np.int32))
        if error := self.error:
            raise error

    @property
    def error(self) -> RequestError | None:
        """The error for the client if the grammar has reached a dead end or a limit, or else None."""
        if not (self._matcher and self._matcher.is_error()):
            return None
        reason = self._matcher.get_error().splitlines()[0]
        return RequestError(
            f"The reply's grammar cannot be followed any further ({reason:.200}). Simplify it.",
            code="grammar_failed",
        )

    def may_restrict(self, num_output_tokens: int) -> bool:
        """Return whether the token that follows `num_output_tokens` output tokens needs a bitmask.

        Without a grammar, that is so only from the reasoning budget on, until `compute_bitmask` has seen the
        reasoning end. Any thread may call this.
        """
        budget = self._budget
        return self._matcher is not None or (budget is not None and num_output_tokens >= budget.tokens)

    def compute_bitmask(self, output: NDArray[np.int32], draft_tokens: Sequence[int] = ()) -> GrammarBitmask:
        """Return bitmasks of the allowed next tokens: a row after `output`, and a row after each draft token.

        `output` is all the output tokens so far. The matcher advances over those that it has not seen, but
        not over the draft tokens. No rows follow the first draft token that the grammar forbids. If the
        matcher is in an error state, the result is empty.
        """
        self._consume(output)
        if self._budget and len(output) >= self._budget.tokens and self._is_reasoning(output) is False:
            self._budget = None
        matcher, rows = self._matcher, []
        for count in range(len(draft_tokens) + 1):
            row = self._allowed(matcher)
            if matcher and matcher.is_error():
                break
            if self._budget and len(output) + count >= self._budget.tokens:
                row = self._force_reasoning_end(
                    row, np.append(output, np.array(draft_tokens[:count], np.int32))
                )
            rows.append(row)
            if count == len(draft_tokens) or not _allows(row, draft_tokens[count]):
                break
            if matcher:
                # Drafts advance a copy, because not every grammar can roll back.
                matcher = matcher if count else matcher.deep_copy()
                matcher.consume_token(draft_tokens[count])
        return np.array(rows, np.uint8)

    def _consume(self, output: NDArray[np.int32]) -> None:
        """Advance the matcher over the output tokens that it has not seen yet."""
        if self._budget and self._budget.start:
            while (
                self._num_leading_blanks < len(output)
                and not self._vocabulary.tokens[output[self._num_leading_blanks]].strip()
            ):
                self._num_leading_blanks += 1
        if self._matcher:
            for token in output[self._num_consumed :].tolist():
                self._matcher.consume_token(token)
        self._num_consumed = len(output)

    def _allowed(self, matcher: "LLMatcher | None") -> NDArray[np.uint8]:
        if matcher is None:
            return np.full(self.bitmask_bytes, 0xFF, np.uint8)
        return np.frombuffer(matcher.compute_bitmask(), np.uint8, self.bitmask_bytes)

    def _force_reasoning_end(self, row: NDArray[np.uint8], output: NDArray[np.int32]) -> NDArray[np.uint8]:
        """Return a bitmask that allows only the next token of the end-of-reasoning marker, like "</think>".

        `row` is the grammar's bitmask for the token after `output`. It is returned unchanged if the output is
        not in its reasoning section, or if the grammar does not allow that token yet.
        """
        assert self._budget is not None
        end = list(self._budget.end_token_ids)
        done = max(n for n in range(len(end)) if output[len(output) - n :].tolist() == end[:n])
        if not self._is_reasoning(output) or not _allows(row, end[done]):
            return row
        only = np.zeros_like(row)
        only[end[done] // 8] = 1 << end[done] % 8
        return only

    def _is_reasoning(self, output: NDArray[np.int32]) -> bool | None:
        """Return whether `output` ends inside a reasoning section, or None if it is too short to tell."""
        assert self._budget is not None
        token_bytes = self._vocabulary.tokens.__getitem__
        token_ids = output[self._num_leading_blanks :].tolist()
        text, end = (b"".join(map(token_bytes, ids)) for ids in (token_ids, self._budget.end_token_ids))
        if text.lstrip().startswith(self._budget.start):
            return end not in text
        return None if self._budget.start.startswith(text.lstrip()) else False


def allows_only(row: NDArray[np.uint8], token_ids: Collection[int]) -> bool:
    """Return whether a row of a bitmask allows no token outside `token_ids`."""
    return int(np.count_nonzero(np.unpackbits(row))) == sum(_allows(row, token) for token in token_ids)


def _allows(row: NDArray[np.uint8], token: int) -> bool:
    return bool(row[token // 8] >> token % 8 & 1)
