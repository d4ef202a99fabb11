"""Tests what a worker does when its model raises."""

import asyncio

import grpc
import pytest

from daybreak_engine.worker.engine_loop import FAILED_STEPS_BEFORE_SELF_TEST
from testkit.mesh.in_process import read, sequence


async def test_a_failed_step_fails_its_requests_and_the_worker_goes_on(mesh):
    decode = await mesh.start("decode")
    decode.runner.before_step = lambda _: 1 / 0
    with pytest.raises(grpc.aio.AioRpcError, match="ZeroDivisionError") as caught:
        await read(decode.decode(sequence([5, 7])))
    assert caught.value.code() == grpc.StatusCode.INTERNAL
    decode.runner.before_step = lambda _: None
    assert (await read(decode.decode(sequence([5, 7], 2)))).tokens == [19, 76]


async def test_a_worker_whose_every_step_fails_exits(mesh):
    decode = await mesh.start("decode")
    decode.runner.before_step = lambda _: 1 / 0
    mesh.services.remove(decode)
    for _ in range(FAILED_STEPS_BEFORE_SELF_TEST):
        with pytest.raises(grpc.aio.AioRpcError):
            await read(decode.decode(sequence([5, 7])))
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(decode.task, 20)


async def test_a_request_whose_every_step_fails_does_not_end_the_worker(mesh):
    decode = await mesh.start("decode")
    decode.runner.before_step = lambda step: any(chunk.token_ids[0] == 13 for chunk in step.chunks) and 1 / 0
    for _ in range(12):
        with pytest.raises(grpc.aio.AioRpcError, match="ZeroDivisionError"):
            await read(decode.decode(sequence([13, 7])))
    assert (await read(decode.decode(sequence([5, 7], 2)))).tokens == [19, 76]


async def test_a_fault_outside_a_step_ends_the_service_instead_of_hanging_it(mesh):
    decode = await mesh.start("decode", num_slots=2)
    decode.runner.kv.clear_slot = lambda _: 1 / 0
    mesh.services.remove(decode)
    with pytest.raises(grpc.aio.AioRpcError):
        await read(decode.decode(sequence([5, 7])))
    with pytest.raises(ZeroDivisionError):
        await decode.task
