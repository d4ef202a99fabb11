"""Builds a model on its backend and loads its weights."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.settings import DEFAULT_REVISION, Settings
from daybreak_engine.backends import Backend, open_backend
from daybreak_engine.distributed.kv_shards import StateShard, shard_state
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.kv_cache.capacity import check_memory_settings
from daybreak_engine.kv_cache.latent_file import check_latent_dir
from daybreak_engine.kv_cache.pools import state_bytes
from daybreak_engine.layers.expert_load import RouterOutput
from daybreak_engine.layers.parameters import Parameter, Part, WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.models.base import LanguageModel
from daybreak_engine.numerics import Numerics, choose_numerics
from daybreak_engine.probe import check_operators
from daybreak_engine.weights.checkpoint import open_checkpoint
from daybreak_engine.weights.packing import PackingPlan, WeightLoader
from daybreak_engine.weights.sources import CheckpointReader
from quant.cache import WeightCache

log = logging.getLogger(__name__)

# Given the unsharded model's declarations and its number of layers, returns this rank's placement.
Place = Callable[[WeightScope, int], Placement]


@dataclass(frozen=True)
class LoadedModel:
    """Holds a model whose weights are loaded on a backend, or one rank's shard of it.

    `fingerprint` identifies the model whose KV this is. It is a digest of the weights, architecture,
    quantization scheme, dtypes, numerics version and rollout revision name. It leaves out the backend, the
    page size and the parallel sizes. Services exchange KV only if their fingerprints are equal.
    """

    network: LanguageModel
    ops: Backend
    numerics: Numerics
    fingerprint: bytes
    placement: Placement
    state: StateShard
    weights: Sequence[tuple[Parameter, PackingPlan]]
    routers: Sequence[RouterOutput]
    weight_bytes: int  # This rank's packed weights.


def load_model(settings: Settings, model: Model, part: Part, place: Place | None = None) -> LoadedModel:
    """Open the backend, check its operators, and load the language model or the vision encoder (`part`).

    The checkpoint is downloaded if need be, and the packed weights are read from the disk cache or added to
    it. `settings.threads`, if set, becomes torch's thread count for the whole process.

    For a sharded model, pass `place`: a function that is given the whole model's weight declarations and its
    layer count, and returns this rank's `Placement`. Only that rank's shard is then loaded.
    """
    if part == "vision" and model.architecture.image_token_id is None:
        raise SetupError(f"{model.name} takes no images, so it needs no vision service.")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if part == "text":
        check_latent_dir(settings, model)
    ops = open_backend(settings)
    if part == "text":
        check_memory_settings(settings, ops.accelerator is not None)
    numerics = choose_numerics(settings, model, on_cpu=ops.accelerator is None)
    ops.prepare(numerics)
    model, checkpoint = open_checkpoint(settings, model)
    scope = WeightScope(ops)
    network = build_network(scope, model)
    declared = [parameter for _, parameter in scope.declared]
    sources = CheckpointReader(checkpoint, model, declared, network.unused_tensors, numerics.activation_bits)
    check_operators(ops, numerics, model, part, scope.parameters(part))
    if place:
        scope = WeightScope(ops, place(scope, network.num_layers))
        network = build_network(scope, model)
    loader = WeightLoader(sources, WeightCache(settings.cache_dir), ops, numerics)
    parameters = scope.parameters(part)
    weights = list(zip(parameters, loader.load(parameters, f"the {part} weights"), strict=True))

    scheme = f"{numerics.scheme}{'' if settings.quantization else ' (the default; see --quantization)'}"
    if model.is_quantized:
        scheme = f"as stored by {model.quantization['quant_method']}, and for float matrices {scheme}"
    fallbacks = f", but {', '.join(ops.fallbacks)} on the reference" if ops.fallbacks else ""
    log.info("Quantization is %s, on %s%s", scheme, ops, fallbacks)
    identity = repr((loader.digest, model.family, model.architecture, numerics))
    if settings.revision_name not in (None, DEFAULT_REVISION):
        identity += f" {settings.revision_name}"  # A canary revision must not feed another revision's cache.
    whole, sizes = numerics.stored(model.architecture.state), partial(state_bytes, kv_dtype=numerics.kv_dtype)
    state = shard_state(whole, scope.placement.layers, scope.cuts, sizes)
    fingerprint = hashlib.sha256(identity.encode()).digest()
    return LoadedModel(
        network,
        ops,
        numerics,
        fingerprint,
        scope.placement,
        state,
        weights,
        scope.routers,
        loader.packed_bytes,
    )
