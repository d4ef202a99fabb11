"""Packing weights ahead of a start, as each process of a worker would."""

import logging
from functools import partial

from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.distributed import rendezvous
from daybreak_engine.distributed.collectives import Stopwatch
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.distributed.size_checks import check_widths
from daybreak_engine.weights.loader import load_model
from daybreak_engine.weights.parameters import Scope

log = logging.getLogger(__name__)


def prepare_weights(settings: Settings, model: Model) -> None:
    """Ranks are loaded one after another and never compute, so one host and one device do for them all."""
    if settings.role == "vision" or (settings.role is None and model.architecture.image_token_id is not None):
        load_model(settings, model, "vision")
    if settings.role != "vision":
        grid = Grid.of(settings)
        for rank in range(grid.size):
            load_model(settings, model, "text", partial(_place, grid, rank) if grid.size > 1 else None)
    log.info("The packed weights of %s are in %s.", model.name, settings.cache_dir)


def _place(grid: Grid, rank: int, whole: Scope, depth: int) -> Placement:
    check_widths(grid, whole.divisions, depth)
    return rendezvous.place(grid, rank, lambda _: None, whole.ops.device, depth, Stopwatch())
