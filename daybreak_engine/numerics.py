"""Resolves the settings that decide a model's arithmetic: the quantization scheme and the dtypes."""

from dataclasses import dataclass

import torch

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.state import StateLayout
from daybreak_core.settings import Quantization, Settings

# Increase this whenever an operator's rounding changes, so that cached weights and KV blocks from other
# versions are not used.
VERSION = 2


@dataclass(frozen=True)
class Numerics:
    """Holds the quantization scheme and the dtypes that a model runs with, with all defaults resolved."""

    scheme: Quantization
    # For unquantized matrices and embedding tables. None keeps the checkpoint's dtype.
    float_dtype: torch.dtype | None
    kv_dtype: torch.dtype  # For the parts of the KV cache that are not int8.
    int8_kv: bool = False
    version: int = VERSION

    @property
    def activation_bits(self) -> int:
        """Return the precision, in bits, of the activations that pre-quantized weights are multiplied by.

        The highest setting, 24 bits, is about as precise as float32.
        """
        if self.scheme == "none" and self.float_dtype == torch.float32:
            return 24
        return 8 if self.scheme in ("w8a8", "w4a8") else 16

    def stored(self, layout: StateLayout) -> StateLayout:
        """Return the KV cache's `layout`, converted to int8 with scales if --kv-cache-dtype is int8."""
        return layout.in_int8() if self.int8_kv else layout


def choose_numerics(settings: Settings, model: Model, on_cpu: bool) -> Numerics:
    """Resolve --quantization, --dtype and --kv-cache-dtype for a model.

    By default a float checkpoint is quantized to w8a8 on a CPU, and is left in float on an accelerator. With
    `--dtype auto`, float weights keep the checkpoint's dtype, and the KV dtype is float16 for a float16
    checkpoint and bfloat16 for any other.
    """
    asked = None if settings.quantization == "ascend" else settings.quantization
    scheme = asked or ("w8a8" if on_cpu and not model.is_quantized else "none")
    int8_kv = settings.kv_cache_dtype == "int8"
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
        return Numerics(scheme, dtype, dtype, int8_kv)
    stored = model.config.get("dtype") or model.config.get("torch_dtype")
    return Numerics(scheme, None, torch.float16 if stored == "float16" else torch.bfloat16, int8_kv)
