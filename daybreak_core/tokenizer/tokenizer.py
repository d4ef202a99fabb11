"""Defines the `Tokenizer` interface, and implements it for Hugging Face tokenizer.json files."""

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

# A word ends at a letter or digit that is followed by one of these characters.
_SEPARATORS = ' \n,"'
_LETTER_OR_DIGIT = r"[^\W_]"
WORD_END = re.compile(f"{_LETTER_OR_DIGIT}[{_SEPARATORS}]")
# A long text is tokenized in chunks, each of which ends at the first word end after this many characters. A
# call into the library cannot be cancelled, and takes about 0.5 s and 100 MB per million characters.
CHUNK_LENGTH = 2**16

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")
# A byte-level vocabulary writes visible bytes as themselves, and the rest as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Tokenizer(Protocol):
    """Converts between text and token ids, for a byte-level or SentencePiece vocabulary."""

    @property
    def special_tokens(self) -> Mapping[str, int]:
        """A map from each special token's string to its id."""

    @property
    def markers(self) -> Mapping[str, int]:
        """A map from string to id for all special tokens, and for added tag tokens such as `<think>`."""

    @property
    def skipped_token_ids(self) -> Collection[int]:
        """The ids of the special tokens that are left out of output text."""

    @property
    def max_token_length(self) -> int:
        """An upper bound on the number of characters that one token stands for."""

    @property
    def named_tokens(self) -> Mapping[str, str]:
        """A map from names such as `bos_token` and `eos_token` to those tokens' strings."""

    @property
    def strips_first_space(self) -> bool:
        """Whether decoding drops a leading space from the first token, as SentencePiece does."""

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenize text, turning each special-token string in it into that token.

        `add_special_tokens` adds what the model puts around a text, usually a BOS token. The BOS is not added
        if the text already begins with it. Kimi's tokenizer adds nothing.
        """

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Tokenize a text that has been split into plain text and special tokens.

        Items at even indexes are plain text, in which even a special-token string is tokenized as ordinary
        text. Each item at an odd index is the string of one special token or added tag, and becomes that
        token.
        """

    def encode_plain(self, text: str) -> list[int]:
        """Tokenize text, treating special-token strings and tags such as `<think>` as ordinary text."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of these tokens, including the strings of special tokens."""

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to the text, or b"" for an id that only pads the vocabulary.

        A special token gives the bytes of its string. The bytes may be only part of a UTF-8 character.
        """


def load_tokenizer(model: Model) -> Tokenizer:
    if uses_tiktoken(model):
        return TiktokenTokenizer(model.folder)
    return JsonTokenizer(model.folder / "tokenizer.json", model.config)


class JsonTokenizer:
    """Implements `Tokenizer` for a tokenizer.json and its config files. Safe to use from several threads."""

    def __init__(self, path: Path, model_config: Mapping[str, Any] | None = None) -> None:
        try:
            # Matching special-token strings is a setting of the library's object, so one of each is kept.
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
            # Disable the word cache. Each thread's would hold up to 80 MB, to save a tenth of the time.
            if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
                resize_cache(0)
        added = self._matching.get_added_tokens_decoder()
        self.special_tokens = {token.content: token_id for token_id, token in added.items() if token.special}
        # Qwen and DeepSeek do not flag all their markers as special.
        tags = {token.content: token_id for token_id, token in added.items() if _TAG.fullmatch(token.content)}
        self.markers = self.special_tokens | tags
        if others := [string for string in tags if string not in self.special_tokens]:
            self._plain.add_special_tokens(others)
        self.skipped_token_ids = frozenset(self.special_tokens.values())
        self.max_token_length = max(map(len, self._matching.get_vocab()))

        steps = _decoder_steps(self._matching)
        self._byte_level = "ByteLevel" in steps
        if not steps & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise SetupError(
                f"{path} has the decoder {sorted(steps)}, but Daybreak implements only byte-level and "
                "SentencePiece vocabularies. Choose another model."
            )
        self.strips_first_space = self._matching.decoder.decode(["\u2581a"]) == "a"
        # Other added tokens are decoded like ordinary ones: SentencePiece writes their spaces as U+2581 too,
        # as in Gemma's runs of spaces.
        self._bytes = {
            token_id: token.content.encode()
            for token_id, token in added.items()
            if self._byte_level or token.content in self.markers
        }
        probe = self._matching.encode("a")
        self._prefix_ids: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        self._suffix_ids: list[int] = probe.ids[len(probe) - [*probe.special_tokens_mask[::-1], 0].index(0) :]
        self._add_aliases(added)

    def _add_aliases(self, added: Mapping[int, tokenizers.AddedToken]) -> None:
        """Add a random, unguessable alias for each special token to the plain-text tokenizer.

        That tokenizer ignores real special-token strings. `encode_pieces` writes the aliases in place of
        trusted special tokens, and can then tokenize a whole prompt in one call. Tokenizing piece by piece
        would give other ids, because special tokens strip neighbouring spaces and decide where SentencePiece
        adds a space.
        """
        secret = secrets.token_hex(16)
        self._aliases = {string: f"<{secret}{token_id}>" for string, token_id in self.markers.items()}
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

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if self._fill_token and self._fill_token in text:
            return self._encode_infill(text.split(self._fill_token), add_special_tokens)
        token_ids = self._encode(self._matching, text, add_special_tokens)
        if add_special_tokens and token_ids[: 2 * len(self._prefix_ids)] == 2 * self._prefix_ids:
            del token_ids[: len(self._prefix_ids)]
        return token_ids

    def _encode(
        self, tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
    ) -> list[int]:
        """Tokenize a text, in chunks if it is long, so that a cancelled request can stop between chunks.

        The token ids are the same as if the whole text were tokenized at once.
        """
        if len(text) <= CHUNK_LENGTH or self._chunk_end is None:
            return _encode_whole(tokenizer, text, add_special_tokens)
        token_ids: list[int] = []
        start = 0
        while start < len(text):
            raise_if_cancelled()
            found = self._chunk_end.search(text, start + CHUNK_LENGTH)
            end = found.start() + 1 if found else len(text)
            # Each chunk is tokenized after the end of the previous one, whose tokens are then dropped. So the
            # chunk gets no prefix space of its own, and an added token before it can still strip its spaces.
            overlap = text[max(start - self.max_token_length, 0) : start]
            known, chunk_ids = (
                _encode_whole(tokenizer, each) for each in (overlap, overlap + text[start:end])
            )
            if chunk_ids[: len(known)] != known:  # A normalizer has made a token span the cut.
                return _encode_whole(tokenizer, text, add_special_tokens)
            token_ids += chunk_ids[len(known) :]
            start = end
        return [*self._prefix_ids, *token_ids, *self._suffix_ids] if add_special_tokens else token_ids

    @cached_property
    def _chunk_end(self) -> re.Pattern[str] | None:
        """A regex for the word boundaries at which a long text can be cut without changing its token ids.

        It is None if this vocabulary has no such boundaries, or is not BPE.
        """
        if not isinstance(self._matching.model, tokenizers.models.BPE):
            return None
        tokens = b"\0".join(map(self.token_bytes, range(self._matching.get_vocab_size())))
        spanned = {pair[1] for pair in WORD_END.findall(tokens.decode(errors="replace"))}
        separators = "".join(each for each in _SEPARATORS if each not in spanned)
        return re.compile(f"{_LETTER_OR_DIGIT}[{separators}]") if separators else None

    def _encode_infill(self, parts: Sequence[str], add_special_tokens: bool) -> list[int]:
        """Tokenize a CodeLlama fill-in-the-middle prompt as `<PRE> prefix <SUF> suffix <MID>`.

        `parts` is the prompt split at `<FILL_ME>`. If the suffix is empty, the prefix is tokenized as an
        ordinary prompt. Raises a RequestError if there are more than two parts, or if the model lacks the
        infill tokens.
        """
        marks = [self.named_tokens.get(f"{name}_token", "") for name in ("prefix", "suffix", "middle")]
        if len(parts) > 2 or not all(mark in self.special_tokens for mark in marks):
            raise RequestError(f"A prompt may hold one {self._fill_token}, if the model has infill tokens.")
        prefix, suffix = parts
        if not suffix:
            return self.encode(prefix, add_special_tokens=add_special_tokens)
        first, second, last = (self.special_tokens[mark] for mark in marks)
        prefix_ids = self._prefix_ids if add_special_tokens else []
        return [*prefix_ids, first, *self.encode(f" {prefix}"), second, *self.encode(suffix), last]

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        text = "".join(self._aliases[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        return [self._marker_of_alias.get(token_id, token_id) for token_id in self.encode_plain(text)]

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(self._plain, text)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._matching.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def token_bytes(self, token_id: int) -> bytes:
        if (data := self._bytes.get(token_id)) is None:
            data = self._bytes[token_id] = self._bytes_of(self._matching.id_to_token(token_id) or "")
        return data

    def _bytes_of(self, token: str) -> bytes:
        """Return the bytes that a token's string in the vocabulary stands for."""
        if self._byte_level:
            try:
                return token.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()


def _encode_whole(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch calls release the GIL.
    token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return token_ids


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> set[str]:
    return _step_names(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else set()


def _step_names(decoder: Mapping[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_names, decoder.get("decoders", [])))
