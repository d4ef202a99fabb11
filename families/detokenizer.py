"""Text from tokens that arrive one by one."""

import codecs
from collections.abc import Container

from families.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only, at a constant cost for each token."""

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._hidden:
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
