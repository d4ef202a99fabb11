"""Forward passes. They name no device and no scheme."""

from collections.abc import Callable
from typing import Any

from engine.models.base import LanguageModel
from engine.models.glm5_next import Glm5Next
from engine.models.granitemoe import GraniteMoe
from engine.models.hybrid import Hybrid
from engine.models.idefics3 import Idefics3
from engine.models.kimi_k3 import KimiK3
from engine.models.kimi_linear import KimiLinear
from engine.models.llama import Llama
from engine.models.qwen3_moe import Qwen3Moe
from engine.parameters import Scope

# Each takes the architecture that the family of the same name describes.
MODELS: dict[str, Callable[[Scope, Any], LanguageModel]] = {
    "deepseek_v3": Hybrid,
    "deepseek_v32": Hybrid,
    "glm5_next": Glm5Next,
    "granitemoe": GraniteMoe,
    "idefics3": Idefics3,
    "kimi_k3": KimiK3,
    "kimi_k31": KimiK3,
    "kimi_linear": KimiLinear,
    "llama": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "qwen3_moe": Qwen3Moe,
}
