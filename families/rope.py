"""Rotary position settings, reduced to one frequency per pair of channels."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from families.config import Config


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    # Multiplies both cosine and sine.
    magnitude: float = 1.0


def read_rope(config: Config, width: int, default_theta: float = 10000.0) -> Rope:
    config.expect("partial_rotary_factor", 1.0)
    scaling = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    scaling.expect("partial_rotary_factor", 1.0)
    theta = scaling.get("rope_theta", float, config.get("rope_theta", float, default_theta))
    type_key = "rope_type" if "rope_type" in scaling else "type"
    scaling.expect(type_key, "default", "linear", "llama3")

    # Rounded to float32 at the same steps as in training: late positions magnify any difference.
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    frequencies = 1 / np.power(theta, exponents, dtype=np.float64).astype(np.float32)
    match scaling.get(type_key, str, "default"):
        case "linear":
            frequencies = frequencies / scaling.get("factor", float)
        case "llama3":
            frequencies = _llama3(frequencies, scaling)
    return Rope(tuple(frequencies.tolist()))


def _llama3(frequencies: NDArray[np.float32], scaling: Config) -> NDArray[np.float32]:
    """Slow channels are stretched by the factor, fast ones kept, and those between blended."""
    low, high = scaling.get("low_freq_factor", float), scaling.get("high_freq_factor", float)
    turns = scaling.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return ((1 - kept) * frequencies / scaling.get("factor", float) + kept * frequencies).astype(np.float32)
