"""Rotary position settings, reduced to one frequency per pair of channels."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from families.config import Config

Frequencies = NDArray[np.float32]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    # YaRN's adjustments. The first multiplies cosine and sine, the second latent attention's scores.
    magnitude: float = 1.0
    score_factor: float = 1.0
    positions: int = 0  # How many it stretches the model to.


def plain_frequencies(theta: float, width: int) -> Frequencies:
    """Rounded to float32 at the same steps as in training: late positions magnify any difference."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods: Frequencies = np.power(theta, exponents, dtype=np.float64).astype(np.float32)
    return np.float32(1) / periods


def read_rope(config: Config, width: int) -> Rope:
    config.expect("partial_rotary_factor", 1.0)
    scaling = config.section(config.either("rope_scaling", "rope_parameters"))
    scaling.expect("partial_rotary_factor", 1.0)
    scaling.expect("mrope_section")
    # In this order, so that an override in the older form wins over a file in the newer one.
    places = config.section("rope_scaling"), config, config.section("rope_parameters")
    theta = next((place.positive("rope_theta") for place in places if "rope_theta" in place), 10000.0)
    type_key = scaling.either("rope_type", "type")
    scaling.expect(type_key, "default", "linear", "llama3", "yarn")

    frequencies = plain_frequencies(theta, width)
    match scaling.get(type_key, str, "default"):
        case "linear":
            frequencies = frequencies / scaling.positive("factor")
        case "llama3":
            frequencies = _llama3(frequencies, scaling)
        case "yarn":
            trained = scaling.size("original_max_position_embeddings", config.size("max_position_embeddings"))
            return _yarn(frequencies, scaling, theta, trained)
    return Rope(tuple(frequencies.tolist()))


def _blend(frequencies: Frequencies, kept: Frequencies, factor: float) -> Frequencies:
    """Slow channels are stretched by the factor, fast ones kept, and those between blended."""
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)


def _llama3(frequencies: Frequencies, scaling: Config) -> Frequencies:
    low, high = scaling.get("low_freq_factor", float), scaling.get("high_freq_factor", float)
    turns = scaling.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    return _blend(frequencies, np.clip((turns - low) / (high - low), 0, 1), scaling.positive("factor"))


def _yarn(frequencies: Frequencies, scaling: Config, theta: float, trained: int) -> Rope:
    factor, pairs = scaling.positive("factor"), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * 2 * math.pi)) / math.log(theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = (pair_that_turns(scaling.positive(*key)) for key in (("beta_fast", 32.0), ("beta_slow", 1.0)))
    if scaling.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs, dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)
    rotated, everywhere = scaling.get("mscale", float, 0.0), scaling.get("mscale_all_dim", float, 0.0)
    magnitude = sharpening(rotated) / sharpening(everywhere) if rotated and everywhere else sharpening(1)
    return Rope(
        tuple(_blend(frequencies, 1 - ramp, factor).tolist()),
        magnitude=scaling.positive("attention_factor", magnitude),
        score_factor=sharpening(everywhere) ** 2,
        positions=int(trained * factor),
    )
