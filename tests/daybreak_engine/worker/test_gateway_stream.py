"""Tests the one stream between a gateway and a worker, with a real worker and the gateway's real client."""

import asyncio
import contextlib
import random
import time

import grpc
import pytest
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, TraceState, get_current_span

from daybreak.errors import ERROR_CODE_KEY, SHUTTING_DOWN
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak.v1.worker_stream_pb2 import GatewayMessage, ParentSpan, SequenceStart
from daybreak_core.mesh.flow_control import MAX_UNACKNOWLEDGED_OUTPUTS
from daybreak_core.mesh.node import DRAIN_GRACE_SECONDS
from daybreak_core.mesh.outbox import MAX_BATCH_BYTES
from daybreak_core.mesh.rpc import Channels
from daybreak_core.settings import Settings
from daybreak_core.telemetry.parent_span import write_parent_span
from daybreak_engine.worker import gateway_stream, messages
from daybreak_engine.worker.gateway_stream import GatewayStreams
from daybreak_engine.worker.shared_inputs import RequestReader
from gateway.routing.worker_stream import WorkerStream
from testkit.mesh.calls import SequenceReader
from testkit.mesh.in_process import Gate, read, sequence, text
from testkit.mesh.proxy import TcpProxy
from testkit.toy_runner import expected_prompt_logprobs, expected_reply

ENDLESS = 1 << 19


async def status_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await read(call)
    return caught.value.code()


@contextlib.asynccontextmanager
async def serving(handler):
    """Yield a channel to a bare server that runs each sequence with `handler`, and the server's streams."""
    streams, server = GatewayStreams(lambda message: None), grpc.aio.server()

    async def decode(_, context):
        await streams.serve(context, handler)

    method = grpc.stream_stream_rpc_method_handler(
        decode, GatewayMessage.FromString, lambda message: message.SerializeToString()
    )
    server.add_registered_method_handlers("daybreak.v1.Decode", {"Decode": method})
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel, streams
    finally:
        await server.stop(None)


async def test_a_step_is_one_message_for_all_sequences_and_is_not_held_back(mesh):
    """Each step waits until the one before has arrived, so a worker that held one back would hang."""
    decode = await mesh.start("decode", seqs=32, budget=4096)
    decode.runner.before_step = gate = Gate()
    call = DecodeStub(decode.channel).Decode()
    await call.write(GatewayMessage(starts=[SequenceStart(number=99, sequence=sequence([1], 1))]))
    await gate.reached()
    starts = [SequenceStart(number=n, sequence=sequence(text(9, n), 6)) for n in range(32)]
    await call.write(GatewayMessage(starts=starts))
    await decode.shows(waiting=32)

    turns = asyncio.Semaphore(0)
    loop = asyncio.get_running_loop()
    decode.runner.before_step = lambda _: asyncio.run_coroutine_threadsafe(turns.acquire(), loop).result(10)
    gate.open()
    replies, shapes = {n: [] for n in (99, *range(32))}, []
    for _ in range(7):
        [batch] = (await asyncio.wait_for(call.read(), 10)).batches
        for number, token_id in zip(batch.numbers, batch.token_ids, strict=True):
            replies[number].append(token_id)
        for event in batch.events:
            replies[event.number] += event.update.token_ids
        shapes.append((len(batch.numbers), len(batch.events)))
        turns.release()
    assert shapes == [(0, 1), (0, 32), *[(32, 0)] * 4, (0, 32)]
    assert [replies[n] for n in range(32)] == [expected_reply(text(9, n), 6, slots=False) for n in range(32)]
    call.cancel()


async def test_a_sequence_that_fails_in_any_way_harms_no_other(mesh, monkeypatch, caplog):
    class BrokenReader(SequenceReader):
        def on_token(self, token_id):
            raise ZeroDivisionError

    async def read_or_time_out(self, message, *, read=RequestReader.read, **options):
        if message.tenant == "unlucky":
            raise TimeoutError("not a drain")
        return await read(self, message, **options)

    monkeypatch.setattr(RequestReader, "read", read_or_time_out)
    decode = await mesh.start("decode", pool_tokens=1 << 20)
    decode.runner.before_step = lambda _: time.sleep(0.002)
    bystander, stream = decode.decode(sequence(text(20), 100)), decode.stream
    failing = {
        grpc.StatusCode.INVALID_ARGUMENT: decode.decode(sequence([-1])),
        grpc.StatusCode.DEADLINE_EXCEEDED: decode.decode(sequence([1], ENDLESS), timeout_seconds=0.05),
        grpc.StatusCode.UNKNOWN: decode.decode(sequence([1], tenant="unlucky")),
    }
    cancelled, broken = decode.decode(sequence([2], ENDLESS)), BrokenReader(stream, sequence([3], ENDLESS))
    await cancelled.read()
    cancelled.cancel()
    assert [await status_of(call) for call in failing.values()] == list(failing)
    with pytest.raises(ZeroDivisionError):
        await read(broken)
    assert (await read(bystander)).tokens == expected_reply(text(20), 100, slots=False)
    await decode.idle()
    assert stream.is_open and "not a drain" in caplog.text


async def test_an_output_that_cannot_be_written_fails_only_its_own_sequence(mesh, monkeypatch):
    monkeypatch.setattr(messages, "_write_logprobs", lambda entries: 1 / 0)
    decode = await mesh.start("decode")
    calls = [decode.decode(sequence([5, 7], 2, logprobs=logprobs)) for logprobs in (0, None)]
    assert (await status_of(calls[0]), (await read(calls[1])).tokens) == (grpc.StatusCode.UNKNOWN, [19, 76])


async def test_a_broken_stream_fails_and_frees_only_its_own_sequences(mesh):
    decode = await mesh.start("decode", pool_tokens=1 << 20)
    decode.runner.before_step = lambda _: time.sleep(0.002)
    proxy = await TcpProxy(int(decode.address.rpartition(":")[2])).open()
    stream = WorkerStream(mesh.node.channels.get(f"127.0.0.1:{proxy.port}"), "decode")
    lost = [SequenceReader(stream, sequence(text(9, n), ENDLESS)) for n in range(3)]
    other = decode.decode(sequence([1], ENDLESS))
    await decode.shows(running=4)
    proxy.close()
    for _ in range(20):  # A write that finds the connection broken must not change the status.
        if stream.is_open:
            lost.append(SequenceReader(stream, sequence([1], ENDLESS)))
        await asyncio.sleep(0)
    assert {await status_of(call) for call in lost} == {grpc.StatusCode.UNAVAILABLE}
    await decode.shows(running=1, waiting=0)
    assert (stream.is_open, decode.stream.is_open) == (False, True)
    other.cancel()


async def test_a_refused_stream_gives_its_reason_to_each_sequence(mesh):
    decode, channels = await mesh.start("decode"), Channels(Settings(mesh_token="another"))
    for _ in range(10):
        stream = WorkerStream(channels.get(decode.address), "decode")
        calls = [SequenceReader(stream, sequence([1])) for _ in range(2)]
        assert [await status_of(call) for call in calls] == [grpc.StatusCode.UNAUTHENTICATED] * 2
    await channels.close()


async def test_a_drained_worker_ends_its_idle_stream_in_good_order(mesh):
    decode = await mesh.start("decode")
    call = DecodeStub(decode.channel).Decode()
    await call.initial_metadata()
    await decode.drain()
    assert await asyncio.wait_for(call.code(), 10) == grpc.StatusCode.OK
    await asyncio.wait_for(decode.task, 10)


async def test_a_draining_worker_stays_until_a_gateway_that_is_behind_has_all_its_output(mesh, monkeypatch):
    monkeypatch.setattr(gateway_stream, "MAX_UNACKNOWLEDGED_OUTPUTS", 1)
    decode = await mesh.start("decode")
    decode.runner.before_step = lambda _: time.sleep(0.002)
    call, tokens = DecodeStub(decode.channel).Decode(), []
    await call.write(GatewayMessage(starts=[SequenceStart(sequence=sequence(text(9), 20))]))
    message = await call.read()
    await decode.drain()
    await asyncio.wait([decode.task], timeout=3 * DRAIN_GRACE_SECONDS)
    assert not decode.task.done()
    await call.write(GatewayMessage(acknowledged_outputs=100))
    while message is not grpc.aio.EOF:
        for batch in message.batches:
            tokens += [*batch.token_ids, *(each for event in batch.events for each in event.update.token_ids)]
        message = await asyncio.wait_for(call.read(), 10)
    assert tokens == expected_reply(text(9), 20, slots=False)
    await asyncio.wait_for(decode.task, 10)


async def test_an_acknowledgement_that_crosses_the_end_of_a_drain_loses_no_output():
    count, has_ended = MAX_UNACKNOWLEDGED_OUTPUTS - 1, asyncio.Event()

    class LateStream(WorkerStream):
        async def _exchange(self, call):
            async def read_late(read=call._read):
                await has_ended.wait()
                return await read()

            call._read = read_late
            await super()._exchange(call)

    async def handler(call):
        call.send(SequenceUpdate(token_ids=[0]))
        for token_id in range(1, count):
            call.send_token(token_id)
            if token_id % 200 == 0:
                await asyncio.sleep(0.001)
        call.send(SequenceUpdate(offset=count, finish_reason="length"))
        streams.close_when_idle()
        asyncio.get_running_loop().call_later(0.1, has_ended.set)

    async with serving(handler) as (channel, streams), asyncio.timeout(10):
        reply = await read(SequenceReader(LateStream(channel, "decode"), sequence([1])))
    assert reply.tokens == list(range(count))


async def test_a_sequence_that_crosses_the_end_of_a_drain_is_turned_away():
    async def finish(call):
        call.send(SequenceUpdate(finish_reason="length"))

    async with serving(finish) as (channel, streams):
        stream = WorkerStream(channel, "decode")
        await read(SequenceReader(stream, sequence([1])))
        stream._outbox.wake = lambda: None  # The next start is still on its way when the stream ends.
        late = SequenceReader(stream, sequence([1]))
        streams.close_when_idle()
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await read(late)
    assert caught.value.trailing_metadata()[ERROR_CODE_KEY] == SHUTTING_DOWN


async def test_a_gateway_that_stops_reading_loses_its_sequences_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(gateway_stream, "STALL_SECONDS", 0.3)
    dropped = asyncio.Event()

    async def handler(call):
        if call.start.sequence.tenant != "stalled":
            return call.send(SequenceUpdate(token_ids=[7], finish_reason="stop"))
        try:
            while True:
                call.send(SequenceUpdate(migration_target="x" * 100_000))
                await asyncio.sleep(0.001)
        finally:
            dropped.set()

    async with serving(handler) as (channel, _):
        stalled = DecodeStub(channel).Decode()
        await stalled.write(GatewayMessage(starts=[SequenceStart(sequence=sequence([1], tenant="stalled"))]))
        stream = WorkerStream(channel, "decode")
        async with asyncio.timeout(20):
            while not dropped.is_set():
                assert (await read(SequenceReader(stream, sequence([1])))).tokens == [7]
                await asyncio.sleep(0.02)
        stalled.cancel()


async def test_steps_share_a_message_only_while_the_gateway_is_far_behind(monkeypatch):
    calls, dropped = asyncio.Queue(), asyncio.Event()

    async def handler(call):
        calls.put_nowait(call)
        try:
            await asyncio.Event().wait()
        finally:
            dropped.set()

    async def step(tokens):
        for _ in range(tokens):
            call.send_token(7)
        await asyncio.sleep(0.01)

    async def next_size():
        return sum(len(batch.token_ids) for batch in (await asyncio.wait_for(stream.read(), 10)).batches)

    async with serving(handler) as (channel, _):
        stream = DecodeStub(channel).Decode()
        await stream.write(GatewayMessage(starts=[SequenceStart(sequence=sequence([1]))]))
        call = await calls.get()
        for tokens in (MAX_UNACKNOWLEDGED_OUTPUTS - 2, 1, 1):
            await step(tokens)
            assert await next_size() == tokens
        for _ in range(5):
            await step(1000)
        monkeypatch.setattr(gateway_stream, "STALL_SECONDS", 0.2)
        await stream.write(GatewayMessage(acknowledged_outputs=MAX_UNACKNOWLEDGED_OUTPUTS))
        assert await next_size() == 5000
        await step(1)  # The gateway is behind again, and now stays silent.
        await asyncio.wait_for(dropped.wait(), 10)


async def test_a_gateway_acknowledges_what_it_has_handled():
    async def handler(call):
        call.send(SequenceUpdate(token_ids=[0]))
        for token_id in range(1, 3 * MAX_UNACKNOWLEDGED_OUTPUTS):
            call.send_token(token_id)
            if token_id % 700 == 0:
                await asyncio.sleep(0.001)
        call.send(SequenceUpdate(offset=3 * MAX_UNACKNOWLEDGED_OUTPUTS, finish_reason="length"))

    async with serving(handler) as (channel, _), asyncio.timeout(10):
        reply = await read(SequenceReader(WorkerStream(channel, "decode"), sequence([1])))
    assert reply.tokens == list(range(3 * MAX_UNACKNOWLEDGED_OUTPUTS))


@pytest.mark.parametrize("seed", range(3))
async def test_output_that_piles_up_keeps_its_order_in_messages_of_bounded_size(seed):
    rng, calls, sizes = random.Random(seed), [], []

    async def handler(call):
        calls.append(call)
        if len(calls) < 4:
            await asyncio.Event().wait()
        counts = dict.fromkeys(calls, 0)
        for turn in range(30_000):  # All in one turn of the event loop, so that nothing is written meanwhile.
            each = rng.choice(calls)
            if not counts[each] or rng.random() < (0.2 if turn < 2000 else 0):
                each.send(SequenceUpdate(offset=counts[each], token_ids=[counts[each]]))
            else:
                each.send_token(counts[each])
            counts[each] += 1
        for each in calls:
            each.send(SequenceUpdate(offset=counts[each], finish_reason="length"))

    async with serving(handler) as (channel, streams):
        streams._report_load = lambda message: sizes.append(message.ByteSize())
        stream = WorkerStream(channel, "decode")
        replies = await asyncio.gather(*(read(SequenceReader(stream, sequence([1]))) for _ in range(4)))
    assert all(reply.tokens == list(range(len(reply.tokens))) for reply in replies)
    assert sum(len(reply.tokens) for reply in replies) == 30_000
    assert 1 < len(sizes) < 10 and max(sizes) <= MAX_BATCH_BYTES


async def test_a_huge_prompt_and_large_logprobs_share_the_stream_with_other_replies(mesh):
    decode = await mesh.start("decode", budget=8192, pool_tokens=1 << 15)
    bystander, stream = decode.decode(sequence(text(20), 50)), decode.stream
    huge, scored = (
        decode.decode(sequence(text(1 << 20))),
        decode.decode(sequence(text(9000), prompt_logprobs=0)),
    )
    with pytest.raises(grpc.aio.AioRpcError, match="The prompt has 1048576 tokens"):
        await read(huge)
    assert (await read(scored)).prompt_logprobs == expected_prompt_logprobs(text(9000))
    assert (await read(bystander)).tokens == expected_reply(text(20), 50, slots=False)
    assert stream.is_open


async def test_each_sequence_has_its_own_trace_context():
    state = TraceState([("vendor", "value")])
    sent = [SpanContext(2**127 + 1, 2**63 + 1, True, TraceFlags(1), state), SpanContext(5, 6, True), None]
    seen = []

    async def handler(call):
        context = get_current_span().get_span_context()
        seen.append(context if context.is_valid else None)

    async with serving(handler) as (channel, _):
        stream = WorkerStream(channel, "decode")
        for context in sent:
            if parent := context and ParentSpan():
                write_parent_span(NonRecordingSpan(context), parent)
            await read(SequenceReader(stream, sequence([1]), parent_span=parent))
    assert seen == sent


async def test_the_load_counts_the_prompt_tokens_that_are_left(mesh):
    decode = await mesh.start("decode", budget=64)
    decode.runner.before_step = gate = Gate(at=1)
    call = decode.decode(sequence(text(300)))
    await call.read()
    assert decode.stream.load.queued_tokens == 300 - 64 - 1
    gate.open()
    await read(call)
    assert decode.stream.load.queued_tokens == 0
