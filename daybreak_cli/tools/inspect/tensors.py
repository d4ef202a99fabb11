"""Compares a checkpoint's tensor headers with the weights that a model declares."""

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
class TensorMismatch:
    """Describes `count` similarly named tensors that are missing, unused, or of the wrong shape or dtype."""

    fault: str
    tensors: str  # The name pattern, with N for each layer or expert index.
    count: int


class HeaderCheckpoint(Checkpoint):
    """Stands in for a checkpoint using only its safetensors headers, so that no weights are read.

    The parsers of quantized formats read the values of a few small tensors, so this class makes values up:
    ones for scales, and zeros for anything else. GPTQ's `g_idx` tensors are left out.
    """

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
    """Return the checkpoint tensors that a model built in `scope` needs to load, by tensor name."""
    return {source.name: source for _, parameter in scope.declared for source in parameter.sources}


def entries_of(
    folder: Path,
    headers: Mapping[str, TensorHeader],
    quantization: Mapping[str, Any],
    wanted: Mapping[str, TensorSlice],
) -> dict[str, WeightEntry]:
    """List the weights that a checkpoint stores, by name, using only its tensor headers.

    A quantized matrix is stored as several tensors, such as values and scales. It is listed once, with the
    name and shape that it would have unquantized. `quantization` is the checkpoint's quantization config, and
    `wanted` has the tensors that the model needs.
    """
    return list_entries(HeaderCheckpoint(folder, headers), quantization, wanted, activation_bits=16)


def tensor_faults(
    entries: Mapping[str, WeightEntry], wanted: Mapping[str, TensorSlice], network: LanguageModel
) -> list[TensorMismatch]:
    """Return the mismatches between stored `entries` and `wanted` tensors, grouped by name pattern."""
    return [
        TensorMismatch(fault.removesuffix(":"), pattern, count)
        for fault, names in find_mismatches(entries, wanted, network.unused_tensors).items()
        for pattern, count in patterns_of(names).items()
    ]


def patterns_of(names: Iterable[str]) -> Counter[str]:
    """Count tensor names by pattern, in which "N" replaces each layer or expert index."""
    return Counter(re.sub(r"(?<=\.)\d+(?=\.)", "N", name) for name in names)
