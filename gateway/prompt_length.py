"""Refuses a prompt that is far too long before much of it is rendered or tokenized.

Tokenizing costs hundreds of milliseconds a megabyte, and about 200 bytes a token. Every estimate here is a
lower bound, so a prompt that fits is never refused. The exact length is checked after tokenizing.
"""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from families.chat import ROLES, Chat, ChatFormat, Json, Message
from families.spellings import well_formed
from families.tokenizer import Tokenizer
from mesh.cancellation import raise_if_cancelled
from mesh.errors import RequestError

# A thread gives up the GIL, or sees a cancellation, only between calls into C. Each gets at most this much.
SLICE_SIZE = 32_768
# A JSON escape such as \u4e2d is this many times as long as the character that a template may show for it.
JSON_ESCAPE_LENGTH = 6

_WORD_BYTES = (string.ascii_letters + string.digits).encode()
_SEPARATOR_BYTES = (string.punctuation + " \n").encode()
_QUESTION = Message("user", ("a",))
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "x-note": {"b": "probeword"}}}}
_TOOL = {"type": "function", "function": {"name": "a", "description": "A.", "parameters": _SCHEMA}}


class PromptCosts:
    """What the parts of a prompt cost at least, as found in one model's vocabulary and chat format."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, chat_format: ChatFormat | None) -> None:
        self.tokenizer, self._chat_format = tokenizer, chat_format
        # A separator that follows a letter or digit inside no token always starts a new token there.
        tokens = list(map(tokenizer.token_bytes, range(vocab_size)))
        vocabulary = b"\0".join(tokens)
        inside_tokens = b"".join(set(re.findall(rb"(?<=[A-Za-z0-9])[^A-Za-z0-9\0]", vocabulary)))
        separators = _SEPARATOR_BYTES.translate(None, inside_tokens)
        self._byte_classes = b"".join(
            b"a" if byte in _WORD_BYTES else b" " if byte in separators else b"." for byte in range(256)
        )
        self._most_per_token = _most_per_token(tokens)
        self.tokens_per_message = {  # A model may have another template for chats with tools.
            role: min(self._tokens_per_message(role, tools) for tools in ((), [_TOOL])) for role in ROLES
        }
        self.shows_whole_tools = self._shows_whole_tools()
        # Templates drop earlier thinking, which ends with one of these.
        self.thinking_ends = {
            "</think>",
            *(chat_format.thinking.ends if chat_format and chat_format.thinking else ()),
        }

    def word_ends(self, text: str) -> int:
        """Count the places in a text where a token must end, about a hundred times as fast as tokenizing."""
        return text.encode(errors="replace").translate(self._byte_classes).count(b"a ")

    def tokens_by_character(self, text: str) -> NDArray[np.float64]:
        """Count, for each ASCII character, the tokens that its occurrences need. This bounds long runs."""
        data = np.frombuffer(text.encode(errors="replace").lower(), np.uint8)
        return np.bincount(data, minlength=256) / self._most_per_token

    def _tokens_per_message(self, role: str, tools: Sequence[Json]) -> int:
        """Measure an empty message after one of its own role, the cheapest case: templates may merge them."""
        repeated = Message(role, (), tool_call_id="call00001" if role == "tool" else None)
        try:
            fewer, more = (len(self._encode([_QUESTION, *[repeated] * n, _QUESTION], tools)) for n in (2, 3))
        except RequestError:  # The template wants roles to alternate, so it marks every turn.
            return int(role in ("user", "assistant"))
        return max(more - fewer, 0)

    def _shows_whole_tools(self) -> bool:
        """Tell whether a tool's schema reaches the prompt in full. Some templates show only a summary."""
        try:
            return "probeword" in self.tokenizer.decode(self._encode([_QUESTION], [_TOOL]))
        except RequestError:
            return False

    def _encode(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> list[int]:
        return self._chat_format.encode(Chat(messages, tools=tools)).token_ids if self._chat_format else []


def _most_per_token(tokens: Sequence[bytes]) -> NDArray[np.float64]:
    """Return, by byte, how often one token can hold it, in either case.

    It is infinite for bytes that a tokenizer may drop or normalize: those beyond ASCII or in no token.
    """
    owners = np.repeat(np.arange(len(tokens)), list(map(len, tokens)))
    pairs, counts = np.unique(
        256 * owners + np.frombuffer(b"".join(tokens).lower(), np.uint8), return_counts=True
    )
    most = np.zeros(256)
    np.maximum.at(most, pairs % 256, counts)
    return np.where((most > 0) & (np.arange(256) < 128), most, np.inf)


@dataclass
class LengthCheck:
    """Adds up lower bounds for one prompt, and raises `context_length_exceeded` once they pass a limit."""

    costs: PromptCosts
    max_model_len: int
    # Prompts of up to this many tokens may be tokenized. It is at least `max_model_len`.
    max_tokens: int
    param: str
    _tokens: float = 0
    _characters: float = 0
    _tokens_by_character: NDArray[np.float64] = field(default_factory=lambda: np.zeros(256))

    def add_tokens(self, count: float) -> None:
        self._tokens += count
        if self._tokens > self.max_tokens:
            raise self._refusal()

    def add_text(self, text: str, weight: float = 1) -> None:
        """Count a text by its characters and its words, without tokenizing it."""
        self._characters += weight * len(text)
        if self._characters > self.max_model_len * self.costs.tokenizer.longest_token:
            raise self._refusal()
        for start in range(0, len(text), SLICE_SIZE):
            raise_if_cancelled()
            piece = text[start : start + SLICE_SIZE]
            self.add_tokens(weight * self.costs.word_ends(piece))
            if len(piece) == SLICE_SIZE:  # It would not pay for each of many short texts.
                self._tokens_by_character += weight * self.costs.tokens_by_character(piece)
                if self._tokens_by_character.max() > self.max_tokens:
                    raise self._refusal()

    def add_chat(self, chat: Chat) -> None:
        """Count what every template shows of a chat, without rendering it. Templates may trim each text."""
        self.add_tokens(sum(self.costs.tokens_per_message.get(m.role, 0) for m in chat.messages))
        for message in chat.messages:
            texts = [part for part in message.parts if isinstance(part, str)]
            if message.role == "assistant":
                texts = ["".join(texts)]
                for end in self.costs.thinking_ends:
                    texts[0] = texts[0].rpartition(end)[2]
            for text in texts:
                self.add_text(text.strip())
            for call in message.tool_calls:
                self.add_text(call.arguments, 1 / JSON_ESCAPE_LENGTH)
        if self.costs.shows_whole_tools and chat.tool_choice != "none":
            for tool in chat.tools:
                # At half weight, because a template may show a schema in a shorter form than JSON.
                self.add_text(json.dumps(tool["function"], ensure_ascii=False), 1 / 2)

    def add_final_text(self, text: str) -> None:
        """Count a text that is about to be tokenized whole.

        A long text is first tokenized in slices. That stops once the text is refused, or once it seems to
        fit and even the densest possible rest would only double the limit.
        """
        before, tokenizer = self._tokens, self.costs.tokenizer
        self.add_text(text)
        most_per_character = 1 if text.isascii() else 4  # At worst, each UTF-8 byte is a token.
        counted, seen_per_character = before, float(most_per_character)
        for start in range(0, len(text), SLICE_SIZE):
            rest = len(text) - start
            seems_to_fit = counted + rest * seen_per_character <= self.max_tokens
            if seems_to_fit and counted + rest * most_per_character <= 2 * self.max_tokens:
                break
            raise_if_cancelled()
            piece = well_formed(text[start : start + SLICE_SIZE])
            # A cut may break one token into as many pieces as it has characters.
            counted += max(len(tokenizer.encode(piece)) - tokenizer.longest_token, 0)
            if counted > self.max_tokens:
                raise self._refusal()
            seen_per_character = (counted - before) / (start + len(piece))
        self._tokens = max(self._tokens, counted)

    def _refusal(self) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, and the prompt is "
            "longer. Shorten it.",
            param=self.param,
            code="context_length_exceeded",
        )
