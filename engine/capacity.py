"""How many pages and slots a worker keeps."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mesh.errors import SetupError
from mesh.settings import Settings

# The share of the host's memory that all its workers' pools may grow to.
MEMORY_SHARE = 0.4
# Beyond this, a pool grows by default only to hold one sequence of the longest length.
USUAL_BYTES = 4 << 30
SLOTS_PER_SEQUENCE = 3  # Its live state and two snapshots.


@dataclass(frozen=True)
class Capacity:
    pages: int
    slots: int


def plan_capacity(
    settings: Settings, device: torch.device, page_bytes: int, slot_bytes: int, pages_per_sequence: int
) -> Capacity:
    wanted_slots = SLOTS_PER_SEQUENCE * settings.max_num_seqs if slot_bytes else 0
    budget = settings.kv_cache_memory_bytes
    if budget is None:
        workers = 1 if settings.role else settings.prefill + settings.decode
        longest = pages_per_sequence * page_bytes + wanted_slots * slot_bytes
        budget = min(max(USUAL_BYTES, longest), int(_device_memory(device) * MEMORY_SHARE / workers))
        # A small model would otherwise get millions of pages, each with its record.
        budget = min(budget, 4 * settings.max_num_seqs * longest)
    slots = max(2, min(wanted_slots, budget // 2 // slot_bytes)) if slot_bytes else 0
    pages = (budget - slots * slot_bytes) // page_bytes
    if pages < 1:
        raise SetupError(
            f"A KV pool of {budget} bytes is too small for this model. "
            f"Set --kv-cache-memory-bytes to at least {page_bytes + slots * slot_bytes}."
        )
    return Capacity(pages, slots)


def _device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    total: int = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No container, or no limit.
        return total
