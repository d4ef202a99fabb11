import asyncio
import random

import pytest

import kvstore.index
from kvstore.frame import Kind
from kvstore.index import BlockIndex, Hit
from mesh.redis_client import connect
from tests.worker.conftest import eventually

KEYS = [random.Random(n).randbytes(32) for n in range(32768)]


@pytest.fixture
async def redis(redis_url):
    async with await connect(redis_url) as client:
        yield client


@pytest.fixture
async def publish(redis, monkeypatch):
    monkeypatch.setattr(kvstore.index, "REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(kvstore.index, "LOOKUP_SECONDS", 5)
    tasks = []

    async def publish(holder, blocks, snapshots=()):
        contents = [(Kind.BLOCK, key) for key in KEYS[:blocks]] + [
            (Kind.SNAPSHOT, KEYS[n - 1]) for n in snapshots
        ]
        index = BlockIndex(redis, "test:", holder, lambda: contents)
        tasks.append(asyncio.create_task(index.run()))
        await listed(redis, holder, len(contents))
        return index

    yield publish
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def listed(redis, holder, entries):
    async def check():
        return await redis.scard(f"test:blocks:{holder}") == entries + 1

    await eventually(check)


async def test_the_longest_prefix_among_the_named_holders_wins(publish):
    index = await publish("a", 5, snapshots=[2, 5])
    await publish("b", 32000, snapshots=[3])
    await publish("dead", 32768, snapshots=[32768])
    assert await index.find(KEYS, ["a", "b"], with_snapshot=False) == Hit("b", 32000)
    assert await index.find(KEYS, ["b", "a"], with_snapshot=True) == Hit("a", 5)
    assert await index.find(KEYS[:4], ["a", "b"], with_snapshot=True) == Hit("b", 3)
    assert await index.find(KEYS[5:], ["a"], with_snapshot=False) is None
    assert await index.find(KEYS[3:], ["b"], with_snapshot=True) is None


async def test_changes_are_published_and_the_set_expires(publish, redis):
    index = await publish("a", 5)
    index.note(Kind.BLOCK, KEYS[4], False)
    await listed(redis, "a", 4)
    assert await index.find(KEYS, ["a"], with_snapshot=False) == Hit("a", 4)
    assert 0 < await redis.ttl("test:blocks:a") <= kvstore.index.LIFETIME_SECONDS


async def test_a_lost_set_is_rebuilt(publish, redis):
    await publish("a", 5000)
    await redis.flushall()
    await listed(redis, "a", 5000)


async def test_without_redis_all_is_a_miss_until_it_returns(publish, redis_server):
    index = await publish("a", 5)
    redis_server.stop()
    assert await index.find(KEYS, ["a"], with_snapshot=False) is None
    redis_server.start()
    await eventually(lambda: index.find(KEYS, ["a"], with_snapshot=False))
