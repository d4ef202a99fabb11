"""Tests direct reads between KV caches, with a stand-in for Mooncake that copies within this process.

`tests/e2e/cluster/test_mooncake.py` runs the real engine.
"""

import asyncio
import ctypes
import threading
from dataclasses import replace
from itertools import count

import pytest

from daybreak_engine.kv_agent.calls import Settle, Written
from kvstore.shards import ShardMap
from testkit.mesh.in_process import Gate
from tests.daybreak_engine.kv_agent.conftest import random_frames, random_places

HERE, THERE = random_places(seed=1), random_places(seed=6)
MOONCAKE = {"kv_transport": "mooncake", "insecure": True}


@pytest.fixture
def engines(monkeypatch):
    """Replace Mooncake's engine by one that refuses memory which is not registered, and return its class."""

    class Engine:
        all, ports = {}, count(1)

        @staticmethod
        def allows(sizes):
            return True

        def initialize(self, host, *_):
            self._port, self._regions = next(self.ports), []
            self.all[f"{host}:{self._port}"] = self

        def get_rpc_port(self):
            return self._port

        def register_memory(self, address, size):
            assert threading.current_thread().name.startswith("mooncake")  # These have the device's context.
            self._regions.append((address, address + size))

        def covers(self, address, size):
            return any(start <= address and address + size <= stop for start, stop in self._regions)

        def batch_transfer_sync_read(self, segment, targets, sources, sizes):
            if not self.allows(sizes):
                return -1
            for target, source, size in zip(targets, sources, sizes, strict=True):
                assert self.covers(target, size) and self.all[segment].covers(source, size)
                ctypes.memmove(target, source, size)
            return 0

    monkeypatch.setattr("kvstore.mooncake.load_engine", lambda settings: Engine)
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "")  # The engine's wrapper sets it.
    return Engine


def watch_copies(worker):
    """Return a list that gets the kind of each frame that the worker converts from the stored format."""
    kinds = []
    for pools in worker.pools:
        pools.write = lambda places, payloads, write=pools.write: (
            kinds.extend(place.kind.name for place in places) or write(places, payloads)
        )
    return kinds


@pytest.mark.parametrize(
    ("model", "sending", "receiving", "on_device", "converted"),
    [
        ("gqa", "", "", (False, False), set()),
        ("gqa", "tp4 pp2", "tp4 pp2", (True, True), set()),
        ("mla", "tp2 cp2", "tp4", (True, True), {"STATE_CHECKPOINT"}),
        ("gqa", "tp2", "", (True, True), {"BLOCK", "STATE_CHECKPOINT"}),
        ("gqa", "tp2", "tp2", (True, False), {"BLOCK", "STATE_CHECKPOINT"}),
    ],
)
async def test_like_caches_are_read_directly_and_others_in_the_stored_format(
    engines, start_worker, model, sending, receiving, on_device, converted
):
    sender = await start_worker(model, sending, on_device[0], **MOONCAKE)
    receiver = await start_worker(model, receiving, on_device[1], **MOONCAKE)
    sender.hold(frames := random_frames(model), THERE)
    others = random_frames(model, 15, seed=1), random_places(15, seed=1)
    receiver.hold(*others)
    copies = watch_copies(receiver)
    assert await receiver.load(sender, frames, HERE)[1] == Written(len(frames))
    assert all(receiver.has(frames, HERE)) and set(copies) == converted
    assert receiver.has(*others) == [False] * 7 + [True] * 9 + [False]
    assert receiver.received == sum(len(payload) for _, payload in frames)


async def test_a_block_that_is_replaced_during_a_direct_read_is_not_reported(engines, start_worker):
    sender, receiver = [await start_worker("gqa", **MOONCAKE) for _ in range(2)]
    sender.hold(frames := random_frames("gqa"), THERE)

    def replace_block(sizes):
        if sizes != [1] and sender.directory.pop(frames[3][0].name, None):
            sender.hold(random_frames("gqa", seed=1)[:1], THERE[3:4])
        return True

    engines.allows = staticmethod(replace_block)
    assert await receiver.load(sender, frames, HERE)[1] == Written(3)
    assert receiver.has(frames[:4], HERE[:4]) == [True, True, True, False]


async def test_a_peer_that_mooncake_cannot_reach_is_read_over_grpc_at_no_cost(engines, start_worker, caplog):
    sender, receiver = [await start_worker("gqa", **MOONCAKE) for _ in range(2)]
    sender.hold(frames := random_frames("gqa"), THERE)
    engines.allows = staticmethod(lambda sizes: False)
    assert await receiver.load(sender, frames, HERE)[1] == Written(len(frames))
    assert all(receiver.has(frames, HERE)) and "so gRPC takes over" in caplog.text


@pytest.mark.parametrize("fault", ["stalls", "fails"])
async def test_pages_stay_unsettled_after_a_read_that_may_still_write(
    engines, start_worker, monkeypatch, fault
):
    monkeypatch.setattr("daybreak_engine.kv_agent.direct.READ_SECONDS", 0.5)
    monkeypatch.setattr("daybreak_engine.kv_agent.direct.QUARANTINE_SECONDS", 1)
    sender, receiver = [await start_worker("gqa", **MOONCAKE) for _ in range(2)]
    sender.hold(frames := random_frames("gqa"), THERE)
    stall = Gate()
    engines.allows = staticmethod(lambda sizes: sizes == [1] or (fault == "stalls" and not stall()))
    call, load = receiver.load(sender, frames, HERE)
    assert (await load).frames == 0 and "gRPC takes over" in (await load).error
    settled = asyncio.create_task(receiver.agents.settle(Settle(call.id)))
    assert not (await asyncio.wait([settled], timeout=0.1))[0]
    stall.open()
    await settled


async def test_reads_that_queue_behind_a_frozen_peer_pin_no_pages(engines, start_worker, monkeypatch):
    monkeypatch.setattr("daybreak_engine.kv_agent.direct.READ_SECONDS", 0.3)
    monkeypatch.setattr("kvstore.mooncake.READERS", 1)
    frozen, healthy, receiver = [await start_worker("gqa", **MOONCAKE) for _ in range(3)]
    for sender in (frozen, healthy):
        sender.hold(frames := random_frames("gqa"), THERE)
    assert await receiver.load(healthy, frames, HERE)[1] == Written(len(frames))
    stall = Gate()
    engines.allows = staticmethod(lambda sizes: sizes == [1] or not stall())
    _, stuck = receiver.load(frozen, frames, HERE)
    await stall.reached()
    call, queued = receiver.load(healthy, frames, HERE)
    try:
        assert (await stuck).error and (await queued).error
        await asyncio.wait_for(receiver.agents.settle(Settle(call.id)), 5)
    finally:
        stall.open()


async def test_no_frame_is_relayed_to_a_place_that_a_direct_read_may_still_write(engines, start_worker):
    sender = await start_worker("mla", "tp2 cp2", **MOONCAKE)
    receiver = await start_worker("mla", **MOONCAKE)
    sender.hold(frames := random_frames("mla")[:2], THERE[:2])  # Each rank has one of them.
    stall = Gate()
    engines.allows = staticmethod(lambda sizes: sizes == [1] or not stall())

    async def hang_up_during_the_read(_, writer):
        await stall.reached()
        writer.close()

    async with await asyncio.start_server(hang_up_during_the_read, "127.0.0.1", 0) as lost:
        first, second = sender.agents.shard_map.shards
        address = f"127.0.0.1:{lost.sockets[0].getsockname()[1]}"
        sender.agents.shard_map = ShardMap([replace(first, address=address), second])
        call, load = receiver.load(sender, frames, HERE[:2])
        written = await load
    stall.open()
    assert written.frames == 0 and written.error
    await receiver.agents.settle(Settle(call.id))
    assert await receiver.load(sender, frames, HERE[:2])[1] == Written(2)
    assert all(receiver.has(frames, HERE[:2]))
