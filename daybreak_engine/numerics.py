"""The choices that decide a model's arithmetic, with every default filled in."""

from dataclasses import dataclass

import torch

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.state import StateLayout
from daybreak_core.settings import Quantization, Settings

# Raise it whenever rounding changes: cached weights and blocks from before are then left unused.
VERSION = 1


@dataclass(frozen=True)
class Numerics:
    scheme: Quantization
    float_dtype: torch.dtype | None  # Of unquantized matrices and tables. None keeps them as stored.
    kv_dtype: torch.dtype  # Of the paged states that are floats.
    int8_kv: bool = False
    version: int = VERSION

    @property
    def activation_bits(self) -> int:
        """For weights that are stored quantized. Float32 has about as many bits as the most."""
        if self.scheme == "none" and self.float_dtype == torch.float32:
            return 24
        return 8 if self.scheme in ("w8a8", "w4a8") else 16

    def stored(self, layout: StateLayout) -> StateLayout:
        return layout.in_int8() if self.int8_kv else layout


def choose_numerics(settings: Settings, model: Model, on_cpu: bool) -> Numerics:
    asked = None if settings.quantization == "ascend" else settings.quantization
    scheme = asked or ("w8a8" if on_cpu and not model.is_quantized else "none")
    int8_kv = settings.kv_cache_dtype == "int8"
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
        return Numerics(scheme, dtype, dtype, int8_kv)
    stored = model.config.get("dtype") or model.config.get("torch_dtype")
    return Numerics(scheme, None, torch.float16 if stored == "float16" else torch.bfloat16, int8_kv)
