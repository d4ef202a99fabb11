"""Text to token ids and back, behind an interface that any byte-level vocabulary can fill."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from daybreak_core.architectures.description import Model
from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.tokenizer.tiktoken_vocabulary import TiktokenTokenizer, uses_tiktoken
from daybreak_core.tokenizer.tokenizer_config import TokenizerConfig

# A word ends at a letter or digit that one of these follows.
_SEPARATORS = ' \n,"'
_LETTER_OR_DIGIT = r"[^\W_]"
WORD_END = re.compile(f"{_LETTER_OR_DIGIT}[{_SEPARATORS}]")
# A long text is tokenized in chunks, each to the first word end after this many characters. A call into the
# library cannot be cancelled, and takes about 0.5 s and 100 MB for each million characters.
CHUNK_LENGTH = 2**16

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")
# A byte-level vocabulary spells visible bytes as themselves, and the rest as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Tokenizer(Protocol):
    @property
    def controls(self) -> Mapping[str, int]:
        """The ids of the control tokens, by spelling."""

    @property
    def markers(self) -> Mapping[str, int]:
        """The control tokens, and those added to mark parts of a reply, such as `<think>`."""

    @property
    def hidden(self) -> Collection[int]:
        """The control tokens that a reply's text leaves out."""

    @property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """The spellings of `bos_token`, `eos_token` and the like, by those names."""

    @property
    def strips_first_space(self) -> bool:
        """Whether the space that begins a text's first token is no part of the text, as in SentencePiece."""

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """Tokenize text, in which a control token's spelling becomes that token.

        `framed` adds the model's BOS, if it uses one and the text does not already begin with it.
        """

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Tokenize one text, given as plain text (even indexes) and markers' spellings (odd indexes)."""

    def encode_plain(self, text: str) -> list[int]:
        """Never gives a control token, or another marker."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """The inverse of `encode`."""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. Empty for the ids that only pad the vocabulary."""


def load_tokenizer(model: Model) -> Tokenizer:
    if uses_tiktoken(model):
        return TiktokenTokenizer(model.folder)
    return JsonTokenizer(model.folder / "tokenizer.json", model.config)


class JsonTokenizer:
    """A tokenizer.json, with the settings in the files beside it. Safe to use from several threads."""

    def __init__(self, path: Path, model_config: Mapping[str, Any] | None = None) -> None:
        try:
            # Whether control tokens are matched is a setting of the object, so there are two.
            self._matching, self._plain = (tokenizers.Tokenizer.from_file(str(path)) for _ in range(2))
        except Exception as error:  # The library raises nothing narrower.
            raise SetupError(f"Cannot read {path} ({error}). Mend it or fetch the model again.") from error
        self._plain.encode_special_tokens = True
        config = TokenizerConfig(path.parent, model_config or {}, _decoder_steps(self._matching))
        self.named_tokens, self._fill_token = config.named_tokens, config.fill_token
        for tokenizer in (self._matching, self._plain):
            config.apply(tokenizer)
            tokenizer.no_truncation()
            tokenizer.no_padding()
            # Each thread would keep up to 80 MB of prompts' words, to save a tenth of the time.
            if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
                resize_cache(0)
        added = self._matching.get_added_tokens_decoder()
        self.controls = {token.content: token_id for token_id, token in added.items() if token.special}
        # Qwen and DeepSeek do not call all their markers special.
        tags = {token.content: token_id for token_id, token in added.items() if _TAG.fullmatch(token.content)}
        self.markers = self.controls | tags
        if others := [spelling for spelling in tags if spelling not in self.controls]:
            self._plain.add_special_tokens(others)
        self.hidden = frozenset(self.controls.values())
        self.longest_token = max(map(len, self._matching.get_vocab()))

        steps = _decoder_steps(self._matching)
        self._byte_level = "ByteLevel" in steps
        if not steps & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise SetupError(
                f"{path} has the decoder {sorted(steps)}, but Daybreak implements only byte-level and "
                "SentencePiece vocabularies. Choose another model."
            )
        self.strips_first_space = self._matching.decoder.decode(["\u2581a"]) == "a"
        # A SentencePiece vocabulary spells spaces as U+2581 in its added tokens too, such as Gemma's runs.
        self._bytes = {
            token_id: token.content.encode()
            for token_id, token in added.items()
            if self._byte_level or token.content in self.markers
        }
        framed = self._matching.encode("a")
        self._opening: list[int] = framed.ids[: [*framed.special_tokens_mask, 0].index(0)]
        self._closing: list[int] = framed.ids[len(framed) - [*framed.special_tokens_mask[::-1], 0].index(0) :]
        self._add_aliases(added)

    def _add_aliases(self, added: Mapping[int, tokenizers.AddedToken]) -> None:
        """Give each marker a secret second spelling, which the plain tokenizer does match.

        Tokenizing the text between markers piece by piece would lose what the markers do to their
        neighbours: they strip spaces, and they decide where SentencePiece adds one.
        """
        secret = secrets.token_hex(16)
        self._aliases = {spelling: f"<{secret}{token_id}>" for spelling, token_id in self.markers.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._plain.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[text], **{key: getattr(added[i], key) for key in flags})
                for text, i in self.markers.items()
            ]
        )
        self._marker_of_alias = {
            self._plain.token_to_id(self._aliases[text]): i for text, i in self.markers.items()
        }

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        if self._fill_token and self._fill_token in text:
            return self._encode_infill(text.split(self._fill_token), framed)
        token_ids = self._encode(self._matching, text, framed)
        if framed and token_ids[: 2 * len(self._opening)] == 2 * self._opening:
            del token_ids[: len(self._opening)]
        return token_ids

    def _encode(self, tokenizer: tokenizers.Tokenizer, text: str, framed: bool = False) -> list[int]:
        """Return the tokens of one call on the whole text. Cancelled work stops between chunks."""
        if len(text) <= CHUNK_LENGTH or self._chunk_end is None:
            return _encode_whole(tokenizer, text, framed)
        token_ids: list[int] = []
        start = 0
        while start < len(text):
            raise_if_cancelled()
            found = self._chunk_end.search(text, start + CHUNK_LENGTH)
            end = found.start() + 1 if found else len(text)
            # A chunk is tokenized after the end of the one before, whose tokens are then dropped. So it gets
            # no prefix space of its own, and an added token before it can still strip its spaces.
            overlap = text[max(start - self.longest_token, 0) : start]
            known, chunk_ids = (
                _encode_whole(tokenizer, each) for each in (overlap, overlap + text[start:end])
            )
            if chunk_ids[: len(known)] != known:  # A normalizer has made a token span the cut.
                return _encode_whole(tokenizer, text, framed)
            token_ids += chunk_ids[len(known) :]
            start = end
        return [*self._opening, *token_ids, *self._closing] if framed else token_ids

    @cached_property
    def _chunk_end(self) -> re.Pattern[str] | None:
        """Return a pattern for the word ends that no token spans, so that no BPE merge crosses them."""
        if not isinstance(self._matching.model, tokenizers.models.BPE):
            return None
        tokens = b"\0".join(map(self.token_bytes, range(self._matching.get_vocab_size())))
        spanned = {pair[1] for pair in WORD_END.findall(tokens.decode(errors="replace"))}
        separators = "".join(each for each in _SEPARATORS if each not in spanned)
        return re.compile(f"{_LETTER_OR_DIGIT}[{separators}]") if separators else None

    def _encode_infill(self, parts: Sequence[str], framed: bool) -> list[int]:
        """Tokenize the text before and after CodeLlama's `<FILL_ME>`, in the order that the model expects."""
        marks = [self.named_tokens.get(f"{name}_token", "") for name in ("prefix", "suffix", "middle")]
        if len(parts) > 2 or not all(mark in self.controls for mark in marks):
            raise RequestError(f"A prompt may hold one {self._fill_token}, if the model has infill tokens.")
        prefix, suffix = parts
        if not suffix:
            return self.encode(prefix, framed=framed)
        first, second, last = (self.controls[mark] for mark in marks)
        opening = self._opening if framed else []
        return [*opening, first, *self.encode(f" {prefix}"), second, *self.encode(suffix), last]

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        text = "".join(self._aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        return [self._marker_of_alias.get(token_id, token_id) for token_id in self.encode_plain(text)]

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(self._plain, text)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._matching.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spelt(self._matching.id_to_token(token_id) or "")
        return self._bytes[token_id]

    def _spelt(self, token: str) -> bytes:
        if self._byte_level:
            try:
                return token.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()


def _encode_whole(tokenizer: tokenizers.Tokenizer, text: str, framed: bool = False) -> list[int]:
    # Only the batch calls release the GIL.
    token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
    return token_ids


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> set[str]:
    return _step_names(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else set()


def _step_names(decoder: Mapping[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", [])))
