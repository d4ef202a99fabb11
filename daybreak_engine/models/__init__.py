"""Holds the forward passes of the model families. None of them names a device or a quantization scheme.

`base` is the interface that the model runner uses, and `decoder` implements it for every family. Each other
module subclasses the decoder for one family. The layers themselves are in `daybreak_engine.layers`.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, cast

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import FAMILIES
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models.decoder import DecoderModel


def network_class(family: str) -> Callable[[WeightScope, Any], DecoderModel]:
    """Import and return a family's model class. Its arguments are a weight scope and the family's spec."""
    module, _, name = FAMILIES[family].network.rpartition(".")
    return cast(Callable[[WeightScope, Any], DecoderModel], resolve_name(f"{__name__}.{module}:{name}"))


def build_network(scope: WeightScope, model: Model) -> DecoderModel:
    """Build the model's layers, which declare their weights in `scope`. No weight is read yet."""
    return network_class(model.family)(scope, model.architecture)
