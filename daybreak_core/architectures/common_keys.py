"""Rejects the config keys that transformers applies to every model type and Daybreak does not implement.

A family's `describe` reads the keys of its own config class. The keys here are read by transformers' shared
code for masks, caches and loading, so they take effect in any config.json.
`tests/daybreak_core/architectures/test_config_keys.py` finds the keys that transformers reads, and fails on
one that neither place handles.
"""

from collections.abc import Callable
from functools import partial

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.description import Architecture

# The suffixes of the names of transformers' text generation classes.
GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")

Rule = Callable[[Config, str], None]


def check_common_keys(config: Config, architecture: Architecture, max_model_len: int) -> None:
    """Raise a SetupError if config.json turns on a generic transformers feature that Daybreak lacks.

    Examples are a sliding window and non-causal attention. Call this after the model family's `describe`
    function, because keys that `describe` has already read are skipped.
    """
    window = partial(_check_window, max_model_len)
    decoder: dict[str, Rule] = {
        "is_causal": _check_causal,
        "sliding_window": window,
        "attention_chunk_size": window,
        "layer_types": _check_layer_types,
        "per_layer_config": _check_empty,
        "kv_sharing_modes": _check_empty,
        "is_encoder_decoder": _check_empty,
    }
    # The last two keys name other files to read in place of the weights and of config.json.
    outermost: dict[str, Rule] = {
        "architectures": _check_task,
        "transformers_weights": _check_empty,
        "configuration_files": _check_empty,
    }
    sections = [(config, outermost | decoder)]
    if config.was_read("text_config") and "text_config" in config:
        sections.append((config.section("text_config"), decoder))
    if architecture.vision:
        vision: dict[str, Rule] = {"is_causal": _check_empty, "per_layer_config": _check_empty}
        sections.append((config.section("vision_config"), vision))
    for section, rules in sections:
        for key, rule in rules.items():
            if not section.was_read(key):
                rule(section, key)


def _check_empty(config: Config, key: str) -> None:
    if key in config and config.values[key]:
        raise config.refuse(key, "Daybreak does not implement that key")


def _check_causal(config: Config, key: str) -> None:
    if not config.get(key, bool, True):
        raise config.refuse(key, "Daybreak serves only models whose attention is causal")


def _check_window(max_model_len: int, config: Config, key: str) -> None:
    """Raise a SetupError if the attention window that `key` sets is shorter than `max_model_len`.

    A window of at least that length has no effect, so it is accepted.
    """
    if key in config and (window := config.size(key)) < max_model_len:
        raise config.refuse(
            key,
            "Daybreak attends to the whole context. To serve only contexts that fit the window, give "
            f"--max-model-len {window}",
        )


def _check_layer_types(config: Config, key: str) -> None:
    if key in config and any(kind != "full_attention" for kind in config.get(key, list)):
        raise config.refuse(key, 'Daybreak implements only "full_attention" for this model type')


def _check_task(config: Config, key: str) -> None:
    names = config.get(key, list, [])
    if names and not any(str(name).endswith(GENERATING_CLASSES) for name in names):
        raise config.refuse(
            key,
            "Daybreak serves only models that generate text, not reward, classification or embedding "
            "models. Choose a model whose class is a ...ForCausalLM or a ...ForConditionalGeneration",
        )
