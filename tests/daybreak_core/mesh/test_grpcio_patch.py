"""Cancelled calls leave no native memory behind, at either end."""

import asyncio
import contextlib
import ctypes
import gc

import grpc
import pytest
from grpc._cython import cygrpc

from daybreak_core.mesh.grpcio_patch import free_abandoned_batches

MESSAGE, CALLS = bytes(1 << 20), 40


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field_{number}", ctypes.c_size_t) for number in range(10)]


def allocated():
    if not (read := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc 2.33")
    gc.collect()
    read.restype = MallocInfo
    info = read()
    return info.field_4 + info.field_7  # Mapped, and in use on the heaps.


async def flood(request, context):
    while True:
        await context.write(MESSAGE)


async def abandon(method, calls):
    """In turn while the request is being sent, and while a response is on its way."""
    for number in range(calls):
        call = method(MESSAGE)
        if number % 2:
            assert await call.read() == MESSAGE
        reading = asyncio.create_task(call.read())
        await asyncio.sleep(0)
        reading.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await reading
        call.cancel()
    await asyncio.sleep(0.3)


async def test_abandoned_streams_keep_no_messages(monkeypatch):
    monkeypatch.setattr(cygrpc, "execute_batch", cygrpc.execute_batch)  # Put back afterwards.
    free_abandoned_batches()
    server = grpc.aio.server()
    methods = {"Flood": grpc.unary_stream_rpc_method_handler(flood)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.unary_stream("/Test/Flood")
        await abandon(method, 10)
        before = allocated()
        await abandon(method, CALLS)
        growth = allocated() - before
    await server.stop(None)
    assert growth < CALLS * len(MESSAGE) // 4
