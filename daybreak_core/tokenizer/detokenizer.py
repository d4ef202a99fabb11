"""Decodes generated tokens into text incrementally."""

import codecs
from collections.abc import Container

from daybreak_core.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Turns a stream of token ids into text, at a constant cost per token.

    Only whole characters are returned. The bytes of an incomplete one are held until a later token ends it.
    Invalid UTF-8 becomes U+FFFD.
    """

    def __init__(
        self, tokenizer: Tokenizer, skipped_token_ids: Container[int] = (), strips_space: bool = False
    ) -> None:
        """Create a detokenizer that leaves the tokens in `skipped_token_ids` out of the text.

        `strips_space` drops one space from the start of the text, as SentencePiece decoders do.
        """
        self._strips_space = strips_space
        self._tokenizer = tokenizer
        self._hidden = skipped_token_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        """Consume one token, and return the characters that it completes."""
        if token_id in self._hidden:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._strips_space and data:
            data, self._strips_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """Flush any buffered bytes. Return U+FFFD if the last UTF-8 character is incomplete, or else "".

        Tokens may still be added afterwards, but their leading space is not stripped.
        """
        self._strips_space = False
        return self._utf8.decode(b"", final=True)
