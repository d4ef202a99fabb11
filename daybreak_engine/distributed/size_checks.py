"""Rejects parallel sizes that cannot shard a model, and tells the user which sizes can."""

from collections.abc import Collection
from dataclasses import replace

from daybreak_core.errors import SetupError
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.placement import ShardedDimension

MAX_PARALLEL_SIZE = 256


def check_parallel_sizes(
    config: ParallelConfig, divisions: Collection[ShardedDimension], layers: int
) -> None:
    """Raise SetupError unless the parallel sizes can shard a model's dimensions and its layers.

    `divisions` are the dimensions that the model shards, and `layers` is its number of layers. Expert
    parallelism for a model without experts is rejected too.
    """
    if config.pp_size > layers:
        raise SetupError(
            f"--pipeline-parallel-size is {config.pp_size}, but the model has {layers} layers. "
            f"The sizes that work are 1 to {layers}."
        )
    if config.expert_parallel and not any(division.among == "experts" for division in divisions):
        raise SetupError(
            "--enable-expert-parallel is for models with experts, and this has none. Leave it out."
        )
    if (unshardable := _first_unshardable(config, divisions)) is None:
        return
    if _first_unshardable(replace(config, dp_size=1), divisions) is None:
        flag = f"--data-parallel-size {config.dp_size}"
        candidates = {size: replace(config, dp_size=size) for size in range(1, MAX_PARALLEL_SIZE + 1)}
    else:
        flag = f"--tensor-parallel-size {config.tp_size}"
        candidates = {size: replace(config, tp_size=size) for size in range(1, MAX_PARALLEL_SIZE + 1)}
    sizes = [
        str(size)
        for size, other in candidates.items()
        if other.tp_size % config.dcp_size == 0 and _first_unshardable(other, divisions) is None
    ]
    remedy = "No size works with the other parallel flags; lower those."
    if sizes:
        runs_on = len(sizes) > 8 and sizes[-1] == str(len(sizes))
        remedy = f"The sizes that work are {f'1 to {sizes[-1]}' if runs_on else ', '.join(sizes)}."
    raise SetupError(f"{flag} cannot shard the model's {unshardable.count} {unshardable.what}. {remedy}")


def _first_unshardable(
    config: ParallelConfig, divisions: Collection[ShardedDimension]
) -> ShardedDimension | None:
    """Return the first dimension that the parallel sizes cannot shard, or None if they can shard all."""
    ranks = {
        "tensor": config.tp_size,
        "kv": config.tp_size // config.dcp_size,
        "experts": config.tp_size * config.dp_size if config.expert_parallel else 1,
        "expert slices": 1 if config.expert_parallel else config.tp_size,
    }
    return next((division for division in divisions if not division.allows(ranks[division.among])), None)
