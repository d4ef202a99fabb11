"""A checkpoint's headers against the tensors that a model declares."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from daybreak_core.hub.safetensors_headers import TensorHeader
from daybreak_engine.layers.parameters import TensorSlice, WeightScope
from daybreak_engine.models.base import LanguageModel
from daybreak_engine.weights.sources import find_mismatches
from quant.checkpoint import Checkpoint, StoredTensor
from quant.formats import list_entries
from quant.formats.contents import WeightEntry


@dataclass(frozen=True)
class TensorFault:
    fault: str
    tensors: str  # With N for each number in their names.
    count: int


class HeaderCheckpoint(Checkpoint):
    """A format's reader looks at a few small tensors, and here finds them harmless."""

    def __init__(self, folder: Path, headers: Mapping[str, TensorHeader]) -> None:
        self.folder = folder
        self.tensors = {
            name: StoredTensor(folder, *header)
            for name, header in headers.items()
            if not name.endswith("g_idx")
        }

    def read(self, name: str, index: int | None = None) -> Tensor:
        return torch.full(self.tensors[name].shape, float(name.endswith("scale")))


def declared_sources(scope: WeightScope) -> dict[str, TensorSlice]:
    return {source.name: source for _, parameter in scope.declared for source in parameter.sources}


def entries_of(
    folder: Path,
    headers: Mapping[str, TensorHeader],
    quantization: Mapping[str, Any],
    wanted: Mapping[str, TensorSlice],
) -> dict[str, WeightEntry]:
    """The tensors under the names and shapes of their float originals."""
    return list_entries(HeaderCheckpoint(folder, headers), quantization, wanted, activation_bits=16)


def tensor_faults(
    entries: Mapping[str, WeightEntry], wanted: Mapping[str, TensorSlice], network: LanguageModel
) -> list[TensorFault]:
    return [
        TensorFault(fault.removesuffix(":"), pattern, count)
        for fault, names in find_mismatches(entries, wanted, network.unused_tensors).items()
        for pattern, count in patterns_of(names).items()
    ]


def patterns_of(names: Iterable[str]) -> Counter[str]:
    return Counter(re.sub(r"(?<=\.)\d+(?=\.)", "N", name) for name in names)
