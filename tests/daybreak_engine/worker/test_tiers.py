"""Tests a worker's own tiers, and store nodes, under real requests."""

import asyncio
import random
from collections import Counter

import pytest

import kvstore.index
import kvstore.rebalance
import kvstore.servicer
from kvstore.frame import FrameKind
from kvstore.placement import RendezvousHash
from kvstore.tiers import Tiers
from testkit.mesh.in_process import Gate, eventually, read, sequence, split, text
from testkit.toy_runner import expected_reply
from tests.daybreak_engine.worker.conftest import every_layout
from tests.vision_svc.test_service import ask, encode, prompt_with


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(kvstore.rebalance, "SETTLE_SECONDS", 0.02)
    monkeypatch.setattr(kvstore.index, "REFRESH_SECONDS", 0.1)


async def answer(worker, prompt, **fields):
    """Run a prompt, check its output, wait until its blocks are saved, and return its cached tokens."""
    reply = await read(worker.decode(sequence(prompt, **fields)))
    assert reply.tokens == expected_reply(prompt, 4, slots=worker.runner.num_slots)
    await worker.shows(running=0, kv_saves_pending=0)
    return reply.cached_tokens


async def holdings(mesh, node):
    names = await mesh.node.redis.smembers(f"{mesh.node.key_prefix}blocks:{node.id}")
    return names - {b"whole"}


async def settled(mesh, nodes, entries):
    """Wait until the index has `entries` frames, each held by exactly its owners."""

    async def check():
        members = mesh.node.members.ready("kvstore")
        held = {node.id: await holdings(mesh, node) for node in nodes}
        names = set().union(*held.values())
        return (
            {member.id for member in members} == set(held)
            and len(names) == entries
            and all(
                {owner.id for owner in RendezvousHash(members).owners(name)}
                == {n for n in held if name in held[n]}
                for name in names
            )
        )

    await eventually(check)


async def fill(mesh, nodes, prompt, **layout):
    """Leave the prompt in the store nodes and nowhere else."""
    worker = await mesh.start("decode", **layout)
    assert await answer(worker, prompt) == 0
    await worker.stop()
    await settled(mesh, nodes, len(prompt) // 32 + bool(layout.get("num_slots")))


async def test_by_default_a_worker_makes_no_second_copy(mesh):
    worker = await mesh.start("decode", pool_tokens=256)
    assert [await answer(worker, text(250, seed)) for seed in (0, 1, 0)] == [0, 0, 0]
    assert not (await worker.status()).HasField("kv_entries")


@every_layout
async def test_what_the_pool_evicts_comes_back_from_memory_for_its_tenant_and_for_peers(mesh, layout):
    worker = await mesh.start("decode", pool_tokens=256, flags={"kv_offloading_size": 0.01}, **layout)
    assert [await answer(worker, text(250, seed)) for seed in (*range(8), 0)] == [0] * 8 + [224]
    frames = 7 + bool(layout["num_slots"])
    assert (await worker.status()).kv_hits_memory == frames
    assert await answer(worker, text(250, 1), tenant="other") == 0
    peer = await mesh.start("decode", **layout)
    assert await answer(peer, text(250, 1)) == 224
    assert ((await peer.status()).kv_hits_peers, (await worker.status()).kv_hits_memory) == (
        frames,
        2 * frames,
    )


@every_layout
async def test_a_workers_disk_outlasts_it(mesh, layout, tmp_path):
    flags = {"role": "decode", "kv_dir": tmp_path}
    for fingerprint, cached in [(b"toy", 0), (b"toy", 288), (b"other", 0)]:
        worker = await mesh.start("decode", flags=flags, fingerprint=fingerprint, **layout)
        assert await answer(worker, text(300)) == cached
        assert (await worker.status()).kv_hits_disk == (cached and 9 + bool(layout["num_slots"]))
        await worker.stop()


@every_layout
async def test_a_reply_is_found_after_a_restart_of_everything(mesh, layout, tmp_path, redis_server):
    node, (prefill, decode) = await mesh.store(kv_dir=tmp_path), await mesh.pair(**layout)
    turn = text(50) + (await split(prefill, decode, sequence(text(50), 200))).tokens + text(20, 1)
    await decode.shows(running=0, kv_saves_pending=0)
    for service in (node, prefill, decode):
        await service.stop()
    await mesh.node.redis.flushall()
    node, worker = await mesh.store(kv_dir=tmp_path), await mesh.start("decode", **layout)
    assert await answer(worker, turn) == 224
    assert (await node.status()).kv_hits_disk == (await worker.status()).kv_hits_store >= 7
    assert await answer(worker, turn, tenant="other") == 0


@pytest.mark.parametrize("slots", [0, 4])
async def test_a_node_that_dies_in_a_fetch_loses_no_hit_and_its_share_is_copied_again(
    mesh, slots, monkeypatch
):
    nodes = [await mesh.store() for _ in range(3)]
    await fill(mesh, nodes, text(2000), num_slots=slots)
    worker = await mesh.start("decode", num_slots=slots)
    fetch = kvstore.servicer.KVSourceServicer._send

    async def die_first(*arguments):
        monkeypatch.setattr(kvstore.servicer.KVSourceServicer, "_send", fetch)
        [victim] = [node for node in nodes if node.id == arguments[0]._fetcher._node.id]
        nodes.remove(victim)
        victim.task.cancel()
        await asyncio.Future()

    monkeypatch.setattr(kvstore.servicer.KVSourceServicer, "_send", die_first)
    assert await answer(worker, text(2000)) == 1984
    assert len(nodes) == 2
    await settled(mesh, nodes, 62 + bool(slots))


async def test_a_node_that_joins_gets_its_share_and_one_that_drains_gives_it_back(mesh):
    nodes = [await mesh.store(kv_replicas=1) for _ in range(2)]
    await fill(mesh, nodes, text(4001))
    received = [(await node.status()).kv_bytes_received for node in nodes]
    new = await mesh.store(kv_replicas=1)
    await settled(mesh, [*nodes, new], 125)
    assert (await new.status()).kv_bytes_received == 256 * len(await holdings(mesh, new)) > 0
    assert [(await node.status()).kv_bytes_received for node in nodes] == received
    await new.drain()
    await new.task
    await settled(mesh, nodes, 125)
    assert await answer(await mesh.start("decode"), text(4001)) == 4000


async def test_what_a_new_node_has_no_room_for_stays_where_it_is(mesh, tmp_path, caplog):
    caplog.set_level("INFO")
    await fill(mesh, [await mesh.store(kv_replicas=1)], text(4001))
    await mesh.store(kv_replicas=1, kv_dir=tmp_path, kv_disk_bytes=10 * 4096)

    async def is_balanced():
        return "10 of 125 frames have left" in caplog.text

    await eventually(is_balanced)
    assert await answer(await mesh.start("decode"), text(4001)) == 4000


async def test_each_node_is_called_once_however_long_the_prompt(mesh, monkeypatch):
    nodes, calls = [await mesh.store() for _ in range(3)], Counter()
    await fill(mesh, nodes, text(20_001), pool_tokens=1 << 15, budget=4096)
    send = kvstore.servicer.KVSourceServicer._send

    def count(holder, *arguments):
        calls[holder] += 1
        return send(holder, *arguments)

    monkeypatch.setattr("daybreak_engine.worker.kv_transfer.prefix_lookup.READ_AHEAD_AFTER_SECONDS", 60)
    worker = await mesh.start("decode", pool_tokens=1 << 15)
    monkeypatch.setattr(kvstore.servicer.KVSourceServicer, "_send", count)
    assert await answer(worker, text(20_001)) == 20_000
    hits = [(await node.status()).kv_hits_memory for node in nodes]
    assert sum(hits) == 625 and min(hits) > 150
    assert len(calls) == 3 and max(calls.values()) <= 2  # A late rebalancing may call too.


async def test_blocks_arrive_once_while_their_requests_wait_for_a_running_slot(mesh):
    node = await mesh.store()
    await fill(mesh, [node], text(300))
    worker = await mesh.start("decode", seqs=1)
    worker.runner.before_step = gate = Gate()
    busy = worker.decode(sequence(text(10, 1)))
    await gate.reached()
    waiting = asyncio.gather(answer(worker, text(300)), answer(worker, text(300)))
    await worker.shows(kv_hits_store=9)
    gate.open()
    await read(busy)
    assert await waiting == [288, 288]
    assert (await node.status()).kv_hits_memory == 9


async def test_pages_that_are_evicted_in_the_queue_come_back(mesh):
    worker = await mesh.start("decode", seqs=1, pool_tokens=256, flags={"kv_offloading_size": 0.01})
    await answer(worker, text(100))
    worker.runner.before_step = gate = Gate(at=1)
    calls = [worker.decode(sequence(text(20, 1), 2000))]
    await gate.reached()
    last = asyncio.create_task(answer(worker, text(100)))
    await worker.shows(waiting=1)
    gate.open()
    await read(calls[0])
    assert await last == 96


async def test_a_damaged_file_costs_the_rest_of_the_prompt_or_nothing_with_a_replica(mesh, tmp_path, caplog):
    nodes = [await mesh.store(kv_dir=tmp_path / name, kv_store_memory_bytes=1) for name in "ab"]
    await fill(mesh, nodes, text(300))
    for pattern in ("a/*/??/*-2", "b/*/??/*-3", "?/*/??/*-6"):
        for file in tmp_path.glob(pattern):
            file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
    assert await answer(await mesh.start("decode"), text(300)) == 6 * 32
    assert "damaged or gone" in caplog.text


async def test_a_node_that_is_stuck_holds_up_no_other(mesh, monkeypatch, caplog):
    stuck, sound = await mesh.store(kv_store_memory_bytes=1), await mesh.store()
    keep = Tiers.keep

    async def never(tiers, *arguments, **options):
        return await (
            keep(tiers, *arguments, **options) if tiers._memory_policy.budget > 1 else asyncio.Future()
        )

    monkeypatch.setattr(Tiers, "keep", never)
    monkeypatch.setattr("kvstore.placement.KEEP_SECONDS", 2)
    worker = await mesh.start("decode")
    for seed in range(8):
        await answer(worker, text(100, seed))
    assert (await sound.status()).kv_entries == 24
    assert f"{stuck.id} takes no blocks" in caplog.text


async def test_a_worker_writes_only_in_its_zone_and_avoids_what_it_is_told_to(mesh):
    near, far = await mesh.store(), await mesh.store(zone="far")
    worker = await mesh.start("decode")
    await answer(worker, text(100))
    await worker.stop()

    async def is_indexed():
        return len(await holdings(mesh, near)) == 3

    await eventually(is_indexed)
    assert [(await node.status()).kv_entries for node in (near, far)] == [3, 0]
    message = sequence(text(100))
    message.avoid.append(near.address)
    assert (await read((await mesh.start("decode")).decode(message))).cached_tokens == 0


async def test_a_flushed_index_is_filled_again(mesh):
    node = await mesh.store()
    await fill(mesh, [node], text(100))
    worker = await mesh.start("decode")
    await mesh.node.redis.flushall()
    await settled(mesh, [node], 3)
    assert await answer(worker, text(100)) == 96


async def test_embeddings_outlast_the_vision_service_for_their_tenant(mesh):
    node, vision = await mesh.store(), await mesh.start("vision")
    await encode(vision, 7)
    await settled(mesh, [node], 1)
    assert [name[0] for name in await holdings(mesh, node)] == [FrameKind.EMBEDDINGS]
    await vision.stop()
    vision, worker = await mesh.start("vision"), await mesh.start("decode")
    await encode(vision, 7)
    assert (await read(worker.decode(ask(vision, 7)))).tokens == expected_reply(
        prompt_with(7), 4, slots=False
    )
    assert (vision.runner.tiles, (await vision.status()).kv_hits_store) == (0, 1)
    await encode(vision, 7, "other")
    assert vision.runner.tiles == 4


@pytest.mark.parametrize("seed", range(4))
async def test_any_traffic_over_small_tiers_and_changing_nodes_gives_the_undisturbed_tokens(
    mesh, seed, tmp_path
):
    rng, slots = random.Random(seed), seed % 2 * 3

    def store(name):
        return mesh.store(kv_dir=tmp_path / name, kv_disk_bytes=25 * 4096, kv_store_memory_bytes=8 * 4096)

    nodes = [await store(name) for name in "ab"]
    options = {"num_slots": slots, "pool_tokens": 512, "seqs": 2, "flags": {"kv_offloading_size": 4e-5}}
    workers = [await mesh.start("decode", page_tokens=size, **options) for size in (32, 128)]

    async def client(number):
        prompt = text(100, number % 3) + text(40, number)
        for turn in range(4):
            prompt, count = prompt + text(9, turn), rng.randint(1, 60)
            call = rng.choice(workers).decode(sequence(prompt, count, priority=rng.randrange(2)))
            if rng.random() < 0.2:
                await asyncio.sleep(rng.uniform(0.002, 0.03))
                call.cancel()
            else:
                tokens = (await read(call)).tokens
                assert tokens == expected_reply(prompt, count, slots=slots)
                prompt = prompt + tokens

    async def churn():
        await store("c")
        await nodes[0].stop()
        await store("a")

    async with asyncio.timeout(60):
        await asyncio.gather(churn(), *map(client, range(8)))
    for worker in workers:
        await worker.shows(kv_saves_pending=0)
