"""The choices that decide a model's arithmetic, with every default filled in."""

from dataclasses import dataclass

import torch

from families.description import Model
from mesh.settings import Quantization, Settings

# Raise it whenever rounding changes: cached weights and blocks from before are then left unused.
VERSION = 1


@dataclass(frozen=True)
class Numerics:
    scheme: Quantization
    float_dtype: torch.dtype | None  # Of unquantized matrices and tables. None keeps them as stored.
    kv_dtype: torch.dtype
    version: int = VERSION

    @property
    def activation_bits(self) -> int:
        """For weights that are stored quantized. Float32 has about as many bits as the most."""
        if self.scheme == "none" and self.float_dtype == torch.float32:
            return 24
        return 8 if self.scheme in ("w8a8", "w4a8") else 16


def choose_numerics(settings: Settings, model: Model, on_cpu: bool) -> Numerics:
    scheme = settings.quantization or ("w8a8" if on_cpu and not model.is_quantized else "none")
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
        return Numerics(scheme, dtype, dtype)
    stored = model.config.get("dtype") or model.config.get("torch_dtype")
    return Numerics(scheme, None, torch.float16 if stored == "float16" else torch.bfloat16)
