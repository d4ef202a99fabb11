"""Reads a model's default sampling parameters and its end-of-sequence tokens."""

from dataclasses import dataclass
from typing import Any

from daybreak_core.architectures.config import read_json
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation_keys import read_generation_keys
from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import PARAMETERS
from daybreak_core.tokenizer.tokenizer import Tokenizer

SAMPLING_KEYS = tuple(name for name, parameter in PARAMETERS.items() if parameter.model_sets_default)


@dataclass(frozen=True)
class GenerationDefaults:
    """Holds the sampling defaults and the end-of-sequence token ids that a model's files specify."""

    # The values of those SAMPLING_KEYS that the model sets.
    sampling: dict[str, float]
    end_token_ids: frozenset[int]


def read_optional(model: Model, name: str) -> dict[str, Any]:
    """Return the JSON object in the model's file `name`, or an empty one if there is no such file."""
    path = model.folder / name
    return read_json(path) if path.exists() else {}


def read_generation_defaults(model: Model, tokenizer: Tokenizer) -> GenerationDefaults:
    """Read and validate the model's sampling defaults and end-of-sequence token ids.

    `do_sample: false` gives a default temperature of 0. The end tokens are the config's `eos_token_id` and
    the tokenizer's EOS token, less any id outside the model's vocabulary.
    """
    values = read_generation_keys(model.folder, model.config)
    sampling = {key: values[key] for key in SAMPLING_KEYS if values.get(key) is not None}
    for key, value in sampling.items():
        if type(value) not in ((int,) if PARAMETERS[key].type is int else (int, float)):
            raise SetupError(f"generation_config.json has `{key}` = {value!r}. Make it a number.")
    if values.get("do_sample") is False:
        sampling["temperature"] = 0.0

    sections = (values, model.config, model.config.get("text_config") or {})
    candidates = (section.get("eos_token_id") for section in sections)
    listed: Any = next((candidate for candidate in candidates if candidate is not None), [])
    ends = list(listed) if isinstance(listed, list) else [listed]
    if not all(type(token_id) is int for token_id in ends):
        raise SetupError(f"The model's `eos_token_id` is {listed!r}. Make it a token id or a list of them.")
    # Chat models often end a turn with the tokenizer's EOS token without listing it in `eos_token_id`.
    if (eos_token := tokenizer.named_tokens.get("eos_token", "")) in tokenizer.special_tokens:
        ends.append(tokenizer.special_tokens[eos_token])
    known = range(model.architecture.vocab_size)
    return GenerationDefaults(sampling, frozenset(token_id for token_id in ends if token_id in known))
