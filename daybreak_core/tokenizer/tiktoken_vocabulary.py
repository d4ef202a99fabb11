"""Implements the tokenizer of Moonshot's Kimi models.

The BPE ranks are in tiktoken.model, and the special tokens are in tokenizer_config.json. The model ships its
pre-tokenization regex only as Python code, which Daybreak never runs, so this module defines the regex.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tiktoken

from daybreak_core.architectures.config import read_json
from daybreak_core.architectures.description import Model
from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.errors import SetupError
from daybreak_core.hub.file_names import TIKTOKEN_FILE
from daybreak_core.tokenizer.special_tokens import longest_match_pattern
from daybreak_core.tokenizer.tokenizer_config import TokenizerConfig

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# This many special-token ids follow the ranks. Those that the config does not name are reserved.
NUM_SPECIAL_IDS = 256
# The published tokenizer cuts a text after MAX_TEXT characters, and a run of whitespace or of non-whitespace
# after MAX_RUN. That also bounds the cost of a word, and the depth of the pattern's backtracking.
MAX_TEXT, MAX_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN + 1},}}|(?<!\s)\s{{{MAX_RUN + 1},}}")


def uses_tiktoken(model: Model) -> bool:
    """Return whether the model has Kimi's tiktoken tokenizer.

    The presence of tiktoken.model is not enough, since other models use that file with other patterns.
    """
    if not (model.folder / TIKTOKEN_FILE).exists():
        return False
    if model.family.startswith("kimi"):
        return True
    settings = model.folder / "tokenizer_config.json"
    return settings.exists() and read_json(settings).get("tokenizer_class") == "TikTokenTokenizer"


class TiktokenTokenizer:
    """Implements `Tokenizer` for a Kimi model's tiktoken.model. Safe to use from several threads."""

    strips_first_space = False

    def __init__(self, folder: Path) -> None:
        ranks = _read_ranks(folder / TIKTOKEN_FILE)
        strings, shown = _read_special_tokens(folder / "tokenizer_config.json", len(ranks))
        self.special_tokens = self.markers = {string: token_id for token_id, string in strings.items()}
        self.named_tokens = TokenizerConfig(folder, {}, ()).named_tokens
        self.skipped_token_ids = frozenset(strings.keys() - shown)
        self._bytes = {rank: data for data, rank in ranks.items()}
        self._bytes |= {token_id: string.encode() for token_id, string in strings.items()}
        self.max_token_length = max(map(len, self._bytes.values()))
        self._special_pattern = longest_match_pattern(self.special_tokens)
        self._encoding = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.encode_pieces(self._special_pattern.split(text))

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        token_ids = []
        for index, piece in enumerate(pieces):
            if index % 2:
                token_ids.append(self.special_tokens[piece])
            elif piece:
                token_ids += self.encode_plain(piece)
        return token_ids

    def encode_plain(self, text: str) -> list[int]:
        token_ids = []
        for piece in _cut(text) if len(text) > MAX_RUN else (text,):
            raise_if_cancelled()
            token_ids += self._encoding.encode_ordinary(piece)
        return token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return b"".join([self.token_bytes(token_id) for token_id in token_ids]).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        return self._bytes.get(token_id, b"")


def _cut(text: str) -> Iterator[str]:
    """Split a long text into the chunks that Kimi's own tokenizer encodes separately.

    The text is cut every MAX_TEXT characters. A run of whitespace or of non-whitespace is also cut every
    MAX_RUN characters.
    """
    for offset in range(0, len(text), MAX_TEXT):
        piece, start = text[offset : offset + MAX_TEXT], 0
        for run in _LONG_RUN.finditer(piece):
            for end in range(run.start() + MAX_RUN, run.end(), MAX_RUN):
                yield piece[start:end]
                start = end
        yield piece[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Read and validate tiktoken.model's ranks. The library would panic on an invalid vocabulary."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Let this user read it.") from error
    if content.startswith(b"version https://git"):
        raise SetupError(f"{path} is a Git LFS pointer, not a vocabulary. Run `git lfs pull` there.")
    try:
        lines = (line.split() for line in content.splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("its ranks have gaps or repeats")
        if not all(bytes([byte]) in ranks for byte in range(256)):
            raise ValueError("some bytes have no token")
    except ValueError as error:
        raise SetupError(f"{path} is cut short or damaged ({error}). Fetch it again.") from error
    return ranks


def _read_special_tokens(path: Path, first_id: int) -> tuple[dict[int, str], set[int]]:
    """Read the special tokens from tokenizer_config.json. Their ids start at `first_id`.

    Returns a map from id to string, and the ids of the tokens that are not skipped in output text. The file
    marks those tokens with `special: false`, and they are the tags that structure an output.
    """
    strings = {i: f"<|reserved_token_{i}|>" for i in range(first_id, first_id + NUM_SPECIAL_IDS)}
    shown = set()
    try:
        for key, token in read_json(path).get("added_tokens_decoder", {}).items():
            if int(key) not in strings:
                raise ValueError(
                    f"id {key} is not among the {NUM_SPECIAL_IDS} after the {first_id} of {TIKTOKEN_FILE}"
                )
            if not isinstance(token.get("content"), str) or not token["content"]:
                raise ValueError(f"id {key} has no `content`")
            strings[int(key)] = token["content"]
            if token.get("special") is False:
                shown.add(int(key))
    except (AttributeError, ValueError) as error:
        raise SetupError(
            f"`added_tokens_decoder` in {path} cannot be used: {error}. Fetch both files again."
        ) from error
    return strings, shown
