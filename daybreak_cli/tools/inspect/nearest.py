"""The family that comes nearest to a model: each describes its config, and declares its tensors."""

import difflib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from daybreak_cli.tools.inspect.tensors import (
    TensorFault,
    declared_sources,
    entries_of,
    patterns_of,
    tensor_faults,
)
from daybreak_core.architectures.config import Config, T, dotted_keys
from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.errors import SetupError
from daybreak_core.hub.safetensors_headers import TensorHeader
from daybreak_engine.backends import Backend
from daybreak_engine.models import network_class
from daybreak_engine.shape_trace.declarations import TraceScope
from quant.formats.experts import FUSED_EXPERTS

# Keys that say nothing of what a served model computes.
INCIDENTAL = re.compile(
    r"(.*\.)?(_.*|.*token_ids?|.*dropout|.*pdrop|.*_loss_coef|architectures|auto_map|(torch_)?dtype|model_type"
    r"|initializer_range|output_.*|pretraining_tp|quantization_config|transformers.*|use_cache"
    r"|aux_loss_alpha|seq_aux|ep_size|ignore_index"
    # Transformers 4 writes all its defaults into a section such as `text_config`.
    r"|add_cross_attention|chunk_size_feed_forward|.*_penalty|do_sample|early_stopping|.*no_repeat_ngram_size"
    r"|id2label|label2id|is_(encoder_)?decoder|(max|min)_length|num_beam(s|_groups)|num_return_sequences"
    r"|pruned_heads|remove_invalid_values|return_dict.*|temperature|tf_legacy_loss|tie_encoder_decoder"
    r"|(top|typical)_p|torchscript|use_bfloat16)"
)
PLACEHOLDERS = {int: 1, float: 1.0, bool: False, str: "", list: []}
EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class KeyFault:
    key: str
    fault: str


@dataclass
class Likeness:
    family: str
    section: str = ""  # Of the config, if only that was compared.
    similarity: float = 0.0  # From 0 to 1.
    keys: list[KeyFault] = field(default_factory=list)
    tensors: list[TensorFault] | None = None  # None if they could not be compared.
    prefixes: tuple[str, str] | None = None  # The checkpoint's, and the family's in its place.


class _LenientConfig(Config):
    """Notes a key that is absent or refused, and goes on with the least value that might do."""

    def __init__(self, config: Config, faults: dict[str, str]) -> None:
        vars(self).update(vars(config))
        self.faults = faults

    def _or(self, minimum: Any, read: Callable[..., Any], key: str, /, *rest: Any, **named: Any) -> Any:
        try:
            return read(key, *rest, **named)
        except SetupError:
            return minimum

    def refuse(self, key: str, reason: str) -> SetupError:
        if key in self.values:  # Otherwise it is a default that follows from a guess.
            self.faults.setdefault(self._prefix + key, f"is {json.dumps(self.values[key])}, but {reason}")
        return super().refuse(key, reason)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if default is None and key not in self.values:
            self.faults[self._prefix + key] = "is needed, and absent"
        return cast(T, self._or(PLACEHOLDERS[kind], super().get, key, kind, default))

    def size(self, key: str, default: int | None = None, *, minimum: int = 1, multiple_of: int = 1) -> int:
        return int(
            self._or(multiple_of, super().size, key, default, minimum=minimum, multiple_of=multiple_of)
        )

    def per_layer(self, key: str, layers: int, *implemented: str) -> list[str]:
        return list(self._or([implemented[-1]] * layers, super().per_layer, key, layers, *implemented))

    def expect(self, key: str, *implemented: object) -> None:
        self._or(None, super().expect, key, *implemented)

    def section(self, key: str) -> Config:
        return _LenientConfig(super().section(key), self.faults)


def rank_families(
    names: Sequence[str],
    values: Mapping[str, Any],
    folder: Path,
    headers: Mapping[str, TensorHeader] | None,
    quantization: Mapping[str, Any],
) -> list[Likeness]:
    """The nearest first. A family may also be nearest to the text model inside a larger one."""
    sections = ["", "text_config"] if isinstance(values.get("text_config"), dict) else [""]
    headers = headers and _first_experts(headers)
    best = [
        max(
            (
                _compare(Likeness(name, section), values, folder, headers, quantization)
                for section in sections
            ),
            key=lambda each: each.similarity,
        )
        for name in names
    ]

    has_experts = any(key.endswith("num_experts_per_tok") for key in dotted_keys(values))

    def nearness(each: Likeness) -> tuple[float, bool, float]:
        """A dense family and its sibling with experts may take the same configs, so names break a tie."""
        spelling = difflib.SequenceMatcher(None, each.family, str(values.get("model_type"))).ratio()
        is_alike = ("moe" in each.family) == has_experts
        return each.similarity, is_alike, spelling if spelling > 0.5 else -len(each.family)

    return sorted(best, key=nearness, reverse=True)


def _compare(
    likeness: Likeness,
    values: Mapping[str, Any],
    folder: Path,
    headers: Mapping[str, TensorHeader] | None,
    quantization: Mapping[str, Any],
) -> Likeness:
    faults: dict[str, str] = {}
    whole = _LenientConfig(Config(values), faults)
    scope, network = TraceScope(Backend(torch.device("cpu"))), None
    try:
        architecture = FAMILIES[likeness.family].describe(
            whole.section(likeness.section) if likeness.section else whole
        )
        network = network_class(likeness.family)(scope, architecture)
    except Exception:  # Another family's config, patched with guesses, fails in any way at all.
        pass
    unread = list(_unread(whole.values, whole.asked))
    agreed = sum(
        key not in faults for key in whole.asked if _has(values, key) and not INCIDENTAL.fullmatch(key)
    )
    likeness.keys = [KeyFault(*pair) for pair in faults.items()]
    likeness.keys += [KeyFault(key, "is not read") for key in unread]
    shares = [agreed / max(1, agreed + 2 * len(faults) + len(unread))]
    if headers:
        shares.append(0.0)
    if headers and network:
        wanted = declared_sources(scope)
        headers, likeness.prefixes = _under_prefix_of(wanted, headers)
        try:
            entries = entries_of(folder, headers, quantization, wanted)
        except SetupError:
            entries = entries_of(folder, headers, {}, wanted)
        likeness.tensors = tensor_faults(entries, wanted, network)
        agreed = len(patterns_of(name for name in wanted if name in entries))
        shares[1] = agreed / max(1, agreed + len(likeness.tensors))
    likeness.similarity = round(math.fsum(shares) / len(shares), 3)
    return likeness


def _has(values: Any, key: str) -> bool:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values is not None


def _unread(values: Mapping[str, Any], asked: set[str], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if value is None or INCIDENTAL.fullmatch(name := prefix + key):
            continue
        if name not in asked:
            yield name
        elif isinstance(value, dict):
            yield from _unread(value, asked, f"{name}.")


def _first_experts(headers: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    """As a survey declares only each layer's first."""
    return {
        name: (dtype, (1, *shape[1:]) if any(re.fullmatch(fused, name) for fused in FUSED_EXPERTS) else shape)
        for name, (dtype, shape) in headers.items()
        if not re.search(r"\.experts\.[1-9]", name)
    }


def _under_prefix_of(
    wanted: Mapping[str, Any], headers: Mapping[str, TensorHeader]
) -> tuple[Mapping[str, TensorHeader], tuple[str, str] | None]:
    """Wrappers put the same text model under different names, which would make every tensor differ."""
    theirs, ours = (
        next((name.removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING)), None)
        for names in (headers, wanted)
    )
    if not theirs or not ours or theirs == ours:
        return headers, None
    renamed = {
        ours + name.removeprefix(theirs) if name.startswith(theirs) else name: header
        for name, header in headers.items()
    }
    return renamed, (theirs, ours)
