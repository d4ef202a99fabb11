"""Forward passes, one file for each family. They name no device and no scheme."""

from collections.abc import Callable
from typing import Any

from engine.models.base import LanguageModel
from engine.models.granitemoe import GraniteMoe
from engine.models.idefics3 import Idefics3
from engine.models.llama import Llama
from engine.parameters import Scope

# Each takes the architecture that the family of the same name describes.
MODELS: dict[str, Callable[[Scope, Any], LanguageModel]] = {
    "granitemoe": GraniteMoe,
    "idefics3": Idefics3,
    "llama": Llama,
}
