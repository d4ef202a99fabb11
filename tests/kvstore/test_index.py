import asyncio
import random

import pytest

import daybreak_core.mesh.node
import kvstore.index
import kvstore.lookup
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import join
from daybreak_core.settings import Settings
from kvstore.frame import FrameKind
from kvstore.index import BlockIndex
from kvstore.lookup import IndexLookup, PrefixHits
from testkit.mesh.in_process import eventually

KEYS = [random.Random(n).randbytes(32) for n in range(32768)]


@pytest.fixture
async def node(redis_url, monkeypatch):
    monkeypatch.setattr(daybreak_core.mesh.node, "REDIS_TIMEOUT_SECONDS", 5)
    async with join(Settings(redis=redis_url), "gateway") as node:
        yield node


@pytest.fixture
async def publish(node, monkeypatch):
    monkeypatch.setattr(kvstore.index, "REFRESH_SECONDS", 0.05)
    tasks = []

    async def publish(member_id, blocks, state_checkpoints=()):
        contents = [FrameKind.BLOCK.of(key) for key in blocks] + [
            FrameKind.STATE_CHECKPOINT.of(KEYS[n - 1]) for n in state_checkpoints
        ]
        index = BlockIndex(node.redis, node.key_prefix, member_id, lambda: contents)
        tasks.append(asyncio.create_task(index.run()))
        await listed(node, member_id, len(contents))
        return index

    yield publish
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def listed(node, member_id, entries):
    async def check():
        return await node.redis.scard(f"{node.key_prefix}blocks:{member_id}") == entries + 1

    await eventually(check)


def members(*names):
    return [Member(name, "kvstore" if name.startswith("store") else "decode", 0, "") for name in names]


async def find(node, keys, *names, with_state_checkpoint=False):
    return await IndexLookup(node).prefixes(
        keys, members(*names), with_state_checkpoint=with_state_checkpoint
    )


async def test_each_named_worker_has_its_prefix(publish, node):
    await publish("a", KEYS[:5], state_checkpoints=[2, 5])
    await publish("b", KEYS[:32000], state_checkpoints=[3])
    await publish("dead", KEYS, state_checkpoints=[32768])
    assert await find(node, KEYS, "a", "b") == PrefixHits({"a": 5, "b": 32000})
    assert await find(node, KEYS, "b", "a", with_state_checkpoint=True) == PrefixHits({"a": 5, "b": 3})
    assert await find(node, KEYS[:4], "a", "b", with_state_checkpoint=True) == PrefixHits({"a": 2, "b": 3})
    assert await find(node, KEYS[5:], "a") == PrefixHits()
    assert await find(node, KEYS[3:], "b", with_state_checkpoint=True) == PrefixHits()


async def test_store_nodes_count_as_one(publish, node):
    await publish("store1", KEYS[:5000:2], state_checkpoints=[7])
    await publish("store2", KEYS[1:5000:2] + KEYS[:1], state_checkpoints=[9])
    assert await find(node, KEYS, "store1", "a", "store2") == PrefixHits({}, 5000)
    assert await find(node, KEYS, "store1", "store2", with_state_checkpoint=True) == PrefixHits({}, 9)
    one, two = stores = members("store1", "store2")
    holders = await IndexLookup(node).holders([FrameKind.BLOCK.of(key) for key in KEYS[:5001]], stores)
    assert holders == [stores, [two], *[[one], [two]] * 2499, []]


@pytest.mark.parametrize("probes", [1000, -220])
async def test_answers_are_exact_and_the_best_is_among_them(publish, node, probes, monkeypatch):
    monkeypatch.setattr(kvstore.lookup, "EXACT_PROBES", probes)
    rng = random.Random(probes)
    lengths = {f"w{n}": rng.choice([20, 20, rng.randint(1, 250)]) for n in range(20)}
    state_checkpoints = {name: max(1, length - rng.randrange(4)) for name, length in lengths.items()}
    for name, length in lengths.items():
        await publish(name, KEYS[:length], [state_checkpoints[name]])
    for with_state_checkpoint, expected in ((False, lengths), (True, state_checkpoints)):
        found = await find(node, KEYS[:250], *lengths, with_state_checkpoint=with_state_checkpoint)
        assert found.workers.items() <= expected.items()
        assert found.longest == max(expected.values())
        assert (found.workers == expected) == (probes == 1000)


async def test_changes_are_published_and_the_set_expires(publish, node):
    index = await publish("a", KEYS[:5])
    index.record(FrameKind.BLOCK.of(KEYS[4]), False)
    await listed(node, "a", 4)
    assert await find(node, KEYS, "a") == PrefixHits({"a": 4})
    assert 0 < await node.redis.ttl(f"{node.key_prefix}blocks:a") <= kvstore.index.LIFETIME_SECONDS


async def test_a_lost_set_is_rebuilt(publish, node):
    await publish("a", KEYS[:5000])
    await node.redis.flushall()
    await listed(node, "a", 5000)


async def test_without_redis_all_is_a_miss_until_it_returns(publish, node, redis_server):
    await publish("a", KEYS[:5])
    redis_server.stop()
    assert await find(node, KEYS, "a") == PrefixHits()
    redis_server.start()

    async def hits():
        return (await find(node, KEYS, "a")).longest == 5

    await eventually(hits)
