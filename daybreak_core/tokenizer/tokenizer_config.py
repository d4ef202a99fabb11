"""Applies tokenizer_config.json, special_tokens_map.json and added_tokens.json as transformers does.

`add_bos_token` and `add_eos_token` are not read: transformers ignores them beside a tokenizer.json.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from daybreak_core.architectures.config import read_json
from daybreak_core.errors import SetupError

_SPACE = "\u2581"
# Named tokens that the vocabulary lacks are given new ids in this order.
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILL_TOKENS = {
    "prefix_token": f"{_SPACE}<PRE>",
    "middle_token": f"{_SPACE}<MID>",
    "suffix_token": f"{_SPACE}<SUF>",
    "eot_token": f"{_SPACE}<EOT>",
    "fill_token": "<FILL_ME>",
}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
# The named tokens that each tokenizer class has, unless the files say otherwise.
_DEFAULT_TOKENS = {
    "Llama": _LLAMA_TOKENS,
    "CodeLlama": _LLAMA_TOKENS | _INFILL_TOKENS,
    "Cohere": {f"{name}_token": f"<{name.upper()}>" for name in ("unk", "pad", "cls", "sep")}
    | {"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>", "mask_token": "<MASK_TOKEN>"},
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": _GPT2_TOKENS,
    "GPTNeoX": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2": _QWEN_TOKENS,
    "Qwen3_5": _QWEN_TOKENS,
}
_BYTE_LEVEL_CLASSES = ("Cohere", "GPT2", "GPTNeoX", "Qwen2", "Qwen3_5")
# The characters that each Qwen class's pre-tokenization pattern counts as letters.
_QWEN_LETTERS = {"Qwen2": r"\p{L}", "Qwen3_5": r"\p{L}\p{M}"}
# The tokenizer class that each model type uses, whatever the files name. "" leaves tokenizer.json unchanged.
_FORCED_CLASSES = {
    "granitemoe": "",
    "kimi_linear": "",
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
}
# The tokenizer class that each model type uses if the files name none.
_FALLBACK_CLASSES = {"qwen3": "Qwen2", "qwen3_moe": "Qwen2", "qwen3_5_text": "Qwen3_5"}


class TokenizerConfig:
    """Reads the config files beside a tokenizer.json, and applies them as transformers does."""

    def __init__(self, folder: Path, model_config: Mapping[str, Any], decoder_steps: Collection[str]) -> None:
        """Read the files in `folder`.

        `model_config` is the content of config.json. `decoder_steps` names the steps of tokenizer.json's
        decoder.
        """
        self._folder = folder
        self._values = values = self._read("tokenizer_config.json")
        is_byte_level = "ByteLevel" in decoder_steps
        self._class = _class_name(values, model_config, is_byte_level=is_byte_level)
        if self._class in _DEFAULT_TOKENS and is_byte_level != (self._class in _BYTE_LEVEL_CLASSES):
            raise SetupError(
                f"transformers reads {folder / 'tokenizer.json'} as a {self._class}Tokenizer, which garbles "
                f"a vocabulary that is {'' if is_byte_level else 'not '}byte-level. Correct "
                "`tokenizer_class` or `model_type`, or choose another model."
            )
        # special_tokens_map.json and added_tokens.json count only if there is no `added_tokens_decoder`.
        self._is_legacy = "added_tokens_decoder" not in values
        legacy = self._read("special_tokens_map.json") if self._is_legacy else {}
        try:
            self._named, self._extra = _special_tokens(values, legacy, _DEFAULT_TOKENS.get(self._class, {}))
            self._added = self._added_tokens()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SetupError(
                f"The tokens in tokenizer_config.json, special_tokens_map.json or added_tokens.json in "
                f"{folder} are malformed ({error!r}). Correct them, or fetch the model again."
            ) from error
        self.named_tokens: Mapping[str, str] = {name: token.content for name, token in self._named.items()}
        # The string that marks the gap in a fill-in-the-middle prompt.
        self.fill_token = self.named_tokens.get("fill_token") if self._class == "CodeLlama" else None

    def apply(self, tokenizer: Tokenizer) -> None:
        """Set a tokenizer's pipeline and added tokens, in place, to those that AutoTokenizer would give it.

        `tokenizer` was read from tokenizer.json. Unlike AutoTokenizer, this turns BPE dropout off, and keeps
        a GPT-2 tokenizer's own pre-tokenization steps. Raises a SetupError for an unsupported setting.
        """
        self._check(tokenizer)
        self._set_pipeline(tokenizer)
        in_file = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        listed = in_file | {
            t.content: t for t in self._added if not (self._is_legacy and t.content in in_file)
        }
        named, tokens = set(self.named_tokens.values()), []
        for content, token in listed.items():
            # A class with a pipeline of its own adds every token again, and makes the named ones special.
            is_added = self._class in _DEFAULT_TOKENS or repr(token) != repr(in_file.get(content))
            if is_added:
                tokens.append(_token(_fields(token), special=True) if content in named else token)
        tokens += [t for t in (*self._named.values(), *self._extra) if t.content not in listed]
        tokenizer.add_tokens(tokens)

    def _added_tokens(self) -> list[AddedToken]:
        """Return the added tokens from `added_tokens_decoder` or else added_tokens.json, sorted by id."""
        if not self._is_legacy:
            listed = sorted(self._values["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
            return [_token(fields) for _, fields in listed]
        special = {token.content for token in (*self._named.values(), *self._extra)}
        ids = self._read("added_tokens.json")
        return [
            AddedToken(content, special=content in special, normalized=content not in special)
            for content in sorted(ids, key=ids.__getitem__)
        ]

    def _set_pipeline(self, tokenizer: Tokenizer) -> None:
        """Override tokenizer.json's normalizer, pre-tokenizer and decoder, as transformers does.

        Classes such as LlamaTokenizer and Qwen2Tokenizer define these steps in code, and ignore the file's.
        Nothing is changed unless the vocabulary is BPE. BPE dropout is turned off for every class.
        """
        prefix_space, model = self._values.get("add_prefix_space"), tokenizer.model
        if not isinstance(model, models.BPE):
            return
        model.dropout = None  # BPE dropout makes tokenizing random, and is meant for training.
        if self._class in ("Llama", "CodeLlama"):
            is_legacy = self._class == "Llama" and self._values.get("legacy")
            scheme = "never" if prefix_space is False else "always" if is_legacy else "first"
            model.byte_fallback, model.ignore_merges = True, False
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
            tokenizer.decoder = _sentencepiece_decoder(strips=scheme != "never" or self._class == "CodeLlama")
        elif self._class == "Gemma":
            model.byte_fallback, model.ignore_merges = True, False
            tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", _SPACE), None
            tokenizer.decoder = _sentencepiece_decoder(strips=False)
        elif letters := _QWEN_LETTERS.get(self._class):
            words = (
                rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
                rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            )
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
            model.ignore_merges = False
            tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex(words), behavior="isolated"), to_bytes]
            )
        elif self._class in ("Cohere", "GPTNeoX"):
            digits = [pre_tokenizers.Digits(individual_digits=True)] if self._class == "Cohere" else []
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
            model.ignore_merges = False
            tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, to_bytes])
            if self._class == "GPTNeoX":  # This class adds no BOS or EOS, whatever the files say.
                tokenizer.post_processor = None
        elif self._class == "GPT2":
            # AutoTokenizer would also drop the file's other steps, such as SmolLM's splitting of digits.
            # They stay, because the model was trained with them.
            first = tokenizer.pre_tokenizer
            steps: Any = first if isinstance(first, pre_tokenizers.Sequence) else [first]
            for step in steps:
                if isinstance(step, pre_tokenizers.ByteLevel):
                    step.add_prefix_space = bool(prefix_space)

    def _check(self, tokenizer: Tokenizer) -> None:
        """Raise a SetupError if tokenizer_config.json turns on a setting that Daybreak does not implement."""
        for key in ("split_special_tokens", "fast_tokenizer_files"):
            if self._values.get(key):
                self._refuse(key)
        is_bpe = isinstance(tokenizer.model, models.BPE)
        is_forced = self._values.get(
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
        )
        if self._values.get("clean_up_tokenization_spaces") and (is_forced or not is_bpe):
            self._refuse("clean_up_tokenization_spaces")

    def _refuse(self, key: str) -> NoReturn:
        raise SetupError(
            f"{self._folder / 'tokenizer_config.json'} sets `{key}`, which Daybreak does not implement. "
            "Remove the key to tokenize without it, or choose another model."
        )

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json(path) if path.exists() else {}


def _class_name(values: Mapping[str, Any], model_config: Mapping[str, Any], *, is_byte_level: bool) -> str:
    """Return the name of the class that AutoTokenizer would choose, shortened: "Llama" for LlamaTokenizer.

    `values` is the content of tokenizer_config.json, and `model_config` is the content of config.json. The
    result is "" if no particular class applies, so that tokenizer.json's own pipeline is used.
    """
    model_type = model_config.get("model_type", "")
    if model_type in _FORCED_CLASSES:
        return _FORCED_CLASSES[model_type]
    named = str(values.get("tokenizer_class") or model_config.get("tokenizer_class") or "")
    name = named.removesuffix("Fast").removesuffix("Tokenizer") or _FALLBACK_CLASSES.get(model_type, "")
    # DeepSeek's models name Llama's class for a vocabulary that is not SentencePiece.
    return "" if name == "Llama" and is_byte_level else name


def _special_tokens(
    values: Mapping[str, Any], legacy: Mapping[str, Any], defaults: Mapping[str, str]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Return two collections of special tokens: a dict by names such as `bos_token`, and a list of the rest.

    `values` is the content of tokenizer_config.json, and `legacy` is the content of special_tokens_map.json.
    `defaults` holds the tokenizer class's default tokens.
    """
    named = {**dict.fromkeys(_STANDARD_NAMES), **defaults, **values, **legacy}
    named = {name: value for name, value in named.items() if name.endswith("_token")}
    named |= values.get("model_specific_special_tokens") or {}
    extra: list[Any] = []
    for place in (values, legacy):
        listed = place.get("extra_special_tokens")
        if isinstance(listed, dict):
            named |= listed
        elif listed:
            extra += listed
        if not extra:
            extra += place.get("additional_special_tokens") or ()
    # `add_bos_token` and its like are switches, not tokens.
    tokens = {name: value for name, value in named.items() if value and isinstance(value, str | dict)}
    return (
        {name: _token(value, special=True) for name, value in tokens.items()},
        [_token(value, special=True) for value in extra],
    )


def _token(value: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    return AddedToken(
        fields["content"], **{key: fields[key] for key in _TOKEN_FLAGS if key in fields} | flags
    )


def _fields(token: AddedToken) -> dict[str, Any]:
    return {key: getattr(token, key) for key in ("content", *_TOKEN_FLAGS)}


def _sentencepiece_decoder(*, strips: bool) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips else steps)
