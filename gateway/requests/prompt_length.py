"""Rejects a prompt that is far too long before much of it is rendered or tokenized.

Tokenizing costs hundreds of milliseconds per megabyte, and about 200 bytes of memory per token. Only lower
bounds on the length lead to a rejection here, with one exception: millions of characters without a word end,
which cannot be tokenized in chunks. The exact length is checked after tokenizing.
"""

import json
import random
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.chat.messages import ROLES, Chat, ChatFormat, Json, Message
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.tokenizer import WORD_END, Tokenizer

# The most characters or tokens that are passed to one call into C. A thread gives up the GIL, or sees a
# cancellation, only between such calls.
SLICE_SIZE = 32_768
# A JSON escape such as \u4e2d is this many times as long as the character that a template may show for it.
JSON_ESCAPE_LENGTH = 6
# A prompt's length is estimated by tokenizing SAMPLE_SIZE characters out of about every SAMPLE_SPACING.
SAMPLE_SIZE, SAMPLE_SPACING = 128, 8192
# A prompt is tokenized whole unless its estimate is more than this many times the limit.
ESTIMATE_MARGIN = 1.5
# The longest run of characters without a word end. Twice the token limit is allowed if that is more.
# Chinese has no word ends, and at most about two characters per token.
MAX_RUN_LENGTH = 2**21

_WORD_BYTES = (string.ascii_letters + string.digits).encode()
_SEPARATOR_BYTES = (string.punctuation + " \n").encode()
_QUESTION = Message("user", ("a",))
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "x-note": {"b": "probeword"}}}}
_TOOL = {"type": "function", "function": {"name": "a", "description": "A.", "parameters": _SCHEMA}}


class PromptCosts:
    """Computes cheap lower bounds on a prompt's token count, for one tokenizer and chat template."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, chat_format: ChatFormat | None) -> None:
        self.tokenizer, self._chat_format = tokenizer, chat_format
        tokens = list(map(tokenizer.token_bytes, range(vocab_size)))
        # If no token has some separator after a letter or digit, a token must end wherever a text has that.
        vocabulary = b"\0".join(tokens)
        inside_tokens = b"".join(set(re.findall(rb"(?<=[A-Za-z0-9])[^A-Za-z0-9\0]", vocabulary)))
        separators = _SEPARATOR_BYTES.translate(None, inside_tokens)
        # A translation table: "a" for letters and digits, " " for such separators, and "." for the rest.
        self._byte_classes = b"".join(
            b"a" if byte in _WORD_BYTES else b" " if byte in separators else b"." for byte in range(256)
        )
        self._max_per_token = _max_per_token(tokens)
        # By role, the fewest tokens that the template adds for a message, such as its role markers. A model
        # may have another template for chats with tools, so both are measured.
        self.tokens_per_message = {
            role: min(self._tokens_per_message(role, tools) for tools in ((), [_TOOL])) for role in ROLES
        }
        # Whether a tool's whole schema reaches the prompt. Some templates show only a summary.
        self.shows_whole_tools = self._shows_whole_tools()
        # Templates drop the reasoning of earlier turns, which ends with one of these.
        self.reasoning_ends = {
            "</think>",
            *(chat_format.reasoning_format.ends if chat_format and chat_format.reasoning_format else ()),
        }

    def word_ends(self, text: str) -> int:
        """Return a lower bound on a text's tokens, by counting the word ends that no token can span.

        This is about a hundred times as fast as tokenizing.
        """
        return text.encode(errors="replace").translate(self._byte_classes).count(b"a ")

    def tokens_by_character(self, text: str) -> NDArray[np.float64]:
        """Return 256 lower bounds on a text's token count, one for each byte value.

        Each bound is the byte's count in the text, divided by the most times that the byte occurs in one
        token. This catches a text without word ends, such as one letter repeated a million times.
        """
        data = np.frombuffer(text.encode(errors="replace").lower(), np.uint8)
        return np.bincount(data, minlength=256) / self._max_per_token

    def _tokens_per_message(self, role: str, tools: Sequence[Json]) -> int:
        """Return the fewest tokens that the chat template adds for one message of `role`, besides its text.

        Measures an empty message that follows another of the same role. That is the cheapest case, because a
        template may merge such messages. If the template rejects such a chat, returns 1 for "user" and
        "assistant", and 0 for other roles.
        """
        repeated = Message(role, (), tool_call_id="call00001" if role == "tool" else None)
        try:
            fewer, more = (len(self._encode([_QUESTION, *[repeated] * n, _QUESTION], tools)) for n in (2, 3))
        except RequestError:  # The template wants roles to alternate, so it marks every turn.
            return int(role in ("user", "assistant"))
        return max(more - fewer, 0)

    def _shows_whole_tools(self) -> bool:
        """Return whether the chat template puts a tool's whole JSON schema in the prompt, and not a summary.

        The test renders a tool with a marker word deep inside its schema, and looks for that word.
        """
        try:
            return "probeword" in self.tokenizer.decode(self._encode([_QUESTION], [_TOOL]))
        except RequestError:
            return False

    def _encode(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> list[int]:
        return self._chat_format.encode(Chat(messages, tools=tools)).token_ids if self._chat_format else []


def _max_per_token(tokens: Sequence[bytes]) -> NDArray[np.float64]:
    """Return, for each byte value, the most times that it occurs in one token, ignoring case.

    The value is infinite for bytes that a tokenizer may drop or normalize: those beyond ASCII or in no token.
    """
    owners = np.repeat(np.arange(len(tokens)), list(map(len, tokens)))
    pairs, counts = np.unique(
        256 * owners + np.frombuffer(b"".join(tokens).lower(), np.uint8), return_counts=True
    )
    maxima = np.zeros(256)
    np.maximum.at(maxima, pairs % 256, counts)
    return np.where((maxima > 0) & (np.arange(256) < 128), maxima, np.inf)


@dataclass
class LengthCheck:
    """Rejects an overlong prompt early, by keeping a lower bound on its token count as text is added.

    The `add_*` methods raise RequestError as soon as the bound exceeds `max_tokens`.
    """

    costs: PromptCosts
    max_tokens: int
    # The error's message, and the field that it blames.
    reason: str
    param: str
    # Three separate lower bounds on the tokens so far. The last is by byte, as in `tokens_by_character`.
    tokens: float = 0
    _tokens_by_size: float = 0
    _tokens_by_character: NDArray[np.float64] | float = 0
    _estimated_tokens: float = 0
    # Samples are taken at random places, so that no text can be made to look shorter than it is.
    _next_sample: int = field(default_factory=lambda: int(random.random() * SAMPLE_SPACING))

    def add_tokens(self, count: float) -> None:
        self.tokens += count
        self._check(self.tokens)

    def add_text(self, text: str, weight: float = 1) -> None:
        """Add a text to the lower bound on the prompt's token count, without tokenizing the text.

        `weight` is the smallest fraction of the text that the chat template could put in the prompt. At full
        weight, a run of millions of characters without a word end raises RequestError too.
        """
        self._tokens_by_size += weight * len(text) / self.costs.tokenizer.max_token_length
        self._check(self._tokens_by_size)
        if weight == 1:
            self._check_runs(text)
        for piece in _slices(text):
            self.add_tokens(weight * self.costs.word_ends(piece))
            if len(piece) == SLICE_SIZE:  # This count is too slow to do for each of many short texts.
                self._tokens_by_character += weight * self.costs.tokens_by_character(piece)
                self._check(float(np.max(self._tokens_by_character)))

    def add_chat(self, chat: Chat) -> None:
        """Add a chat to the lower bound on the prompt's token count, without applying the chat template.

        Leaves out what a template may drop, such as earlier reasoning and the whitespace around each text.
        """
        self.add_tokens(sum(self.costs.tokens_per_message.get(m.role, 0) for m in chat.messages))
        for message in chat.messages:
            texts = [part for part in message.parts if isinstance(part, str)]
            if message.role == "assistant":
                texts = ["".join(texts)]
                for end in self.costs.reasoning_ends:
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
        """Add rendered prompt text to the lower bound on the token count, just before the text is tokenized.

        A few short samples are tokenized to estimate the length. If the estimate is far over the limit, the
        text is tokenized slice by slice, and RequestError is raised once the limit is certainly exceeded.
        Otherwise only the samples are tokenized here.
        """
        counted, tokenizer = self.tokens, self.costs.tokenizer
        self.add_text(text)
        if self._seems_too_long(text):
            for piece in _slices(text):
                # A cut may break one token into as many pieces as it has characters.
                counted += max(len(tokenizer.encode(well_formed(piece))) - tokenizer.max_token_length, 0)
                self._check(counted)
            self.tokens = max(self.tokens, counted)

    def _seems_too_long(self, text: str) -> bool:
        """Return whether the prompt's estimated token count is far over the limit once `text` is added.

        The estimate comes from tokenizing short samples at random places, and accumulates across calls.
        """
        while self._estimated_tokens <= ESTIMATE_MARGIN * self.max_tokens:
            if self._next_sample >= len(text):
                self._next_sample -= len(text)  # A chat format may give its prompt as many texts.
                return False
            raise_if_cancelled()
            start = max(min(self._next_sample, len(text) - SAMPLE_SIZE), 0)
            sample = well_formed(text[start : start + SAMPLE_SIZE])
            self._estimated_tokens += SAMPLE_SPACING * len(self.costs.tokenizer.encode(sample)) / len(sample)
            self._next_sample += random.randint(SAMPLE_SPACING // 2, SAMPLE_SPACING * 3 // 2)
        return True

    def _check_runs(self, text: str) -> None:
        """Raise RequestError if `text` has millions of consecutive characters without a word boundary.

        Such a run cannot be tokenized in chunks, so it would take one very long tokenizer call.
        """
        limit = max(MAX_RUN_LENGTH, 2 * self.max_tokens)
        if len(text) <= limit:
            return
        run = 0
        for piece in _slices(text):
            run = 0 if WORD_END.search(piece) else run + len(piece)
            if run > limit:
                raise RequestError(
                    f"The prompt has over {limit:,} characters in a row in which no word ends. Shorten it.",
                    param=self.param,
                    code="context_length_exceeded",
                )

    def _check(self, tokens: float) -> None:
        if tokens > self.max_tokens:
            raise RequestError(self.reason, param=self.param, code="context_length_exceeded")


def _slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), SLICE_SIZE):
        raise_if_cancelled()
        yield text[start : start + SLICE_SIZE]
