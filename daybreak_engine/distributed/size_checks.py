"""Rejects parallel sizes that cannot shard a model, and tells the user which sizes can."""

from collections.abc import Collection
from dataclasses import replace

from daybreak_core.errors import SetupError
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.distributed.placement import Division

MAX_PARALLEL_SIZE = 256


def check_widths(config: Grid, divisions: Collection[Division], layers: int) -> None:
    """Raise SetupError unless the parallel sizes can shard a model's dimensions and its layers."""
    if config.stages > layers:
        raise SetupError(
            f"--pipeline-parallel-size is {config.stages}, but the model has {layers} layers. "
            f"The widths that work are 1 to {layers}."
        )
    if config.spreads_experts and not any(division.among == "experts" for division in divisions):
        raise SetupError(
            "--enable-expert-parallel is for models with experts, and this has none. Leave it out."
        )
    if (unshardable := _first_unshardable(config, divisions)) is None:
        return
    if _first_unshardable(replace(config, replicas=1), divisions) is None:
        flag = f"--data-parallel-size {config.replicas}"
        candidates = {size: replace(config, replicas=size) for size in range(1, MAX_PARALLEL_SIZE + 1)}
    else:
        flag = f"--tensor-parallel-size {config.tensor}"
        candidates = {size: replace(config, tensor=size) for size in range(1, MAX_PARALLEL_SIZE + 1)}
    sizes = [
        str(size)
        for size, other in candidates.items()
        if other.tensor % config.context == 0 and _first_unshardable(other, divisions) is None
    ]
    remedy = "No width works with the other parallel flags; lower those."
    if sizes:
        runs_on = len(sizes) > 8 and sizes[-1] == str(len(sizes))
        remedy = f"The widths that work are {f'1 to {sizes[-1]}' if runs_on else ', '.join(sizes)}."
    raise SetupError(f"{flag} cannot share out the model's {unshardable.count} {unshardable.what}. {remedy}")


def _first_unshardable(config: Grid, divisions: Collection[Division]) -> Division | None:
    """Return the first dimension that the parallel sizes cannot shard, or None if they can shard all."""
    ranks = {
        "tensor": config.tensor,
        "kv": config.tensor // config.context,
        "experts": config.tensor * config.replicas if config.spreads_experts else 1,
        "expert slices": 1 if config.spreads_experts else config.tensor,
    }
    return next((division for division in divisions if not division.allows(ranks[division.among])), None)
