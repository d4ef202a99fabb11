import numpy as np
import pytest

import kvstore.index
from daybreak_engine.worker.kv_transfer.receiver import KVReceiver
from kvstore.frame import FrameKind
from kvstore.keys import KeyChain
from testkit.mesh.in_process import Gate, read, sequence, split, text
from testkit.toy_runner import expected_reply
from tests.daybreak_engine.worker.conftest import every_layout


def last_kind(layout):
    return FrameKind.STATE_CHECKPOINT if layout["num_slots"] else FrameKind.BLOCK


@every_layout
async def test_a_worker_that_joins_later_hits_anothers_blocks_even_during_its_step(mesh, layout):
    first = await mesh.start("prefill", **layout)
    cold = await read(first.prefill(sequence(text(1000), 1)))
    await mesh.published(first, text(1000), last_kind(layout))
    first.runner.before_step = gate = Gate()
    busy = first.prefill(sequence(text(10, 1), 1))
    await gate.reached()

    second = await mesh.start("prefill", **layout | {"page_tokens": 160 - layout["page_tokens"]})
    warm = await read(second.prefill(sequence(text(1000), 1)))
    assert cold.tokens == warm.tokens == expected_reply(text(1000), 1, slots=layout["num_slots"])
    status = await second.status()
    assert (warm.cached_tokens, status.cached_tokens, status.prefilled_tokens) == (992, 992, 8)
    assert (await read(second.prefill(sequence(text(1000), 1, tenant="other")))).cached_tokens == 0
    gate.open()
    await read(busy)


@every_layout
async def test_the_next_turn_hits_the_reply_that_decode_made(mesh, layout):
    prefill, decode = await mesh.pair(**layout)
    turn = text(50) + (await split(prefill, decode, sequence(text(50), 200))).tokens
    await mesh.published(decode, turn, last_kind(layout))
    received = (await decode.status()).kv_bytes_received
    turn += text(20, 1)
    reply = await split(prefill, decode, sequence(turn))
    assert (reply.tokens, reply.cached_tokens) == (expected_reply(turn, 4, slots=layout["num_slots"]), 224)
    assert (await decode.status()).kv_bytes_received - received == 8 * (
        270 - 224
    ) + decode.runner.state_checkpoint_bytes


@every_layout
@pytest.mark.parametrize("is_connected", [True, False])
async def test_the_index_names_blocks_that_are_gone(mesh, layout, is_connected, monkeypatch):
    if not is_connected:  # As in a worker whose ranks do the fetching.
        monkeypatch.setattr(KVReceiver, "_is_unreachable", lambda *_: True)
    first = await mesh.start("prefill", **layout)
    await read(first.prefill(sequence(text(300)[:70], 1)))
    await mesh.published(first, text(300)[:70])
    chain = KeyChain(b"toy", "t")
    chain.extend(np.array(text(300), np.int32))
    claims = [bytes([kind]) + key for kind in FrameKind for key in chain.keys]
    await mesh.node.redis.sadd(f"{mesh.node.key_prefix}blocks:{first.id}", *claims)
    second = await mesh.start("prefill", **layout)
    reply = await read(second.prefill(sequence(text(300), 1)))
    assert reply.tokens == expected_reply(text(300), 1, slots=layout["num_slots"])
    assert reply.cached_tokens == 64


async def test_a_dead_source_is_not_asked(mesh, caplog):
    first = await mesh.start("prefill")
    await read(first.prefill(sequence(text(100), 1)))
    await mesh.published(first, text(100))
    await first.stop()
    second = await mesh.start("prefill")
    assert (await read(second.prefill(sequence(text(100), 1)))).cached_tokens == 0
    assert "failed" not in caplog.text


async def test_the_kv_transfer_works_without_redis_and_the_index_returns(mesh, redis_server, monkeypatch):
    monkeypatch.setattr(kvstore.index, "REFRESH_SECONDS", 0.05)
    prefill, decode = await mesh.pair()
    redis_server.stop()
    assert (await split(prefill, decode, sequence(text(100)))).tokens == expected_reply(
        text(100), 4, slots=False
    )
    assert (await decode.status()).prefilled_tokens == 0
    redis_server.start()
    await mesh.published(prefill, text(100))


@pytest.mark.long
async def test_a_million_tokens_are_transferred_and_fetched(mesh):
    sizes = {"pool_tokens": 1 << 20, "budget": 4096}
    prefill, decode = await mesh.pair(**sizes)
    prompt = text((1 << 20) - 2)
    expected = expected_reply(prompt, 2, slots=False)
    assert (await split(prefill, decode, sequence(prompt, 2))).tokens == expected
    assert (await decode.status()).prefilled_tokens == 0
    await mesh.published(prefill, prompt)
    late = await mesh.start("decode", **sizes)
    reply = await read(late.decode(sequence(prompt, 2)))
    assert (reply.tokens, reply.cached_tokens) == (expected, (1 << 20) - 32)
