"""Tests that the grpcio patch is still needed, that it stops the leak, and that it checks the version."""

import asyncio
import contextlib
import ctypes
import gc
import tomllib
from functools import partial
from pathlib import Path

import grpc
import pytest
from grpc._cython import cygrpc

from daybreak_core.errors import SetupError
from daybreak_core.mesh.grpcio_patch import KNOWN_RELEASES, free_abandoned_batches

MESSAGE, CALLS = bytes(1 << 20), 40
MAX_LEAKED_BYTES = CALLS * len(MESSAGE) // 4


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field_{number}", ctypes.c_size_t) for number in range(10)]


def allocated():
    """Return the bytes that malloc has handed out in this process."""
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
    """Start calls and cancel them, alternately while the request or a response is in flight."""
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


async def leaked_bytes():
    """Return how much native memory `CALLS` abandoned streams leave behind, at both ends together."""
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
    return growth


@pytest.fixture(autouse=True)
def undo_the_patch(monkeypatch):
    """Start each test unpatched, even if an earlier one has run a rank's KV endpoint in this process."""
    current = cygrpc.execute_batch
    monkeypatch.setattr(cygrpc, "execute_batch", current.args[0] if isinstance(current, partial) else current)


async def test_abandoned_streams_keep_no_messages():
    free_abandoned_batches()
    free_abandoned_batches()  # Patching again is harmless.
    assert await leaked_bytes() < MAX_LEAKED_BYTES


async def test_grpcio_still_leaks_without_the_patch():
    assert await leaked_bytes() >= MAX_LEAKED_BYTES, (
        f"grpcio {grpc.__version__} does not leak. Delete daybreak_core/mesh/grpcio_patch.py, and require "
        "this release, with no upper bound, in pyproject.toml."
    )


@pytest.mark.parametrize("version", ["1.87.0", "1.860.0", "1.85.2"])
def test_an_unknown_release_is_refused_with_the_remedy(monkeypatch, version):
    monkeypatch.setattr(grpc, "__version__", version)
    unpatched = cygrpc.execute_batch
    with pytest.raises(SetupError, match=rf"grpcio {version} is installed.*pip install 'grpcio==1\.86\.\*'"):
        free_abandoned_batches()
    assert cygrpc.execute_batch is unpatched


def test_a_fresh_installation_can_only_get_a_known_release():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    major, minor = KNOWN_RELEASES[-1].split(".")
    assert f"grpcio>={KNOWN_RELEASES[0]},<{major}.{int(minor) + 1}" in project["dependencies"]
