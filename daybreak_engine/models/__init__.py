"""Forward passes. They name no device and no scheme."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, cast

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import FAMILIES
from daybreak_engine.models.base import LanguageModel
from daybreak_engine.weights.parameters import Scope


def network_class(family: str) -> Callable[[Scope, Any], LanguageModel]:
    """It takes the architecture that the family describes."""
    module, _, name = FAMILIES[family].network.rpartition(".")
    return cast(Callable[[Scope, Any], LanguageModel], resolve_name(f"{__name__}.{module}:{name}"))


def build_network(scope: Scope, model: Model) -> LanguageModel:
    """Declare the model's weights in `scope`. None is read."""
    return network_class(model.family)(scope, model.architecture)
