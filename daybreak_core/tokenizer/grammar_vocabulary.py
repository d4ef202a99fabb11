"""Adapts a model's vocabulary to llguidance, which computes the token masks for structured output."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import llguidance

from daybreak_core.errors import RequestError

if TYPE_CHECKING:  # The gateway's grammar-checking process starts faster without this import.
    from daybreak_core.tokenizer.tokenizer import Tokenizer

# Verbose errors would quote the grammar and the reply.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# For each mask, llguidance asks for the tokens of all the text that the grammar forces next. It uses only the
# first tokens, so the text is cut at this length, which holds many tokens of any vocabulary.
MAX_FORCED_BYTES = 2048


@dataclass(frozen=True)
class VocabularyData:
    """Holds what llguidance needs to know of a vocabulary, in a form that can be sent to another process."""

    tokens: list[bytes]
    # Marker and end tokens. A grammar allows one only where it names the token, and never within text.
    special_token_ids: list[int]
    end_token_ids: list[int]


def export_vocabulary(
    tokenizer: "Tokenizer", vocab_size: int, end_token_ids: Collection[int]
) -> VocabularyData:
    """Collect what llguidance needs to know of a vocabulary: token bytes, special token ids and EOS ids.

    Raises a RequestError if `end_token_ids` is empty, because a structured reply could then not end.
    """
    if not end_token_ids:
        raise RequestError(
            "The model has no token to end a structured reply with. Give it an `eos_token_id`."
        )
    special = {*tokenizer.markers.values(), *end_token_ids}
    return VocabularyData(
        [tokenizer.token_bytes(token_id) for token_id in range(vocab_size)],
        sorted(token_id for token_id in special if token_id < vocab_size),
        sorted(end_token_ids),
    )


class GrammarVocabulary:
    """Compiles grammars into matchers for one model's vocabulary. Safe to use from several threads."""

    def __init__(self, tokens: VocabularyData, tokenizer: "Tokenizer | None" = None) -> None:
        """Build llguidance's tokenizer from the vocabulary.

        llguidance needs the tokens of any literal text that a grammar forces. If `tokenizer` is given, it
        tokenizes that text, so the tokens match the model's training. Without `tokenizer`, or if its tokens
        are not plain ones that spell that very text, the text is tokenized greedily.
        """
        self.size = len(tokens.tokens)
        self._tokenizer, self._special = tokenizer, frozenset(tokens.special_token_ids)
        # The attributes that TokenizerWrapper reads.
        self.tokens, self.special_token_ids = tokens.tokens, tokens.special_token_ids
        self.eos_token_id, self.bos_token_id = tokens.end_token_ids[0], None
        self._library: llguidance.LLTokenizer | None = None
        wrapper = llguidance.TokenizerWrapper(self)
        self._library = llguidance.LLTokenizer(wrapper, eos_token=tokens.end_token_ids)

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        """Compile a grammar into an llguidance matcher, without holding the GIL.

        The matcher's first token mask is computed too, since it is slow. An invalid grammar does not raise an
        error, so the caller must check the matcher's `get_error()`.
        """
        assert self._library is not None
        matcher = llguidance.LLMatcher(self._library, grammar, log_level=0, limits=_LIMITS)
        # The first mask is slow, as it finds all the forced text at the start. No engine step should wait for
        # it.
        matcher.compute_bitmask()
        return matcher

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize literal text that a grammar forces the model to output. llguidance calls this method.

        Only the first MAX_FORCED_BYTES bytes are tokenized, less any that are not valid UTF-8, such as a
        character split by that cut. No space or special token is added, and the text is not normalized.
        """
        text = data[:MAX_FORCED_BYTES].decode(errors="ignore")  # The cut may fall inside a character.
        data = text.encode()
        # The tokenizer may add a space, normalize the text or produce a marker. Its result is then unusable.
        token_ids = self._tokenizer.encode_plain(text) if self._tokenizer else []
        is_plain = all(token_id < self.size and token_id not in self._special for token_id in token_ids)
        if is_plain and b"".join(self.tokens[token_id] for token_id in token_ids) == data:
            return token_ids
        return self._library.greedy_tokenize(text) if self._library else []
