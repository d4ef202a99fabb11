"""Implements `--prepare-only`, which quantizes and packs weights into the disk cache to speed up a start."""

import logging
from functools import partial

from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.distributed import rendezvous
from daybreak_engine.distributed.collectives import WaitTimer
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.distributed.size_checks import check_parallel_sizes
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.weights.loader import load_model

log = logging.getLogger(__name__)


def prepare_weights(settings: Settings, model: Model) -> None:
    """Quantize and pack the weights that each rank of this worker would load, and cache them on disk.

    `settings.role` selects the vision encoder or the language model, and None selects every part that the
    model has. The ranks' shards are loaded one after another and never run, so one host and one device
    suffice for all.
    """
    if settings.role == "vision" or (settings.role is None and model.architecture.image_token_id is not None):
        load_model(settings, model, "vision")
    if settings.role != "vision":
        config = ParallelConfig.of(settings)
        for rank in range(config.world_size):
            load_model(
                settings, model, "text", partial(_place, config, rank) if config.world_size > 1 else None
            )
    log.info("The packed weights of %s are in %s.", model.name, settings.cache_dir)


def _place(config: ParallelConfig, rank: int, whole: WeightScope, depth: int) -> Placement:
    check_parallel_sizes(config, whole.divisions, depth)
    return rendezvous.place(config, rank, lambda _: None, whole.ops.device, depth, WaitTimer())
