"""Tests nodes that find each other through a real Redis, and call each other over real sockets."""

import asyncio
import contextlib
import socket
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from daybreak.v1.admin_pb2 import StatusRequest, StatusResponse
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak_core.errors import SetupError
from daybreak_core.mesh import membership, rpc
from daybreak_core.mesh.node import join
from daybreak_core.settings import Settings


@pytest.fixture
def settings(redis_url):
    return Settings(redis=redis_url, mesh_token="sésame")


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(membership, "EXPIRY_SECONDS", 0.6)


@contextlib.asynccontextmanager
async def started(settings, role, **facts):
    async with join(settings, role) as node:
        await node.start(model="m", **facts)
        yield node


async def until(node, condition):
    async with asyncio.timeout(5):
        while not condition():
            await node.members.changed()


async def test_joining_and_leaving_are_noticed_without_a_heartbeat(settings, monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_SECONDS", 60)
    async with started(settings, "gateway") as gateway:
        async with join(replace(settings, zone="cloud"), "decode") as decode:
            await until(gateway, lambda: len(gateway.members.all()) == 2)
            assert gateway.members.ready("decode") == []
            assert [member.id for member in decode.members.ready("gateway")] == [gateway.id]
            await decode.start(model="m", fingerprint=b"\x01\xff", max_model_len=9)
            await until(gateway, lambda: gateway.members.ready("decode"))
            [seen] = gateway.members.ready("decode")
            assert (seen.address, seen.fingerprint, seen.max_model_len) == (decode.address, "01ff", 9)
            assert seen.zone == "cloud"
        await until(gateway, lambda: not gateway.members.ready("decode"))


async def test_a_silent_member_expires(settings, quick_heartbeats):
    async with started(settings, "decode") as decode, started(settings, "gateway") as gateway:
        assert gateway.members.ready("decode")
        decode._heartbeat.cancel()
        await until(gateway, lambda: not gateway.members.ready("decode"))


async def test_members_outlast_a_restart_of_redis(settings, redis_server, quick_heartbeats):
    async with started(settings, "decode"), started(settings, "gateway") as gateway:
        lost = asyncio.create_task(until(gateway, lambda: len(gateway.members.all()) != 2))
        redis_server.stop()
        await asyncio.sleep(0.8)
        redis_server.start()
        await asyncio.sleep(0.8)
        assert not lost.done()
        async with started(settings, "prefill") as prefill:
            assert len(prefill.members.all()) == 3
            await until(gateway, lambda: gateway.members.ready("prefill"))


async def test_other_deployments_and_other_tokens_are_not_members(settings, caplog):
    async with (
        started(replace(settings, deployment="other"), "decode"),
        started(replace(settings, mesh_token="other"), "prefill") as stranger,
        started(settings, "gateway") as gateway,
    ):
        assert [member.id for member in gateway.members.all()] == [gateway.id]
        assert f"{stranger.id!r} at {stranger.address!r}: it has another mesh token" in caplog.text


async def test_status_has_numbers_and_keeps_zeros(settings):
    counters = StatusResponse(running=0, kv_bytes_sent=2**40, fallbacks=["rope"])
    async with (
        started(settings, "decode", device="cpu", counters=lambda: counters) as decode,
        started(settings, "vision") as vision,
        join(settings, "prefill"),
        started(settings, "gateway") as gateway,
    ):
        await vision.server.stop(None)
        entries = await gateway.mesh_status()
    assert [(entry["role"], entry["state"]) for entry in entries] == [
        ("gateway", "ready"),
        ("vision", "unreachable"),
        ("prefill", "starting"),
        ("decode", "ready"),
    ]
    expected = {"id": decode.id, "device": "cpu", "running": 0, "kv_bytes_sent": 2**40, "fallbacks": ["rope"]}
    assert expected.items() <= entries[-1].items()
    assert "waiting" not in entries[-1]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"daybreak-token-bin": b"wrong"}, grpc.StatusCode.UNAUTHENTICATED),
        ({"daybreak-token-bin": None}, grpc.StatusCode.UNAUTHENTICATED),
        ({"daybreak-protocol": "0"}, grpc.StatusCode.FAILED_PRECONDITION),
        ({"daybreak-deployment": "other"}, grpc.StatusCode.FAILED_PRECONDITION),
    ],
)
async def test_a_caller_from_outside_gets_only_health(settings, change, code):
    metadata = [item for item in (dict(rpc.credentials(settings)) | change).items() if item[1]]
    async with started(settings, "decode") as node, grpc.aio.insecure_channel(node.address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as rejection:
            await AdminStub(channel).Status(StatusRequest(), metadata=metadata)
        assert rejection.value.code() == code
        reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING


async def echo_after(settings, seconds, message):
    async def echo(request, context):
        await asyncio.sleep(seconds)
        yield request

    async with join(settings, "prefill") as node:
        methods = {"Echo": grpc.unary_stream_rpc_method_handler(echo)}
        node.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
        await node.start(model="m")
        return [reply async for reply in node.channels.get(node.address).unary_stream("/test/Echo")(message)]


async def test_large_messages_pass_and_ignore_a_proxy(settings, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute_proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{mute_proxy.getsockname()[1]}")
        message = bytes(9 << 20)
        assert await echo_after(settings, 0, message) == [message]


@pytest.mark.long
async def test_a_silent_call_outlasts_many_pings(settings):
    assert await echo_after(settings, 40, b"late") == [b"late"]


async def test_only_channels_to_departed_members_are_closed(settings, monkeypatch):
    monkeypatch.setattr(rpc, "UNUSED_CHANNEL_SECONDS", 0)
    async with started(settings, "gateway") as gateway:
        async with started(settings, "decode") as decode:
            channel = gateway.channels.get(decode.address)
            await AdminStub(channel).Status(StatusRequest())
            await gateway.channels.prune(keep=())
            assert gateway.channels.get(decode.address) is channel
        await asyncio.wait_for(channel.wait_for_state_change(grpc.ChannelConnectivity.READY), 5)
        await gateway.channels.prune(keep=())
        assert gateway.channels.get(decode.address) is not channel


async def test_a_taken_port_is_an_error(settings):
    async with started(settings, "decode") as first:
        with pytest.raises(SetupError, match=r"in use.*--listen"):
            async with join(replace(settings, listen=first.address), "decode"):
                pass


async def test_the_advertised_address_takes_the_bound_port(settings):
    async with started(replace(settings, advertise="localhost:0"), "decode") as node:
        assert node.address.startswith("localhost:")
        assert (await node.mesh_status())[0]["state"] == "ready"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"listen": "0.0.0.0:0", "mesh_token": None}, "--mesh-token.*--insecure"),
        ({"listen": "7000"}, "HOST:PORT"),
        ({"listen": "::1"}, "HOST:PORT"),
        ({"listen": "127.0.0.1:70000"}, "HOST:PORT"),
        ({"advertise": "0.0.0.0:7000"}, "names no host"),
        ({"advertise": "worker.invalid:7000"}, "Add --listen"),
        ({"redis": None}, "--role needs --redis"),
    ],
)
async def test_bad_flags_are_named(settings, flags, message):
    with pytest.raises(SetupError, match=message):
        async with join(replace(settings, **flags), "decode"):
            pass
