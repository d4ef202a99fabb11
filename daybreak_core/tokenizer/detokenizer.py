"""Text from tokens that arrive one by one."""

import codecs
from collections.abc import Container

from daybreak_core.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only, at a constant cost for each token."""

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int] = (), strips_space: bool = False) -> None:
        """`strips_space` drops one space from the start of the text, as SentencePiece decoders do."""
        self._strips_space = strips_space
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._hidden:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._strips_space and data:
            data, self._strips_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        self._strips_space = False
        return self._utf8.decode(b"", final=True)
