import asyncio
import math
import random
import threading
from types import SimpleNamespace

import grpc
import pytest

import daybreak_engine.worker.kv_transfer.sender
from daybreak_engine.scheduler.kv_transfers import KVTransfers
from daybreak_engine.worker.kv_transfer.prefix_lookup import PrefixFetcher
from kvstore.frame import FrameHeader, FrameKind
from testkit.mesh.in_process import Gate, read, sequence, split, split_after_prefill, text
from testkit.toy_kv import lose_writes
from testkit.toy_runner import expected_prompt_logprobs, expected_reply
from tests.daybreak_engine.worker.conftest import every_layout


@every_layout
async def test_decode_computes_no_prompt_position(mesh, layout):
    prefill, decode = await mesh.pair(**layout)
    lengths = (1, 31, 32, 128, 1000)
    for length in lengths:
        prompt = text(length, length)
        reply = await split(prefill, decode, sequence(prompt, 40, logprobs=1))
        assert reply.tokens == expected_reply(prompt, 40, slots=layout["num_slots"])
        assert reply.logprobs == [-token for token in reply.tokens]
        assert (reply.finish_reason, reply.cached_tokens) == ("length", 0)
    sender, receiver = await prefill.status(), await decode.status()
    assert (sender.prefilled_tokens, sender.decoded_tokens) == (sum(lengths), 0)
    assert (receiver.prefilled_tokens, receiver.decoded_tokens, receiver.cached_tokens) == (0, 5 * 39, 0)
    state_bytes = 8 * sum(lengths) + 5 * decode.runner.state_checkpoint_bytes
    assert sender.kv_bytes_sent == receiver.kv_bytes_received == state_bytes
    assert dict(receiver.kv_bytes_from) == {sender.address: state_bytes}


@pytest.mark.parametrize("kind", [FrameKind.BLOCK, FrameKind.STATE_CHECKPOINT])
async def test_state_that_is_left_out_would_be_noticed(mesh, kind):
    prefill, decode = await mesh.pair(num_slots=4)
    lose_writes(decode.runner.kv, kind)
    assert (await split(prefill, decode, sequence(text(70)))).tokens != expected_reply(
        text(70), 4, slots=True
    )


@every_layout
async def test_choices_share_both_the_work_and_the_transfer(mesh, layout):
    prefill, decode = await mesh.pair(**layout)
    replies = await asyncio.gather(*(split(prefill, decode, sequence(text(300), seed=n)) for n in range(3)))
    for seed, reply in enumerate(replies):
        assert reply.tokens == expected_reply(text(300), 4, slots=layout["num_slots"], seed=seed)
    assert (await prefill.status()).prefilled_tokens == 300 + 2 * 12
    assert (await decode.status()).kv_bytes_received == 8 * 324 + 3 * decode.runner.state_checkpoint_bytes


async def test_blocks_and_the_tail_do_not_wait_for_prefills_next_step(mesh):
    prefill, decode = await mesh.pair(num_slots=6)
    prefill.runner.before_step = gate = Gate(at=1)
    message = sequence(text(200))
    running = asyncio.create_task(split(prefill, decode, message))
    await decode.shows(kv_bytes_received=8 * 64)
    gate.open()
    await running

    message = sequence(text(50, 1))
    held = prefill.prefill(message)
    while not (await held.read()).update.token_ids:
        pass
    prefill.runner.before_step = gate = Gate()
    other = prefill.prefill(sequence(text(50, 2), 1))
    await gate.reached()
    assert (await read(decode.decode(message, prefill))).tokens == expected_reply(text(50, 1), 4, slots=True)
    assert (await decode.status()).prefilled_tokens == 0
    gate.open()
    await read(other)


async def test_frames_larger_than_a_grpc_message(mesh):
    prefill, decode = await mesh.pair(width=20_000, pool_tokens=128, num_slots=2)
    assert prefill.runner.block_bytes > 4 << 20
    assert (await split(prefill, decode, sequence(text(90)))).tokens == expected_reply(
        text(90), 4, slots=True
    )
    assert (await decode.status()).prefilled_tokens == 0


def watch_writes(runner, before=lambda: None):
    """Make the toy's KV cache slow, like a device's. Return a list of each write's thread and frame count."""
    writes, write = [], runner.kv.write

    def watched(places, payloads):
        before()
        write(places, payloads)
        writes.append((threading.current_thread().name.partition("_")[0], len(places)))

    runner.kv.is_host_memory, runner.kv.write = False, watched
    return writes


async def test_blocks_are_written_in_batches_beside_a_step_and_committed_together(mesh, monkeypatch):
    commits, commit = [], KVTransfers.commit_blocks
    monkeypatch.setattr(KVTransfers, "commit_blocks", lambda *call: commits.append(call[2]) or commit(*call))
    prefill, decode = await mesh.pair(budget=4096, width=1024)  # A batch is 32 blocks.
    prefill.runner.before_step = computing = Gate()
    writes, message = watch_writes(decode.runner), sequence(text(3210))
    calls = prefill.prefill(message), decode.decode(message, prefill)
    await decode.shows(kv_blocks_held=101)
    decode.runner.before_step = stepping = Gate()
    other = decode.decode(sequence(text(5, 1)))
    await stepping.reached()
    computing.open()
    await read(
        calls[0]
    )  # This ends when decode has released the transfer, while its engine is still blocked.
    assert writes == [("kv", 32)] * 3 + [("kv", 4), ("kv", 1)]  # The last is the tail.
    stepping.open()
    assert (await read(calls[1])).tokens == expected_reply(text(3210), 4, slots=False)
    assert set(commits) == {100}
    await read(other)


@pytest.mark.parametrize("slots", [0, 2])
async def test_a_write_that_outlasts_its_request_harms_no_other(mesh, slots):
    prefill, decode = await mesh.pair(pool_tokens=128, num_slots=slots, budget=128)
    watch_writes(decode.runner, writing := Gate())
    message = sequence(text(100))
    calls = prefill.prefill(message), decode.decode(message, prefill)
    await writing.reached()
    for call in calls:
        call.cancel()
    await decode.shows(running=0, waiting=0, kv_blocks_held=4)
    later = asyncio.create_task(read(decode.decode(sequence(text(90, 1), 30))))
    await decode.shows(waiting=1)
    await asyncio.sleep(0.05)
    assert not decode.runner.steps
    writing.open()
    assert (await later).tokens == expected_reply(text(90, 1), 30, slots=slots)


async def test_a_write_waits_for_the_steps_that_were_started_before_its_pages_were_reserved(mesh):
    prefill, decode = await mesh.pair()
    writes, step_in_flight = watch_writes(decode.runner), Gate()
    decode.runner.kv._record_event = lambda: SimpleNamespace(synchronize=step_in_flight)
    reply = asyncio.create_task(split(prefill, decode, sequence(text(50))))
    await step_in_flight.reached()
    assert not writes
    step_in_flight.open()
    assert (await reply).tokens == expected_reply(text(50), 4, slots=False)
    assert writes and (await decode.status()).prefilled_tokens == 0


async def test_blocks_that_are_replaced_while_they_are_read_are_not_sent(mesh):
    holder, other = [await mesh.start("decode", pool_tokens=128) for _ in range(2)]
    await read(holder.decode(sequence(text(100))))
    await mesh.published(holder, text(100))
    reading, copy = Gate(), holder.runner.kv.read
    holder.runner.kv.is_host_memory, holder.runner.kv.read = False, lambda places: reading() or copy(places)
    reply = asyncio.create_task(read(other.decode(sequence(text(100)))))
    await reading.reached()
    await read(holder.decode(sequence(text(50, 1))))  # This evicts the third block, and keeps the first two.
    reading.open()
    assert ((await reply).tokens, (await reply).cached_tokens) == (
        expected_reply(text(100), 4, slots=False),
        64,
    )
    assert (await holder.status()).kv_bytes_sent == 8 * 64


@pytest.mark.parametrize("side", ["read", "write"])
async def test_a_copy_that_raises_costs_a_recompute(mesh, side):
    prefill, decode = await mesh.pair()
    kv = (prefill if side == "read" else decode).runner.kv
    kv.is_host_memory = False
    setattr(kv, side, lambda *_: 1 / 0)
    assert (await split(prefill, decode, sequence(text(100)))).tokens == expected_reply(
        text(100), 4, slots=False
    )
    assert (await decode.status()).prefilled_tokens == 100


async def test_small_transfers_make_no_call_of_their_own(mesh, calls):
    prefill, decode = await mesh.pair(num_slots=8)
    replies = await asyncio.gather(*(split(prefill, decode, sequence(text(20, n))) for n in range(6)))
    assert [reply.tokens for reply in replies] == [
        expected_reply(text(20, n), 4, slots=True) for n in range(6)
    ]
    assert (calls, (await decode.status()).prefilled_tokens) == ({"Watch": 1}, 0)


@pytest.mark.parametrize(
    ("cached_on", "length", "width", "fetches", "sent_tokens"),
    [
        ((), 100, 1, 0, 100),
        ((), 96, 1, 0, 96),  # There is no partial block.
        ((), 100, 1000, 1, 100),  # Only the tail is small.
        (("prefill",), 100, 1, 1, 100),
        (("prefill", "decode"), 100, 1, 0, 36),
        (("decode",), 100, 1, 0, 100),
    ],
)
async def test_small_new_blocks_come_with_the_report(
    mesh, calls, monkeypatch, cached_on, length, width, fetches, sent_tokens
):
    prefill, decode = await mesh.pair(width=width, pool_tokens=512)

    async def nothing(*_):
        return None

    monkeypatch.setattr(PrefixFetcher, "find", nothing)  # Neither worker takes the other's cached prefix.
    for role in cached_on:
        start = prefill.prefill if role == "prefill" else decode.decode
        await read(start(sequence(text(length)[:65], 1)))
    computed, writes = (await decode.status()).prefilled_tokens, watch_writes(decode.runner)
    reply = await split_after_prefill(prefill, decode, sequence(text(length)))
    assert reply.tokens == expected_reply(text(length), 4, slots=False)
    status = await decode.status()
    assert (calls["Fetch"], status.prefilled_tokens) == (fetches, computed)
    assert status.kv_bytes_received == (await prefill.status()).kv_bytes_sent == 8 * width * sent_tokens
    assert sum(frames for _, frames in writes) == math.ceil(length / 32) - 2 * ("decode" in cached_on)


async def test_a_fetch_that_outlasts_the_lease_renews_it(mesh, monkeypatch):
    monkeypatch.setattr(daybreak_engine.worker.kv_transfer.sender, "LEASE_SECONDS", 1)
    monkeypatch.setattr("daybreak_engine.worker.kv_transfer.watcher.RENEW_SECONDS", 0.05)
    prefill, decode = await mesh.pair()
    reading, copy = Gate(), prefill.runner.kv.read
    prefill.runner.kv.is_host_memory, prefill.runner.kv.read = False, lambda places: reading() or copy(places)
    reply = asyncio.create_task(split(prefill, decode, sequence(text(20))))
    await reading.reached()
    await asyncio.sleep(1.2)
    reading.open()
    assert (await reply).tokens == expected_reply(text(20), 4, slots=False)
    assert (await decode.status()).prefilled_tokens == 0


async def test_a_reply_that_ends_on_prefill(mesh):
    prefill, decode = await mesh.pair()
    message = sequence([5, 7], 9, stop_token_ids=[19])
    for reply in (await read(prefill.prefill(message)), await read(decode.decode(message, prefill))):
        assert (reply.tokens, reply.finish_reason) == ([19], "stop")
    assert not decode.runner.steps


async def test_prompt_logprobs_skip_every_cache_and_travel_with_the_kv_transfer(mesh):
    prefill, decode = await mesh.pair()
    await split(prefill, decode, sequence(text(200)))
    reply = await split(prefill, decode, sequence(text(200), prompt_logprobs=0))
    assert (reply.prompt_logprobs, reply.cached_tokens) == (expected_prompt_logprobs(text(200)), 0)


async def test_a_reply_is_continued_from_its_tokens(mesh):
    prefill, decode = await mesh.pair(num_slots=4)
    whole = expected_reply(text(60), 20, slots=True)
    message = sequence(text(60), 20)
    message.token_ids.extend(whole[:7])
    first = prefill.prefill(message)
    updates = [response.update async for response in decode.decode(message, prefill)]
    first.cancel()
    assert (updates[0].offset, [token for update in updates for token in update.token_ids]) == (7, whole[7:])


@every_layout
@pytest.mark.parametrize(("frame", "width"), [(0, 1), (3, 1), (-1, 1), (4, 2000)])
async def test_damage_costs_a_recompute_and_does_not_exclude_the_sender(
    mesh, layout, frame, width, monkeypatch, caplog
):
    """The prompt has four full blocks and a partial one. The last frame may be its recurrent state.

    A narrow tail comes with the sender's report, and a wide one is fetched.
    """
    encode, sent = FrameHeader.encode, {}

    def damage(header, payload):
        is_damaged = sent.setdefault(header.name, len(sent)) == frame % (5 + bool(layout["num_slots"]))
        return encode(header, bytes([payload[0] ^ 1]) + payload[1:] if is_damaged else payload)

    prefill, decode = await mesh.pair(width=width, pool_tokens=512, **layout)
    with monkeypatch.context() as patch:
        patch.setattr(FrameHeader, "encode", damage)
        reply = await split(prefill, decode, sequence(text(150)))
    assert (reply.tokens, reply.cached_tokens) == (expected_reply(text(150), 4, slots=layout["num_slots"]), 0)
    assert "The rest is computed here" in caplog.text
    recomputed = (await decode.status()).prefilled_tokens
    assert recomputed > 0
    await split(prefill, decode, sequence(text(150, 1)))
    assert (await decode.status()).prefilled_tokens == recomputed


async def test_prefill_dies_half_way(mesh):
    prefill, decode = await mesh.pair()
    prefill.runner.before_step = gate = Gate(at=2)
    message = sequence(text(300))
    lost, kept = prefill.prefill(message), decode.decode(message, prefill)
    await decode.shows(kv_bytes_received=8 * 128)
    stopping = asyncio.create_task(prefill.stop())
    assert (await read(kept)).tokens == expected_reply(text(300), 4, slots=False)
    assert (await decode.status()).prefilled_tokens == 300 - 128
    gate.open()
    await stopping
    with pytest.raises(grpc.aio.AioRpcError):
        await read(lost)


async def test_a_lease_ends_by_itself_and_a_late_decode_uses_the_cache(mesh, monkeypatch):
    monkeypatch.setattr(daybreak_engine.worker.kv_transfer.sender, "LEASE_SECONDS", 0.05)
    prefill, decode = await mesh.pair()
    message = sequence(text(100))
    await read(prefill.prefill(message))
    await prefill.idle()
    await mesh.published(prefill, text(100))
    assert (await read(decode.decode(message, prefill))).tokens == expected_reply(text(100), 4, slots=False)
    assert (await decode.status()).prefilled_tokens == 4


async def test_a_transfer_that_never_comes(mesh, monkeypatch):
    monkeypatch.setattr(daybreak_engine.worker.kv_transfer.sender, "ARRIVAL_TIMEOUT_SECONDS", 0.05)
    prefill, decode = await mesh.pair()
    assert (await read(decode.decode(sequence([5, 7], 2), prefill))).tokens == [19, 76]


async def test_other_weights_exchange_nothing_and_say_why(mesh, caplog):
    prefill, decode = await mesh.start("prefill"), await mesh.start("decode", fingerprint=b"other")
    assert (await split(prefill, decode, sequence(text(100)))).tokens == expected_reply(
        text(100), 4, slots=False
    )
    status = await decode.status()
    assert (status.prefilled_tokens, status.kv_bytes_received) == (100, 0)
    assert "fingerprints differ" in caplog.text


async def test_the_client_leaves_while_queued_in_transfer_held_and_decoding(mesh):
    prefill, decode = await mesh.pair(seqs=1, pool_tokens=1 << 20)
    prefill.runner.before_step = gate = Gate(at=1)
    moving, queued = sequence(text(300)), sequence(text(300, 1))
    calls = [prefill.prefill(moving), decode.decode(moving, prefill)]
    await decode.shows(kv_bytes_received=8 * 64)
    calls += [prefill.prefill(queued), decode.decode(queued, prefill)]
    await prefill.shows(waiting=1)
    for call in calls:
        call.cancel()
    await prefill.shows(waiting=0, running=0)
    gate.open()
    await prefill.idle()
    assert (await prefill.status()).prefilled_tokens == 128

    for service, call in [(prefill, prefill.prefill), (decode, decode.decode)]:
        stream = call(sequence(text(40, 2), 1 << 19))
        await stream.read()
        assert (await service.status()).kv_blocks_held > 0
        stream.cancel()
        await service.idle()


async def test_full_workers_that_see_requests_in_opposite_orders_do_not_wait_for_each_other(mesh):
    prefill, decode = await mesh.pair(pool_tokens=128)
    first, second = sequence(text(100)), sequence(text(100, 1))
    calls = [decode.decode(second, prefill), prefill.prefill(first)]
    await prefill.shows(prefilled_tokens=100)
    calls += [prefill.prefill(second), decode.decode(first, prefill)]
    async with asyncio.timeout(10):
        await asyncio.gather(*map(read, calls))
    assert (await decode.status()).prefilled_tokens == 0


async def test_an_urgent_prompt_that_preempts_a_kv_transfer_finds_room_on_decode_too(mesh):
    prefill, decode = await mesh.pair(pool_tokens=320, budget=32)
    prefill.runner.before_step = gate = Gate(at=2)
    usual = asyncio.create_task(split(prefill, decode, sequence(text(200))))
    await gate.reached()
    await decode.shows(kv_blocks_held=7)
    urgent = asyncio.create_task(split(prefill, decode, sequence(text(200, 1), priority=-1)))
    await prefill.shows(waiting=1)
    await asyncio.sleep(0.6)  # Its look-up ends, and it joins the engine's queue.
    gate.open()
    async with asyncio.timeout(10):
        replies = [reply.tokens for reply in await asyncio.gather(usual, urgent)]
    assert replies == [expected_reply(text(200, seed), 4, slots=False) for seed in (0, 1)]
    assert ((await prefill.status()).preemptions, (await decode.status()).prefilled_tokens) == (1, 0)


async def test_rejections_name_the_cause(mesh):
    decode = await mesh.start("decode", pool_tokens=128)
    for prompt, cause in [
        (text(129), "only 128.*--kv-cache-memory-bytes"),
        ([-1], "0 to 251"),
        ([], "from 1"),
    ]:
        with pytest.raises(grpc.aio.AioRpcError, match=cause) as caught:
            await read(decode.decode(sequence(prompt)))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(("length", "count"), [(100, 29), (128, 1)])
async def test_a_reply_that_outgrows_the_pool_ends_with_length(mesh, length, count):
    prefill, decode = await mesh.pair(pool_tokens=128)
    reply = await split(prefill, decode, sequence(text(length), 500))
    assert (reply.tokens, reply.finish_reason) == (expected_reply(text(length), count, slots=False), "length")


@pytest.mark.parametrize("seed", range(8))
async def test_any_traffic_gives_the_undisturbed_tokens(mesh, seed):
    rng = random.Random(seed)
    slots = rng.choice([0, 2, 6])
    p1, p2, d1, d2 = [
        await mesh.start(
            role,
            num_slots=slots,
            page_tokens=rng.choice([32, 128]),
            pool_tokens=rng.choice([384, 512, 2048]),
            seqs=rng.choice([2, 8]),
            budget=rng.choice([17, 64, 512]),
        )
        for role in ("prefill", "prefill", "decode", "decode")
    ]

    async def client(number):
        rng = random.Random(f"{seed} {number}")
        prompt = text(150, rng.randrange(2))[: rng.randint(1, 150)]
        for turn in range(3):
            prompt = prompt + text(rng.choice([0, 9]), turn)
            count = rng.randint(1, 60)
            message = sequence(prompt, count, seed=number % 3, priority=rng.randrange(2))
            prefill, decode = rng.choice([p1, p2, None]), rng.choice([d1, d2])
            calls = [decode.decode(message, prefill)] + ([prefill.prefill(message)] if prefill else [])
            if rng.random() < 0.2:
                await asyncio.sleep(rng.uniform(0.002, 0.02))
                calls[0].cancel()
            else:
                tokens = (await read(calls[0])).tokens
                assert tokens == expected_reply(prompt, count, slots=slots, seed=number % 3)
                prompt = prompt + tokens
            calls[-1].cancel()

    async with asyncio.timeout(30):
        await asyncio.gather(*map(client, range(10)))
