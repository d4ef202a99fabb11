"""Tests that ranks fetch their shards from other workers' ranks, whatever the parallel sizes."""

import asyncio
import socket
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from daybreak.v1.kvstore_pb2 import FetchRequest
from daybreak_core.errors import SetupError
from daybreak_core.mesh.rpc import Channels
from daybreak_core.settings import Settings
from daybreak_engine.kv_agent.calls import Load, Serve, Settle, Written
from daybreak_engine.kv_agent.endpoint import rank_addresses
from kvstore import wire
from kvstore.client import FetchClient, FetchOptions
from kvstore.shards import ShardMap
from kvstore.transport import Transport
from testkit.mesh.in_process import Gate, eventually
from tests.certificates import certify
from tests.daybreak_engine.kv_agent.conftest import random_frames, random_places

HERE, THERE = random_places(seed=1), random_places(seed=6)


def size_of(frames):
    return sum(len(payload) for _, payload in frames)


async def fetch_whole(settings, address, frames):
    """Fetch as a store node or a worker with one rank does."""
    channels = Channels(settings)
    try:
        reading = FetchClient(channels, Transport()).read(
            address, [h for h, _ in frames], FetchOptions(lambda size: None)
        )
        return [(header, bytes(payload)) async for header, payload in reading]
    finally:
        await channels.close()


@pytest.mark.parametrize(
    ("model", "sending", "receiving", "on_device"),
    [
        ("gqa", "tp4", "tp4", False),
        ("gqa", "", "tp2 pp2", True),
        ("gqa", "tp2 pp2", "", False),
        ("gqa", "pp2", "tp4", True),
        ("gqa", "tp4 cp2", "tp2", False),
        ("mla", "tp4", "tp4", True),
        ("mla", "", "tp4 cp2 pp2", True),
        ("mla", "tp2 cp2", "tp4 cp4", False),
    ],
)
async def test_each_rank_gets_its_shard_and_each_byte_crosses_once(
    start_worker, model, sending, receiving, on_device
):
    sender, receiver = await start_worker(model, sending), await start_worker(model, receiving, on_device)
    for round_ in range(2):  # In the second, another of the ranks that share a shard fetches it.
        sender.hold(frames := random_frames(model, seed=round_), THERE)
        assert await receiver.load(sender, frames, HERE)[1] == Written(len(frames))
        assert all(receiver.has(frames, HERE))

    async def is_counted():
        return sender.sent == receiver.received == 2 * size_of(frames)

    await eventually(is_counted)
    assert max(sender.link_bytes, receiver.link_bytes) < size_of(frames) / 2
    assert await fetch_whole(sender.settings, sender.address, frames) == frames


@pytest.mark.parametrize(("pause", "was_slowed"), [(1e-9, False), (1e6, True)])
async def test_a_load_counts_as_slowed_if_any_rank_pauses_for_long(start_worker, pause, was_slowed):
    sender, receiver = await start_worker("gqa"), await start_worker("gqa", "tp4")
    sender.hold(frames := random_frames("gqa"), THERE)

    async def after(size):
        return pause

    receiver.endpoints[3]._agent._backoff.after = after
    call = Load(0, HERE, [header for header, _ in frames], 0, sender.address, False, 10, backs_off=True)
    assert await receiver.agents.load(call) == Written(len(frames), was_slowed=was_slowed)


async def test_a_load_ends_at_the_first_frame_that_any_rank_lacks(start_worker):
    sender, receiver = await start_worker("gqa", "tp2 pp2"), await start_worker("gqa", "tp4")
    sender.hold(frames := random_frames("gqa"), THERE)
    read, (evicted, _) = sender.pools[3].read, frames[4]

    def read_and_evict(places):
        """Evict a block during the last rank's copy. Other ranks may have sent their shards of it."""
        sender.directory.pop(evicted.name, None)
        return read(places)

    sender.pools[3].read = read_and_evict
    assert await receiver.load(sender, frames, HERE)[1] == Written(4)
    assert all(receiver.has(frames[:4], HERE[:4]))


async def test_a_cancelled_load_is_settled_only_when_every_ranks_write_has_ended(start_worker):
    sender, receiver = await start_worker("gqa"), await start_worker("gqa", "tp2")
    sender.hold(frames := random_frames("gqa"), THERE)
    pools, writing = receiver.pools[1], Gate()
    pools.is_host_memory, pools.write = False, writing
    call, load = receiver.load(sender, frames, HERE)
    await writing.reached()
    load.cancel()
    settled = asyncio.create_task(receiver.agents.settle(Settle(call.id)))
    assert not (await asyncio.wait([settled], timeout=0.1))[0]
    writing.open()
    await settled


async def test_a_rank_reads_a_copy_only_when_its_main_thread_and_its_device_have_made_it(start_worker):
    sender, receiver = await start_worker("gqa"), await start_worker("gqa")
    sender.hold(frames := random_frames("gqa")[-1:], THERE[-1:])
    [(name, cached)], [pools], copying = sender.directory.items(), sender.pools, Gate()
    sender.directory[name] = cached._replace(place=cached.place._replace(number=0), after=1)
    _, load = receiver.load(sender, frames, HERE[-1:])
    assert not (await asyncio.wait([load], timeout=0.1))[0]
    pools._record_event = lambda: SimpleNamespace(synchronize=copying)
    pools.enqueue("copy_slot", cached.place.number, 0)
    await copying.reached()
    assert not load.done()
    copying.open()
    assert await load == Written(1) and all(receiver.has(frames, HERE[-1:]))


@pytest.mark.parametrize("fault", ["closed ports", "another rank at each port"])
async def test_ranks_that_cannot_be_reached_are_read_through_their_worker(start_worker, caplog, fault):
    sender, receiver = await start_worker("gqa", "tp2"), await start_worker("gqa", "pp2")
    sender.hold(frames := random_frames("gqa"), THERE)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        shards = sender.agents.shard_map.shards
        addresses = (
            [f"127.0.0.1:{closed.getsockname()[1]}"] * 2
            if fault == "closed ports"
            else [s.address for s in shards[::-1]]
        )
        sender.agents.shard_map = ShardMap(
            [replace(s, address=a) for s, a in zip(shards, addresses, strict=True)]
        )
        assert await receiver.load(sender, frames, HERE)[1] == Written(len(frames))
    assert all(receiver.has(frames, HERE)) and sender.link_bytes > size_of(frames)
    assert "Open its ranks' ports" in caplog.text


async def test_a_ranks_port_needs_the_certificate_the_token_and_the_deployment(start_worker, tmp_path):
    files = certify(tmp_path / "mesh")
    tls = {"mesh_ca": files.authority, "mesh_certfile": files.chain, "mesh_keyfile": files.key}
    worker = await start_worker("gqa", "tp2", **tls)
    worker.hold(frames := random_frames("gqa"), THERE)
    assert await fetch_whole(worker.settings, worker.address, frames) == frames
    shard = worker.agents.shard_map.shards[1]
    for wrong, code in [
        (dict.fromkeys(tls), grpc.StatusCode.UNAVAILABLE),
        ({"mesh_token": "other"}, grpc.StatusCode.UNAUTHENTICATED),
        ({"deployment": "other"}, grpc.StatusCode.FAILED_PRECONDITION),
    ]:
        channels = Channels(replace(worker.settings, **wrong))
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await wire.call(
                channels.get(shard.address), FetchRequest(names=[frames[0][0].name], shard=shard.id)
            ).read()
        assert caught.value.code() == code
        await channels.close()


async def test_a_rank_whose_port_is_taken_stops_the_start(start_worker):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SetupError, match=r"Rank 0.*ports after --listen.*in use"),
    ):
        await start_worker("gqa", listen=f"127.0.0.1:{taken.getsockname()[1] - 1}")


@pytest.mark.parametrize(
    ("options", "rank", "listen", "advertise", "expected"),
    [
        ({}, 3, "127.0.0.1:0", "127.0.0.1:0", ("127.0.0.1", 0, "127.0.0.1", 0)),
        ({}, 3, "0.0.0.0:7000", "a.example:9000", ("0.0.0.0", 7005, "a.example", 9005)),
        (
            {"nnodes": 2, "node_rank": 1},
            3,
            "0.0.0.0:7000",
            "a.example:9000",
            ("10.0.0.2", 7003, "10.0.0.2", 0),
        ),
        ({"nnodes": 2}, 0, "127.0.0.1:0", "127.0.0.1:0", ("10.0.0.2", 0, "10.0.0.2", 0)),
    ],
)
def test_ranks_bind_and_advertise_as_documented(options, rank, listen, advertise, expected):
    settings = Settings(tensor_parallel_size=2, data_parallel_size=2, **options)
    call = Serve(b"", listen, advertise, "default", "grpc", insecure=False, has_tls=False)
    assert rank_addresses(settings, rank, "10.0.0.2", call) == expected


def test_the_hosts_of_a_worker_on_one_machine_take_different_ports():
    call = Serve(b"", "127.0.0.1:7000", "127.0.0.1:0", "default", "grpc", insecure=False, has_tls=False)
    hosts = [Settings(tensor_parallel_size=2, nnodes=2, node_rank=rank) for rank in range(2)]
    assert [rank_addresses(host, host.node_rank, "127.0.0.1", call)[1] for host in hosts] == [7001, 7002]
