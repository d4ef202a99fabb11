"""Decodes generated tokens into text incrementally."""

from codecs import utf_8_decode
from collections.abc import Container

from daybreak_core.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Turns a stream of token ids into text, at a constant cost per token.

    Only whole characters are returned. The bytes of an incomplete one are held until a later token ends it.
    Invalid UTF-8 becomes U+FFFD.
    """

    __slots__ = ("_hidden", "_incomplete", "_strips_space", "_tokenizer")

    def __init__(
        self, tokenizer: Tokenizer, skipped_token_ids: Container[int] = (), strips_space: bool = False
    ) -> None:
        """Create a detokenizer that leaves the tokens in `skipped_token_ids` out of the text.

        `strips_space` drops one space from the start of the text, as SentencePiece decoders do.
        """
        self._strips_space = strips_space
        self._tokenizer = tokenizer
        self._hidden = skipped_token_ids
        self._incomplete = b""  # The first bytes of a character.

    def add(self, token_id: int) -> str:
        """Consume one token, and return the characters that it completes."""
        if token_id in self._hidden:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._strips_space and data:
            data, self._strips_space = data.removeprefix(b" "), False
        data = self._incomplete + data
        text, num_decoded = utf_8_decode(data, "replace", False)
        self._incomplete = data[num_decoded:]
        return text

    def finish(self) -> str:
        """Flush any buffered bytes. Return U+FFFD if the last UTF-8 character is incomplete, or else "".

        Tokens may still be added afterwards, but their leading space is not stripped.
        """
        text = self._incomplete.decode(errors="replace")
        self._incomplete, self._strips_space = b"", False
        return text
