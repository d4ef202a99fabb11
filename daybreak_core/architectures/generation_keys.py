"""Reads a model's generation config, and rejects settings that would need features that Daybreak lacks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from daybreak_core.architectures.config import merged, read_json
from daybreak_core.errors import SetupError

GENERATION_FILE = "generation_config.json"
# The values, besides null, at which each key does nothing in transformers' `generate`. Keys that limit a
# reply's length or time are not here: the request sets those limits.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),  # This length includes the prompt.
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "suppress_tokens": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}
# These keys take effect only with `do_sample: true`.
NEUTRAL_SAMPLING_VALUES: dict[str, tuple[object, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
REFUSED_KEYS = NEUTRAL_VALUES.keys() | NEUTRAL_SAMPLING_VALUES.keys()
# The config key under which --hf-overrides of REFUSED_KEYS are kept, so that they reach a gateway along with
# the config.
OVERRIDES_KEY = "daybreak_generation_overrides"


def with_generation_overrides(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with the --hf-overrides of unsupported generation settings saved in it.

    The overrides are stored under OVERRIDES_KEY, and `read_generation_keys` later applies them on top of
    generation_config.json. This lets a user switch off a setting such as `num_beams`.
    """
    given = {key: value for key, value in overrides.items() if key in REFUSED_KEYS}
    return merged(config, {OVERRIDES_KEY: given}) if given else config


def read_generation_keys(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's generation settings, and raise for any that Daybreak does not implement.

    They come from generation_config.json or, as in transformers, from `config` if that file is absent. The
    --hf-overrides that `with_generation_overrides` saved in `config` are applied on top. Settings that limit
    a reply's length or time are not rejected, since the request sets those limits.
    """
    sections: list[object]
    if (folder / GENERATION_FILE).exists():
        file, sections = GENERATION_FILE, [read_json(folder / GENERATION_FILE)]
    else:
        file, sections = "config.json", [config.get("text_config"), dict(config)]
    values = {
        key: value
        for section in sections
        if isinstance(section, dict)
        for key, value in section.items()
        if value is not None
    }
    overrides = config.get(OVERRIDES_KEY)
    overrides = overrides if isinstance(overrides, dict) else {}
    values |= overrides
    for key, neutral in (
        NEUTRAL_VALUES | (NEUTRAL_SAMPLING_VALUES if values.get("do_sample") else {})
    ).items():
        if values.get(key) is not None and values[key] not in neutral:
            raise SetupError(
                f"{'--hf-overrides' if key in overrides else file} has `{key}` = "
                f"{json.dumps(values[key]):.80}, which changes transformers' replies, but Daybreak does not "
                f"implement it. To serve without it, give --hf-overrides '{json.dumps({key: None})}'."
            )
    return values
