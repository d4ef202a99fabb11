"""How many pages and slots a worker keeps."""

from dataclasses import dataclass

import torch

from families.resources import memory_limit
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
    workers, memory = 1 if settings.role else settings.prefill + settings.decode, _device_memory(device)
    if budget is None:
        longest = pages_per_sequence * page_bytes + wanted_slots * slot_bytes
        budget = min(max(USUAL_BYTES, longest), int(memory * MEMORY_SHARE / workers))
        # A small model would otherwise get millions of pages, each with its record.
        budget = min(budget, 4 * settings.max_num_seqs * longest)
    elif budget * workers > memory:
        raise SetupError(
            f"--kv-cache-memory-bytes asks for {workers} x {budget} bytes, and there are "
            f"{memory} of memory. Lower it."
        )
    # Spare slots give way to the longest context, but always get an eighth.
    for_slots = min(budget // 2, max(budget // 8, budget - pages_per_sequence * page_bytes))
    slots = max(2, min(wanted_slots, for_slots // slot_bytes)) if slot_bytes else 0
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
    return memory_limit()
