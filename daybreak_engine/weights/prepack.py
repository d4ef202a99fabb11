"""Packing weights ahead of a start, as each process of a worker would."""

import logging
from functools import partial

from engine.loading import load_model
from engine.parallel import rendezvous
from engine.parallel.grid import Grid
from engine.parallel.group import Stopwatch
from engine.parallel.placement import Placement
from engine.parallel.widths import check_widths
from engine.parameters import Scope
from engine.vision import load_encoder
from families.description import Model
from mesh.settings import Settings

log = logging.getLogger(__name__)


def prepare_weights(settings: Settings, model: Model) -> None:
    """Ranks are loaded one after another and never compute, so one host and one device do for them all."""
    if settings.role == "vision" or (settings.role is None and model.architecture.image_token_id is not None):
        load_encoder(settings, model)
    if settings.role != "vision":
        grid = Grid.of(settings)
        for rank in range(grid.size):
            load_model(settings, model, "text", partial(_place, grid, rank) if grid.size > 1 else None)
    log.info("The packed weights of %s are in %s.", model.name, settings.cache_dir)


def _place(grid: Grid, rank: int, whole: Scope, depth: int) -> Placement:
    check_widths(grid, whole.divisions, depth)
    return rendezvous.place(grid, rank, lambda _: None, whole.ops.device, depth, Stopwatch())
