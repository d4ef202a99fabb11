"""Reads a config's rotary embedding (RoPE) settings, and computes one frequency per pair of channels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daybreak_core.architectures.config import Config, merged
from daybreak_core.architectures.mrope import AXES

Frequencies = NDArray[np.float32]
# The keys of `rope_parameters` that apply under every type of scaling.
UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
DEFAULT_THETA = 10000.0


@dataclass(frozen=True)
class Rope:
    """Holds a model's rotary frequencies, with any context scaling already applied."""

    frequencies: tuple[float, ...]
    # YaRN's corrections: `magnitude` multiplies the cosines and sines, and `score_factor` MLA's attention
    # scores.
    magnitude: float = 1.0
    score_factor: float = 1.0
    positions: int = 0  # The context length that the scaling extends the model to. 0 if it does not say.
    axes: tuple[int, ...] = ()  # For M-RoPE, the axis (time, row or column) that each pair rotates by.


def plain_frequencies(theta: float, width: int) -> Frequencies:
    """Return the unscaled rotary frequencies for `width` channels and the base `theta`.

    Intermediate values are rounded to float32 at the same steps as in training, because large positions
    magnify any difference.
    """
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods: Frequencies = np.power(theta, exponents, dtype=np.float64).astype(np.float32)
    return np.float32(1) / periods


def read_rope(config: Config, width: int) -> Rope:
    """Read the settings of ordinary RoPE, which rotates all `width` channels by the token's position."""
    for section in _sections(config):
        section.expect("partial_rotary_factor", 1.0)
        section.expect("mrope_section")
    return _read_scaled(config, width)


def read_grid_rope(config: Config, head_size: int) -> Rope:
    """Read the settings of Qwen's interleaved M-RoPE, which rotates only the first part of each head.

    `partial_rotary_factor` gives the size of that part. The rotated pairs cycle through the time, row and
    column axes, until an axis has as many pairs as `mrope_section` gives it. The remaining pairs use time.
    """
    holder = _section_with(config, "partial_rotary_factor")
    width = int(head_size * holder.positive("partial_rotary_factor", 0.25))
    if width % 2 or not 0 < width <= head_size:
        raise holder.refuse("partial_rotary_factor", f"it must take whole pairs of the {head_size} channels")
    _section_with(config, "mrope_interleaved").expect("mrope_interleaved", True)
    holder = _section_with(config, "mrope_section")
    counts = holder.get("mrope_section", list, [11, 11, 10])
    if len(counts) != AXES or any(type(count) is not int or count < 0 for count in counts):
        raise holder.refuse("mrope_section", f"it must be {AXES} numbers of pairs")
    axes = (pair % AXES if pair < AXES * counts[pair % AXES] else 0 for pair in range(width // 2))
    return replace(_read_scaled(config, width), axes=tuple(axes))


def read_axial_theta(config: Config) -> float:
    """Return the base frequency of a vision encoder's 2D RoPE, and reject any scaling of it."""
    settings = _settings(config)
    settings.expect(settings.either("rope_type", "type"), "axial", "default")
    for section in _sections(config):
        section.expect("partial_rotary_factor", 1.0)
    return _theta(config)


def apply_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config `stored` with --hf-overrides merged in.

    transformers 4 wrote `rope_theta` and `rope_scaling`, and transformers 5 writes `rope_parameters`. An
    override of `rope_theta` or `rope_scaling` is adjusted so that it has the same effect on both layouts.
    """
    result = merged(stored, overrides)
    if all(isinstance(values.get("text_config"), dict) for values in (stored, overrides)):
        result["text_config"] = apply_overrides(stored["text_config"], overrides["text_config"])
    scaling, parameters = overrides.get("rope_scaling"), result.get("rope_parameters")
    if scaling and isinstance(scaling, dict) and isinstance(parameters, dict):
        kept = {key: parameters[key] for key in UNSCALED_KEYS if key in parameters}
        result["rope_scaling"] = kept | result["rope_scaling"]
    if (theta := overrides.get("rope_theta")) is not None:
        for name in ("rope_scaling", "rope_parameters"):
            if isinstance(result.get(name), dict) and "rope_theta" in result[name]:
                result[name] = result[name] | {"rope_theta": theta}
    return result


def _settings(config: Config) -> Config:
    """Return the config's `rope_scaling` section if it is not empty, and otherwise `rope_parameters`.

    transformers chooses in the same way. Raises a SetupError if a setting would be lost because only the
    ignored `rope_parameters` has it.
    """
    scaling = config.section("rope_scaling")
    if not (scaling.values or scaling.null_keys):
        return config.section("rope_parameters")
    hidden = config.values.get("rope_parameters")
    for key in UNSCALED_KEYS if isinstance(hidden, dict) else ():
        value = config.values["rope_parameters"].get(key)
        is_default = value is None or (key, value) == ("rope_theta", DEFAULT_THETA)
        if not (is_default or key in scaling.values or key in config.values):
            raise config.section("rope_parameters").refuse(
                key,
                "`rope_scaling` hides all of `rope_parameters`, so the model would run without that value. "
                f"Copy `{key}` into `rope_scaling`, in config.json or with --hf-overrides",
            )
    return scaling


def _sections(config: Config) -> tuple[Config, ...]:
    """Return the config sections that may hold a rope setting, in transformers' order of precedence."""
    return _settings(config), config


def _theta(config: Config) -> float:
    thetas = [section.positive("rope_theta") for section in _sections(config) if "rope_theta" in section]
    return thetas[0] if thetas else DEFAULT_THETA


def _section_with(config: Config, key: str) -> Config:
    """Return the part of the config that contains `key`: the top level or the section of RoPE settings.

    Returns the top level if neither has the key. Raises a SetupError if both have it with different values,
    because programs differ on which value wins.
    """
    holder, *others = [section for section in (config, _settings(config)) if key in section] or [config]
    for other in others:
        if other.values[key] != holder.values[key]:
            raise other.refuse(key, f"elsewhere it is {holder.values[key]}")
    return holder


def _read_scaled(config: Config, width: int) -> Rope:
    """Return the RoPE for `width` channels under the config's scaling: none, linear, llama3 or YaRN."""
    scaling, theta = _settings(config), _theta(config)
    type_key = scaling.either("rope_type", "type")
    scaling.expect(type_key, "default", "linear", "llama3", "yarn")

    frequencies = plain_frequencies(theta, width)
    match scaling.get(type_key, str, "default"):
        case "linear":
            rope = Rope(tuple((frequencies / scaling.positive("factor")).tolist()))
        case "llama3":
            rope = Rope(tuple(_llama3(frequencies, scaling, _trained_positions(config)).tolist()))
        case "yarn":
            rope = _yarn(frequencies, scaling, theta, _trained_positions(config))
        case _:
            return Rope(tuple(frequencies.tolist()))
    # transformers' DeepSeek applies this with any kind of scaling, though only YaRN defines it.
    mscale = _mscale(scaling.positive("factor"), scaling.get("mscale_all_dim", float, 0.0))
    return replace(rope, score_factor=mscale**2)


def _mscale(factor: float, strength: float) -> float:
    """Return YaRN's attention scaling factor (`mscale`) for a context that is extended `factor` times.

    `strength` is the coefficient from the config, such as `mscale_all_dim`.
    """
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _trained_positions(config: Config) -> int:
    key = "original_max_position_embeddings"
    holder = _section_with(config, key)
    return holder.size(key) if key in holder else config.size("max_position_embeddings")


def _blend(frequencies: Frequencies, kept: Frequencies, factor: float) -> Frequencies:
    """Return a weighted mix of the original RoPE frequencies and the frequencies divided by `factor`.

    `kept` is the weight of each original frequency, from 0 to 1.
    """
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)


def _llama3(frequencies: Frequencies, scaling: Config, trained: int) -> Frequencies:
    low, high = scaling.get("low_freq_factor", float), scaling.get("high_freq_factor", float)
    rotations = trained * frequencies / (2 * math.pi)
    return _blend(frequencies, np.clip((rotations - low) / (high - low), 0, 1), scaling.positive("factor"))


def _yarn(frequencies: Frequencies, scaling: Config, theta: float, trained: int) -> Rope:
    factor, pairs = scaling.positive("factor"), len(frequencies)

    def pair_index(rotations: float) -> float:
        return pairs * math.log(trained / (rotations * 2 * math.pi)) / math.log(theta)

    mscale = partial(_mscale, factor)
    low, high = (pair_index(scaling.positive(*key)) for key in (("beta_fast", 32.0), ("beta_slow", 1.0)))
    if scaling.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs, dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)
    rotated, everywhere = scaling.get("mscale", float, 0.0), scaling.get("mscale_all_dim", float, 0.0)
    magnitude = mscale(rotated) / mscale(everywhere) if rotated and everywhere else mscale(1)
    return Rope(
        tuple(_blend(frequencies, 1 - ramp, factor).tolist()),
        magnitude=scaling.positive("attention_factor", magnitude),
        positions=int(trained * factor),
    )
