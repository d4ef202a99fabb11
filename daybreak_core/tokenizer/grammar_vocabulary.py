"""A model's vocabulary as llguidance needs it, to say which tokens a grammar allows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import llguidance

from daybreak_core.errors import RequestError

if TYPE_CHECKING:  # The gateway's trial process starts faster without it.
    from daybreak_core.tokenizer.tokenizer import Tokenizer

# Verbose errors would quote the grammar and the reply.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# For each mask, the library asks for the tokens of all the text that a grammar dictates next. It uses only
# the first of them, so a long text is cut here. This holds many tokens of any vocabulary.
MAX_DICTATED_BYTES = 2048


@dataclass(frozen=True)
class Tokens:
    """All that llguidance knows of a vocabulary, in a form that can be sent to another process."""

    tokens: list[bytes]
    # Markers. A grammar has them only where it names them, and never within text.
    special_token_ids: list[int]
    end_token_ids: list[int]


def list_tokens(tokenizer: "Tokenizer", vocab_size: int, end_token_ids: Collection[int]) -> Tokens:
    if not end_token_ids:
        raise RequestError("The model has no token to end a guided reply with. Give it an `eos_token_id`.")
    special = {*tokenizer.markers.values(), *end_token_ids}
    return Tokens(
        [tokenizer.token_bytes(token_id) for token_id in range(vocab_size)],
        sorted(token_id for token_id in special if token_id < vocab_size),
        sorted(end_token_ids),
    )


class GrammarVocabulary:
    """Safe to use from several threads."""

    def __init__(self, tokens: Tokens, tokenizer: "Tokenizer | None" = None) -> None:
        """With `tokenizer`, text that a grammar dictates is cut into the tokens that the model is used to."""
        self.size = len(tokens.tokens)
        self._tokenizer, self._special = tokenizer, frozenset(tokens.special_token_ids)
        # The attributes that TokenizerWrapper reads.
        self.tokens, self.special_token_ids = tokens.tokens, tokens.special_token_ids
        self.eos_token_id, self.bos_token_id = tokens.end_token_ids[0], None
        self._library: llguidance.LLTokenizer | None = None
        wrapper = llguidance.TokenizerWrapper(self)
        self._library = llguidance.LLTokenizer(wrapper, eos_token=tokens.end_token_ids)

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        """Compile a grammar, without the GIL. A fault shows in the matcher's `get_error`."""
        assert self._library is not None
        matcher = llguidance.LLMatcher(self._library, grammar, log_level=0, limits=_LIMITS)
        # The first mask finds all the text that the grammar begins with. No step should wait for that.
        matcher.compute_bitmask()
        return matcher

    def __call__(self, data: bytes) -> list[int]:
        """Return tokens that spell exactly the first MAX_DICTATED_BYTES of this text."""
        text = data[:MAX_DICTATED_BYTES].decode(errors="ignore")  # The cut may fall inside a character.
        data = text.encode()
        # A tokenizer may add a space, normalize, or see a marker. Its tokens are then of no use.
        token_ids = self._tokenizer.encode_plain(text) if self._tokenizer else []
        is_plain = all(token_id < self.size and token_id not in self._special for token_id in token_ids)
        if is_plain and b"".join(self.tokens[token_id] for token_id in token_ids) == data:
            return token_ids
        return self._library.greedy_tokenize(text) if self._library else []
