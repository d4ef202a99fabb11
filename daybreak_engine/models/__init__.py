"""Holds the forward pass of each supported model architecture (family).

The code is the same for every device and quantization scheme. `base` is the interface that the model runner
uses, and `decoder` implements that interface for every family. Each other module subclasses the decoder for
one family. The layers themselves are in `daybreak_engine.layers`.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, cast

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import FAMILIES
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models.decoder import DecoderModel


def network_class(family: str) -> Callable[[WeightScope, Any], DecoderModel]:
    """Import and return the model class of the architecture `family`, such as "llama".

    The class is constructed from a `WeightScope` and the architecture's parsed config.
    """
    module, _, name = FAMILIES[family].network.rpartition(".")
    return cast(Callable[[WeightScope, Any], DecoderModel], resolve_name(f"{__name__}.{module}:{name}"))


def build_network(scope: WeightScope, model: Model) -> DecoderModel:
    """Build the model's layers, which declare their weights in `scope`. No weight is read yet."""
    return network_class(model.family)(scope, model.architecture)
