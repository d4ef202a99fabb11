"""Tests how a worker's KV fetches slow down while its host is short of cores."""

import time

import pytest

from daybreak_engine.kv_agent.backoff import Backoff
from daybreak_engine.kv_agent.calls import BATCH_BYTES
from daybreak_engine.worker.kv_transfer.call_sizes import CALL_BYTES, CallSizes
from testkit.mesh.in_process import sequence, split, split_after_prefill, text
from testkit.toy_runner import expected_reply


def test_calls_shrink_after_a_slowed_one_and_double_back_to_the_full_size():
    sizes, seen = CallSizes(parts=2), []
    for was_slowed in (False, True, False, False, False, False, False):
        seen.append((sizes.next_size(True) / 2 / BATCH_BYTES, sizes.max_in_flight(True)))
        assert (sizes.next_size(False), sizes.max_in_flight(False)) == (2 * CALL_BYTES, 2)
        sizes.record(sizes.next_size(True), was_slowed)
    assert seen == [(8, 2), (8, 2), (1, 1), (2, 1), (4, 1), (8, 2), (8, 2)]


def test_small_calls_do_not_show_that_the_host_has_recovered():
    sizes = CallSizes(copies=4)
    sizes.record(CALL_BYTES, True)
    sizes.record(BATCH_BYTES - 1, False)
    assert (sizes.next_size(True), sizes.max_in_flight(True)) == (BATCH_BYTES, 4)


@pytest.mark.parametrize(("is_accelerator", "is_decoding"), [(True, True), (True, False), (False, True)])
async def test_a_transfer_backs_off_only_for_an_accelerators_running_requests(
    mesh, monkeypatch, is_accelerator, is_decoding
):
    checks = []
    monkeypatch.setattr(Backoff, "_excess_wait", lambda _: checks.append(1) or 0.001)
    prefill, decode = await mesh.pair(width=2048, budget=4096, pool_tokens=4096)  # A block has 512 KiB.
    decode.runner.is_asynchronous = is_accelerator
    decode.runner.before_step = lambda _: time.sleep(0.005)
    if is_decoding:
        await (other := decode.decode(sequence(text(5, 1), 3000))).read()
    reply = await split(prefill, decode, sequence(text(200)))
    assert reply.tokens == expected_reply(text(200), 4, slots=False)
    assert len(checks) == (3 if is_accelerator and is_decoding else 0)
    if is_decoding:
        other.cancel()


@pytest.mark.parametrize(("wait", "fetches"), [(0, 4), (1, 2 + 8)])  # Two full calls start together.
async def test_calls_shrink_only_when_the_host_is_short_of_cores(mesh, calls, monkeypatch, wait, fetches):
    monkeypatch.setattr(Backoff, "_excess_wait", lambda _: wait)
    monkeypatch.setattr("daybreak_engine.kv_agent.agent.SLOWED_SHARE", 0)  # Whatever this machine's speed.
    monkeypatch.setattr("daybreak_engine.worker.kv_transfer.call_sizes.BATCH_BYTES", 1 << 20)
    monkeypatch.setattr("daybreak_engine.worker.kv_transfer.call_sizes.CALL_BYTES", 4 << 20)
    prefill, decode = await mesh.pair(width=2048, budget=4096, pool_tokens=8192)  # A block has 512 KiB.
    decode.runner.is_asynchronous = True
    decode.runner.before_step = lambda _: time.sleep(0.005)
    await (other := decode.decode(sequence(text(5, 1), 3000))).read()
    reply = await split_after_prefill(prefill, decode, sequence(text(1024)))
    assert (reply.tokens, calls["Fetch"]) == (expected_reply(text(1024), 4, slots=False), fetches)
    assert (await decode.status()).kv_slowed_fetches == fetches * wait
    other.cancel()
