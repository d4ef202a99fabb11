"""Refusing widths that do not divide a model."""

from collections.abc import Collection
from dataclasses import replace

from daybreak_core.errors import SetupError
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.distributed.placement import Division

WIDEST = 256


def check_widths(grid: Grid, divisions: Collection[Division], layers: int) -> None:
    if grid.stages > layers:
        raise SetupError(
            f"--pipeline-parallel-size is {grid.stages}, but the model has {layers} layers. "
            f"The widths that work are 1 to {layers}."
        )
    if grid.spreads_experts and not any(division.among == "experts" for division in divisions):
        raise SetupError(
            "--enable-expert-parallel is for models with experts, and this has none. Leave it out."
        )
    if (misfit := _misfit(grid, divisions)) is None:
        return
    if _misfit(replace(grid, replicas=1), divisions) is None:
        flag = f"--data-parallel-size {grid.replicas}"
        candidates = {size: replace(grid, replicas=size) for size in range(1, WIDEST + 1)}
    else:
        flag = f"--tensor-parallel-size {grid.tensor}"
        candidates = {size: replace(grid, tensor=size) for size in range(1, WIDEST + 1)}
    widths = [
        str(size)
        for size, other in candidates.items()
        if other.tensor % grid.context == 0 and _misfit(other, divisions) is None
    ]
    remedy = "No width works with the other parallel flags; lower those."
    if widths:
        runs_on = len(widths) > 8 and widths[-1] == str(len(widths))
        remedy = f"The widths that work are {f'1 to {widths[-1]}' if runs_on else ', '.join(widths)}."
    raise SetupError(f"{flag} cannot share out the model's {misfit.count} {misfit.what}. {remedy}")


def _misfit(grid: Grid, divisions: Collection[Division]) -> Division | None:
    ranks = {
        "tensor": grid.tensor,
        "kv": grid.tensor // grid.context,
        "experts": grid.tensor * grid.replicas if grid.spreads_experts else 1,
        "expert slices": 1 if grid.spreads_experts else grid.tensor,
    }
    return next((division for division in divisions if not division.allows(ranks[division.among])), None)
