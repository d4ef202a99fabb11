"""Chooses the size of a worker's KV cache: the number of pages, and of slots for recurrent state.

Unless `--kv-cache-memory-bytes` sets it, the size is:

- On the CPU, 4 GiB, or more if one request of `--max-model-len` needs it, within the worker's share of the
  host's memory (and of the disk, with `--latent-pool-dir`).
- On an accelerator, `--gpu-memory-utilization` of the device's memory, less the weights and twice what the
  profile run needed (captured graphs and eager steps use separate memory). The workers that one `daybreak
  serve` starts divide that fraction evenly. If other programs use the device, the cache shrinks to leave 5%
  of it free.

Both defaults are also capped. For a model without recurrent state, the cap is four times what
`--max-num-seqs` requests of full length need.
"""

import logging
from dataclasses import dataclass

from daybreak_core.architectures.state import StateLayout
from daybreak_core.errors import SetupError
from daybreak_core.host.resources import has_memory_limit, memory_limit
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import DeviceMemory
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.kv_cache.latent_file import free_bytes
from daybreak_engine.kv_cache.pools import token_values
from kvstore.tiers import store_memory_bytes

log = logging.getLogger(__name__)

# These three are fractions of the host memory that is left after the weights and the KV offload caches.
# The fraction for the KV caches of all the workers that one command starts.
MEMORY_SHARE = 0.4
# The largest fraction for all KV caches on the host. The rest is for the processes and their steps.
MAX_HOST_SHARE = 0.8
# The least fraction that a worker gets. Other workers' caches may never fill, so their claims shrink this one
# but do not keep its worker from starting.
MIN_POOL_SHARE = 1 / 64
# A `--role` worker with no memory limit of its own assumes one more worker on its host, as with prefill
# beside decode.
ROLE_WORKERS_PER_HOST = 2
DISK_SHARE = 0.5  # The most of a disk's free space that the workers' latent files take by default.
# By default, a CPU's cache grows beyond this size only to hold one request of the longest length.
USUAL_BYTES = 4 << 30
DEFAULT_UTILIZATION = 0.9
# The fraction of an accelerator's memory that is left free, whatever else runs on it, unless
# --gpu-memory-utilization asks for more.
MARGIN = 0.05
SLOTS_PER_SEQUENCE = 3  # A request's own recurrent state, and two state checkpoints.


@dataclass(frozen=True)
class KVCacheSize:
    """Holds the size of a KV cache: its pages, and its slots for recurrent state."""

    pages: int
    slots: int


def check_memory_settings(settings: Settings, has_accelerator: bool) -> None:
    """Raise SetupError if --gpu-memory-utilization is given where it would have no effect."""
    if settings.gpu_memory_utilization is None:
        return
    if not has_accelerator:
        raise SetupError(
            "--gpu-memory-utilization is for a GPU or an NPU, and this worker runs on the CPU. "
            "Leave it out, or size the KV pool with --kv-cache-memory-bytes."
        )
    if settings.kv_cache_memory_bytes is not None:
        raise SetupError(
            "--gpu-memory-utilization and --kv-cache-memory-bytes both size the KV pool. Leave one out."
        )


def plan_capacity(
    settings: Settings,
    device: DeviceMemory | None,
    page_bytes: int,
    slot_bytes: int,
    pages_per_sequence: int,
    file_bytes: int = 0,
    host_memory: int | None = None,
    *,
    weight_bytes: int = 0,
    claimed_by_others: int = 0,
) -> KVCacheSize:
    """Return how many KV pages and recurrent state slots one rank should allocate.

    Raise SetupError if not even one page fits, or if --kv-cache-memory-bytes asks for more than the device or
    host has.

    `device` is the accelerator's memory after the profile run, or None on the CPU. `slot_bytes` is 0 for a
    model without recurrent state. `pages_per_sequence` is the pages of one request of the longest length.
    `file_bytes` is the part of `page_bytes` that --latent-pool-dir keeps on disk. `weight_bytes` is the size
    of this rank's weights. `claimed_by_others` is the memory that the host's other workers may use once their
    KV caches are full. Pass `host_memory` to plan for another host with that much memory, where this worker
    would run alone.
    """
    expects_neighbours = bool(settings.role) and host_memory is None and not has_memory_limit()
    host_memory = host_memory or memory_limit()
    wanted_slots = SLOTS_PER_SEQUENCE * settings.batch_limits.max_num_seqs if slot_bytes else 0
    longest = pages_per_sequence * page_bytes + wanted_slots * slot_bytes
    workers = 1 if settings.role else settings.prefill_workers + settings.decode
    if not device:  # Ranks share a host's memory, but each has an accelerator of its own.
        workers *= len(ParallelConfig.of(settings).ranks_on(settings.node_rank))
    spare = max(0, host_memory - _fixed_bytes(settings, weight_bytes))
    share = spare * MEMORY_SHARE / workers / (ROLE_WORKERS_PER_HOST if expects_neighbours else 1)
    # Taking only half of what is unclaimed leaves room for later workers.
    memory = int(min(share, max((spare * MAX_HOST_SHARE - claimed_by_others) / 2, spare * MIN_POOL_SHARE)))
    budget = settings.kv_cache_memory_bytes
    folder = settings.latent_pool_dir
    disk = int(free_bytes(folder) * DISK_SHARE / workers) if folder and file_bytes else 0
    if budget is None:
        if device:
            budget = _device_budget(settings, device, workers, min_bytes=page_bytes + 2 * slot_bytes)
        else:
            budget = min(max(USUAL_BYTES, longest), memory + disk)
        # A small model would otherwise get millions of pages, each with its own bookkeeping.
        budget = min(budget, 4 * settings.batch_limits.max_num_seqs * longest)
    elif device and budget > device.free - device.step:
        raise SetupError(
            f"--kv-cache-memory-bytes asks for {budget} bytes, and the device has "
            f"{max(device.free - device.step, 0)} left for the pool. Lower it."
        )
    # State slots get what is left after the pages of one request of the longest length, clamped to between
    # an eighth and half of the budget.
    for_slots = min(budget // 2, max(budget // 8, budget - pages_per_sequence * page_bytes))
    if file_bytes:
        for_slots = min(for_slots, memory // 2)
    slots = max(2, min(wanted_slots, for_slots // slot_bytes)) if slot_bytes else 0
    pages = (budget - slots * slot_bytes) // page_bytes
    if pages < 1 and not device and settings.kv_cache_memory_bytes is None:
        raise SetupError(
            f"No memory is left for the KV pool. Of {host_memory / 2**30:.1f} GiB, the weights and tiers "
            f"take {(host_memory - spare) / 2**30:.1f}. "
            "Use a smaller --quantization or fewer workers, or set --kv-cache-memory-bytes."
        )
    if pages < 1:
        raise SetupError(
            f"A KV pool of {budget} bytes is too small for this model. "
            f"Set --kv-cache-memory-bytes to at least {page_bytes + slots * slot_bytes}."
        )
    if settings.kv_cache_memory_bytes is None and file_bytes:
        in_memory = (memory - slots * slot_bytes) // max(1, page_bytes - file_bytes)
        pages = max(1, min(pages, in_memory, disk // file_bytes))
    elif not device and (resident := budget - pages * file_bytes) * workers > host_memory:
        raise SetupError(
            f"--kv-cache-memory-bytes asks for {workers} x {resident} bytes"
            f"{' besides the latent file' if file_bytes else ''}, and there are {host_memory} of memory. "
            "Lower it."
        )
    return KVCacheSize(pages, slots)


def _fixed_bytes(settings: Settings, weight_bytes: int) -> int:
    """Return the host memory that the weights and the in-memory KV offload caches take.

    The sum covers all the processes that this `daybreak serve` starts on the host. `weight_bytes` is the size
    of one rank's weights. Ranks with the same shard memory-map the same files, so they count once.
    """
    config = ParallelConfig.of(settings)
    ranks = len(config.ranks_on(settings.node_rank))
    distinct_ranks = ranks if config.expert_parallel else min(ranks, config.world_size // config.dp_size)
    replicas = config.dp_size * (1 if settings.role else settings.prefill_workers + settings.decode)
    tiers = int((settings.kv_offloading_size or 0) * 2**30) * replicas
    if settings.kv_dir and not settings.role:
        tiers += store_memory_bytes(settings)
    return weight_bytes * distinct_ranks + tiers


def max_addressable_pages(layout: StateLayout, page_tokens: int, largest_state: int | None) -> int | None:
    """Return the most KV pages that a backend's kernels can index, or None if there is no limit.

    `largest_state` is the backend's limit on the number of elements in one KV cache tensor, such as one
    layer's keys.
    """
    if largest_state is None or not layout.paged:
        return None
    # The runner may add a spare page.
    return largest_state // (page_tokens * max(map(token_values, layout.paged))) - 1


def addressable_pages(pages: int, layout: StateLayout, page_tokens: int, largest_state: int | None) -> int:
    """Return `pages`, capped at the number of KV pages that the backend's kernels can index.

    A warning is logged if the cap applies. `largest_state` is the backend's limit on the number of elements
    in one KV cache tensor, or None.
    """
    if (max_pages := max_addressable_pages(layout, page_tokens, largest_state)) is None:
        return pages
    if pages > max_pages:
        log.warning(
            "The KV pool is cut to %d tokens, the most that this backend can address", max_pages * page_tokens
        )
    return min(pages, max_pages)


def _device_budget(settings: Settings, device: DeviceMemory, workers: int, min_bytes: int) -> int:
    """Return the bytes of an accelerator's memory that the KV cache may take.

    Each of the `workers` that share the device gets an equal part of --gpu-memory-utilization, whichever
    starts first, less its weights and the memory that its steps need. The result is smaller if the device has
    less free. Raise SetupError if less than `min_bytes` is left.
    """
    share = settings.gpu_memory_utilization or DEFAULT_UTILIZATION
    allowed = int(device.total * share / workers) - device.held
    free = device.free - int(device.total * min(MARGIN, 1 - share))
    budget = min(allowed, free) - device.step
    if budget >= min_bytes:
        return budget
    total, held, step, left = (
        f"{n / 2**30:.1f}" for n in (device.total, device.held, device.step, device.free)
    )
    if free < allowed:
        remedy = "Stop what else uses the device, or choose another"
    elif workers > 1:
        remedy = (
            f"{workers} workers share it: use --prefill 0, or raise --gpu-memory-utilization from {share}"
        )
    else:
        sequences, tokens = settings.batch_limits
        remedy = (
            f"Raise --gpu-memory-utilization from {share}, use a smaller --quantization, or lower "
            f"--max-num-seqs from {sequences} and --max-num-batched-tokens from {tokens}"
        )
    raise SetupError(
        f"No memory is left for the KV pool. Of the device's {total} GiB, {left} are free; this worker's "
        f"weights take {held}, and its steps {step}. {remedy}."
    )
