"""Stored bytes are the same whatever the pages' size and layout, and pools are sized as documented."""

import numpy as np
import pytest
import torch

from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import DeviceMemory
from daybreak_engine.kv_cache.capacity import check_memory_settings, plan_capacity
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.pools import StatePools, slot_bytes, token_bytes
from daybreak_engine.scheduler.runner_kv import Place
from kvstore.frame import FrameKind
from testkit.engine import make_runner

CPU, GIB = torch.device("cpu"), 1 << 30
LAYOUT = StateLayout(
    (
        PagedState("keys", 3, 16, is_key=True),
        PagedState("values", 3, 16),
        PagedState("pooled", 1, 8, is_key=True, pool=4, stays_float=True),
        PagedState("more keys", 3, 16, is_key=True),
    ),
    (SlotState("square", (2, 4, 4)), SlotState("history", (3, 5)), SlotState("another square", (2, 4, 4))),
)


@pytest.mark.parametrize("layout", [LAYOUT, LAYOUT.in_int8()], ids=["float", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("page_tokens", [32, 128])
def test_blocks_are_the_same_bytes_and_values_in_both_layouts(layout, dtype, page_tokens):
    host, device = (
        StatePools(layout, dtype, 2, 0),
        DevicePools(layout, dtype, 3, 0, page_tokens, CPU, None),
    )
    torch.manual_seed(0)
    for tensor in host.tensors.values():
        tensor.normal_() if tensor.is_floating_point() else tensor.random_(-127, 128)
    block = page_tokens // 32 - 1
    for tokens in range(1, 33):
        data = host.read_block(1, 0, tokens)
        assert len(data) == tokens * token_bytes(layout, dtype)
        device.write_block(2, block, memoryview(data))
        assert device.read_block(2, block, tokens) == data
        for state in layout.paged:
            expected, first = torch.zeros_like(device.tensors[state.name]), 32 * block // state.pool
            written = host.tensors[state.name][1, :, : tokens // state.pool]
            expected[2, :, first : first + written.shape[1]] = written
            assert torch.equal(device.tensors[state.name], expected)
    assert device.read_block(2, block, 7) == host.read_block(1, 0, 7)


def test_state_checkpoints_are_the_same_bytes_and_values_in_both_layouts():
    dtype = torch.float16
    host, device = StatePools(LAYOUT, dtype, 1, 3), DevicePools(LAYOUT, dtype, 1, 3, 128, CPU, None)
    data = np.random.default_rng(0).random(slot_bytes(LAYOUT) // 4, np.float32).tobytes()
    for pools in (host, device):
        pools.write_slot(1, data)
        pools.copy_slot(1, 2)
        pools.clear_slot(1)
        assert [pools.read_slot(1), pools.read_slot(2)] == [bytes(len(data)), data]
    assert all(torch.equal(host.tensors[state.name], device.tensors[state.name]) for state in LAYOUT.slots)


@pytest.mark.parametrize("layout", [LAYOUT, LAYOUT.in_int8()], ids=["float", "int8"])
def test_a_batch_of_scattered_blocks_and_slots_is_the_same_as_its_items_and_touches_no_others(layout):
    rng, dtype = np.random.default_rng(0), torch.bfloat16
    host, device = StatePools(layout, dtype, 12, 4), DevicePools(layout, dtype, 3, 4, 128, CPU, None)
    blocks = [Place(FrameKind.BLOCK, number) for number in range(12)]
    slots = [Place(FrameKind.STATE_CHECKPOINT, number) for number in range(4)]
    places = [blocks[9], blocks[2], blocks[3], Place(FrameKind.BLOCK, 7, 12), slots[3], slots[1], blocks[0]]
    sizes = [p.tokens * host.token_bytes if p.kind is FrameKind.BLOCK else host.slot_bytes for p in places]
    payloads = [rng.integers(64, size=size, dtype=np.uint8).data for size in sizes]
    device.write(places, payloads)
    for place, payload in zip(places, payloads, strict=True):
        host.write([place], [payload])
    assert device.read(places) == payloads
    assert device.read(blocks + slots) == [host.read([place])[0] for place in blocks + slots]

    device.copy_page(0, 1)
    assert device.read(blocks) == host.read(blocks[:4] * 2 + blocks[8:])


def test_a_rank_without_recurrent_layers_only_counts_the_copies_of_slots():
    pools = StatePools(StateLayout(LAYOUT.paged), torch.float32, 1, 0)
    pools.clear_slot(3)
    pools.copy_slot(3, 5)
    assert pools.has_finished(pools.last_copy_into(FrameKind.STATE_CHECKPOINT, 5))


def pool_gib(free, **options):
    memory = DeviceMemory(total=100 * GIB, free=free * GIB, held=20 * GIB, step=2 * GIB)
    return plan_capacity(Settings(**options), memory, GIB, 0, 1000).pages


def test_an_accelerators_pool_takes_what_the_share_and_the_free_memory_leave():
    assert pool_gib(80, role="decode") == 90 - 20 - 2
    assert pool_gib(80, role="decode", gpu_memory_utilization=0.5) == 50 - 20 - 2
    assert pool_gib(30, role="decode") == 30 - 5 - 2
    assert pool_gib(80) == pool_gib(37) == 45 - 20 - 2  # Whichever of the two workers starts first.
    assert pool_gib(80, kv_cache_memory_bytes=78 * GIB) == 78


@pytest.mark.parametrize(
    ("free", "options", "remedy"),
    [
        (80, {"role": "decode", "gpu_memory_utilization": 0.2}, "Raise --gpu-memory-utilization from 0.2"),
        (80, {"decode": 4}, "5 workers share it"),
        (6, {"role": "decode"}, "Stop what else uses the device"),
        (80, {"kv_cache_memory_bytes": 79 * GIB}, "--kv-cache-memory-bytes asks for"),
    ],
)
def test_a_pool_that_does_not_fit_is_refused_with_its_remedy(free, options, remedy):
    with pytest.raises(SetupError, match=remedy):
        pool_gib(free, **options)


def test_a_share_that_would_be_ignored_is_refused(checkpoint):
    with pytest.raises(SetupError, match="--gpu-memory-utilization is for a GPU or an NPU"):
        make_runner(checkpoint("llama"), gpu_memory_utilization=0.5)
    with pytest.raises(SetupError, match="both size the KV pool"):
        check_memory_settings(Settings(gpu_memory_utilization=0.5, kv_cache_memory_bytes=GIB), True)
