"""Finds the supported model architecture (family) that is most similar to an unsupported model.

Each family tries to read the model's config and to declare its weights. Similarity is the mean of two
fractions: the config keys that agree, and the tensor names that agree. Without weight files, it is the first
alone. A missing or refused key counts twice as much as a key that the family does not read. Even 100% does
not prove that the arithmetic is the same, which only `daybreak verify` can show.
"""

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
    TensorMismatch,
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

# Matches the config keys that do not affect what a served model computes.
IRRELEVANT_KEYS = re.compile(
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
class KeyMismatch:
    """Describes a key of config.json that does not suit a supported model architecture.

    `fault` says what is wrong: the key is required but absent, has an unsupported value, or is never read.
    """

    key: str
    fault: str


@dataclass
class FamilyMatch:
    """Describes how closely a model's config and tensors match one supported architecture (family).

    The fields are keys of `daybreak inspect --json`.
    """

    family: str
    section: str = ""  # The config section that was compared, or "" for the whole config.
    similarity: float = 0.0  # From 0 to 1.
    keys: list[KeyMismatch] = field(default_factory=list)
    tensors: list[TensorMismatch] | None = None  # None if the tensors could not be compared.
    prefixes: tuple[str, str] | None = None  # The checkpoint's tensor prefix and the family's, if different.


class _LenientConfig(Config):
    """Reads a model's config without stopping at the first error, so that all errors can be listed.

    Reading a missing key or an unsupported value records the problem in `faults` and returns a placeholder.
    """

    def __init__(self, config: Config, faults: dict[str, str]) -> None:
        vars(self).update(vars(config))
        self.faults = faults

    def _read_or(
        self, placeholder: Any, read: Callable[..., Any], key: str, /, *rest: Any, **named: Any
    ) -> Any:
        """Return `read(key, ...)`, or `placeholder` if the key is missing or refused."""
        try:
            return read(key, *rest, **named)
        except SetupError:
            return placeholder

    def refuse(self, key: str, reason: str) -> SetupError:
        if key in self.values:  # Otherwise the refused value is a default derived from a placeholder.
            self.faults.setdefault(self._prefix + key, f"is {json.dumps(self.values[key])}, but {reason}")
        return super().refuse(key, reason)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if default is None and key not in self.values:
            self.faults[self._prefix + key] = "is needed, and absent"
        return cast(T, self._read_or(PLACEHOLDERS[kind], super().get, key, kind, default))

    def size(self, key: str, default: int | None = None, *, minimum: int = 1, multiple_of: int = 1) -> int:
        return int(
            self._read_or(multiple_of, super().size, key, default, minimum=minimum, multiple_of=multiple_of)
        )

    def per_layer(self, key: str, layers: int, *implemented: str) -> list[str]:
        return list(self._read_or([implemented[-1]] * layers, super().per_layer, key, layers, *implemented))

    def expect(self, key: str, *implemented: object) -> None:
        self._read_or(None, super().expect, key, *implemented)

    def section(self, key: str) -> Config:
        return _LenientConfig(super().section(key), self.faults)


def rank_families(
    names: Sequence[str],
    values: Mapping[str, Any],
    folder: Path,
    headers: Mapping[str, TensorHeader] | None,
    quantization: Mapping[str, Any],
) -> list[FamilyMatch]:
    """Compare a model with the supported architectures in `names`, and return the closest matches first.

    `values` is the model's config.json, and `headers` has the dtype and shape of each stored tensor, or is
    None to compare the config alone. If the config has a `text_config`, that section is also compared alone,
    so that a text-only architecture can match the language model inside a multimodal model. Each architecture
    appears once, with the better of its two matches.
    """
    sections = ["", "text_config"] if isinstance(values.get("text_config"), dict) else [""]
    headers = headers and _first_experts(headers)
    best = [
        max(
            (
                _compare(FamilyMatch(name, section), values, folder, headers, quantization)
                for section in sections
            ),
            key=lambda each: each.similarity,
        )
        for name in names
    ]

    has_experts = any(key.endswith("num_experts_per_tok") for key in dotted_keys(values))

    def sort_key(each: FamilyMatch) -> tuple[float, bool, float]:
        """Return a key that orders matches by similarity, with ties broken by the family's name.

        A dense family and its MoE variant may tie. A name with "moe" wins if the model has experts, and loses
        otherwise. After that, the name that most resembles the config's `model_type` wins or, if none is
        close, the shortest.
        """
        name_similarity = difflib.SequenceMatcher(None, each.family, str(values.get("model_type"))).ratio()
        same_kind = ("moe" in each.family) == has_experts
        return each.similarity, same_kind, name_similarity if name_similarity > 0.5 else -len(each.family)

    return sorted(best, key=sort_key, reverse=True)


def _compare(
    match: FamilyMatch,
    values: Mapping[str, Any],
    folder: Path,
    headers: Mapping[str, TensorHeader] | None,
    quantization: Mapping[str, Any],
) -> FamilyMatch:
    """Compare a model's config and tensors with the supported architecture `match.family`.

    `values` is the model's config.json, of which `match.section` selects the section to read. The mismatches
    and the similarity are written into `match`, which is returned.
    """
    faults: dict[str, str] = {}
    config = _LenientConfig(Config(values), faults)
    scope, network = TraceScope(Backend(torch.device("cpu"))), None
    try:
        architecture = FAMILIES[match.family].describe(
            config.section(match.section) if match.section else config
        )
        network = network_class(match.family)(scope, architecture)
    except Exception:  # Another family's config, filled in with placeholders, can raise anything.
        pass
    unread = list(_unread(config.values, config.asked))
    agreed = sum(
        key not in faults for key in config.asked if _has(values, key) and not IRRELEVANT_KEYS.fullmatch(key)
    )
    match.keys = [KeyMismatch(*pair) for pair in faults.items()]
    match.keys += [KeyMismatch(key, "is not read") for key in unread]
    fractions = [agreed / max(1, agreed + 2 * len(faults) + len(unread))]
    if headers:
        fractions.append(0.0)
    if headers and network:
        wanted = declared_sources(scope)
        headers, match.prefixes = _align_prefix(wanted, headers)
        try:
            entries = entries_of(folder, headers, quantization, wanted)
        except SetupError:
            entries = entries_of(folder, headers, {}, wanted)
        match.tensors = tensor_faults(entries, wanted, network)
        agreed = len(patterns_of(name for name in wanted if name in entries))
        fractions[1] = agreed / max(1, agreed + len(match.tensors))
    match.similarity = round(math.fsum(fractions) / len(fractions), 3)
    return match


def _has(values: Any, key: str) -> bool:
    """Return whether the config has a non-null value at the dotted `key`."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values is not None


def _unread(values: Mapping[str, Any], asked: set[str], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys of the config `values` that are not in `asked`, the keys that were read.

    Null values and keys that cannot affect the model's output are skipped.
    """
    for key, value in values.items():
        if value is None or IRRELEVANT_KEYS.fullmatch(name := prefix + key):
            continue
        if name not in asked:
            yield name
        elif isinstance(value, dict):
            yield from _unread(value, asked, f"{name}.")


def _first_experts(headers: Mapping[str, TensorHeader]) -> dict[str, TensorHeader]:
    """Return the checkpoint's tensor headers, reduced to expert 0 of each MoE layer.

    For speed, the model that they are compared with is built with only one expert per layer.
    """
    return {
        name: (dtype, (1, *shape[1:]) if any(re.fullmatch(fused, name) for fused in FUSED_EXPERTS) else shape)
        for name, (dtype, shape) in headers.items()
        if not re.search(r"\.experts\.[1-9]", name)
    }


def _align_prefix(
    wanted: Mapping[str, Any], headers: Mapping[str, TensorHeader]
) -> tuple[Mapping[str, TensorHeader], tuple[str, str] | None]:
    """Rename the checkpoint's tensors so that they have the same name prefix as the `wanted` tensors.

    Return the renamed headers, and the pair (old prefix, new prefix) or None if nothing was renamed.
    Multimodal checkpoints store the same language model under different prefixes, which would otherwise make
    every tensor a mismatch.
    """
    stored_prefix, family_prefix = (
        next((name.removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING)), None)
        for names in (headers, wanted)
    )
    if not stored_prefix or not family_prefix or stored_prefix == family_prefix:
        return headers, None
    renamed = {
        family_prefix + name.removeprefix(stored_prefix) if name.startswith(stored_prefix) else name: header
        for name, header in headers.items()
    }
    return renamed, (stored_prefix, family_prefix)
