"""A service's place in the mesh.

async with join(settings, "decode") as node:
    ...  # Load the model. Others see this service as "starting".
    add_DecodeServicer_to_server(servicer, node.server)
    await node.start(model=name, fingerprint=fingerprint, max_model_len=length, counters=counters)
    await node.run_forever()
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, get_args
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from redis.asyncio import Redis

from daybreak.v1.admin_pb2 import StatusRequest, StatusResponse
from daybreak.v1.admin_pb2_grpc import AdminServicer, AdminStub, add_AdminServicer_to_server
from mesh.addresses import WILDCARDS, is_loopback, join_address, listen_address, split_address
from mesh.errors import SetupError
from mesh.membership import Member, Membership
from mesh.redis_client import connect, key_prefix
from mesh.rpc import Channels, bind, internal_server
from mesh.settings import Role, Settings

logger = logging.getLogger(__name__)

STATUS_TIMEOUT_SECONDS = 2.0


class Node(AdminServicer):
    """The internal server, the channels to peers, Redis and the member list of one service."""

    def __init__(self, settings: Settings, server: grpc.aio.Server, redis: Redis, me: Member) -> None:
        self.id = me.id
        # Where peers reach this service.
        self.address = me.address
        self.server = server
        self.channels = Channels(settings)
        # Replies are bytes. While Redis is away, commands raise RedisError within seconds.
        self.redis = redis
        self.key_prefix = key_prefix(settings.deployment)
        self.members = Membership(redis, settings, me)
        self._counters: Callable[[], StatusResponse] = StatusResponse
        self._heartbeat = asyncio.create_task(self.members.run())
        self._pruning = asyncio.create_task(self._prune_channels())

    async def start(
        self,
        *,
        model: str,
        fingerprint: bytes = b"",
        max_model_len: int = 0,
        device: str = "",
        backend: str = "",
        counters: Callable[[], StatusResponse] = StatusResponse,
    ) -> None:
        """Serve what was added to `server`, and become "ready". `counters` runs on the event loop."""
        self._counters = counters
        add_AdminServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self.server)
        await self.server.start()
        await self.members.announce(
            replace(
                self.members.me,
                state="ready",
                model=model,
                fingerprint=fingerprint.hex(),
                max_model_len=max_model_len,
                device=device,
                backend=backend,
            )
        )
        logger.info("%s is ready; its peers call it at %s.", self.id, self.address)

    async def run_forever(self) -> None:
        """Wait to be cancelled. A fault that stops the heartbeat is raised here."""
        await asyncio.shield(self._heartbeat)

    async def Status(self, request: StatusRequest, context: object) -> StatusResponse:
        status = _published_status(self.members.me)
        status.MergeFrom(self._counters())
        return status

    async def mesh_status(self) -> list[dict[str, Any]]:
        """Every member's entry of `daybreak status --json`, in the order of a request's way."""
        members = sorted(self.members.all(), key=lambda member: get_args(Role).index(member.role))
        return [_as_json(status) for status in await asyncio.gather(*map(self._status_of, members))]

    async def _status_of(self, member: Member) -> StatusResponse:
        status = _published_status(member)
        if member.state == "ready":
            try:
                admin = AdminStub(self.channels.get(member.address))
                return await admin.Status(StatusRequest(), timeout=STATUS_TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError:
                status.state = "unreachable"
        return status

    async def _prune_channels(self) -> None:
        while True:
            await asyncio.sleep(30)
            await self.channels.prune({member.address for member in self.members.all()})

    async def _leave(self) -> None:
        for task in (self._heartbeat, self._pruning):
            task.cancel()
        await asyncio.wait((self._heartbeat, self._pruning))
        await self.members.leave()
        await self.server.stop(grace=None)
        await self.channels.close()


@contextlib.asynccontextmanager
async def join(settings: Settings, role: Role) -> AsyncIterator[Node]:
    """Join as "starting", and leave at the end. Enter it before any slow loading: it checks the flags."""
    if settings.redis is None:
        raise SetupError("--role needs --redis, the server through which the services find each other.")
    host, port = listen_address(settings)
    async with await connect(settings.redis) as redis:
        server = internal_server(settings)
        address = _advertised(settings, host, bind(server, host, port, "--listen"))
        me = Member(f"{role}-{secrets.token_hex(4)}", role, os.getpid(), address, settings.zone)
        node = Node(settings, server, redis, me)
        try:
            await node.members.announce(me)
            yield node
        finally:
            await node._leave()


def _advertised(settings: Settings, host: str, port: int) -> str:
    if settings.advertise:
        host, advertised_port = split_address(settings.advertise, "--advertise")
        return join_address(host, advertised_port or port)
    if host not in WILDCARDS:
        return join_address(host, port)
    # Every peer reaches Redis, so the interface that leads there is the likeliest to serve them.
    redis_host = urlsplit(settings.redis or "").hostname or "127.0.0.1"
    try:
        wanted = socket.AF_INET if host == "0.0.0.0" else socket.AF_UNSPEC
        family, kind, _, _, target = socket.getaddrinfo(redis_host, 6379, wanted, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Chooses a route and sends nothing.
            host = probe.getsockname()[0]
    except OSError as error:
        raise SetupError("Cannot tell at which address peers reach this host. Give --advertise.") from error
    if is_loopback(host):
        logger.warning("Advertising %s, which only this host can reach. Give --advertise for others.", host)
    return join_address(host, port)


def _published_status(member: Member) -> StatusResponse:
    return StatusResponse(
        id=member.id,
        role=member.role,
        pid=member.pid,
        address=member.address,
        state=member.state,
        device=member.device or None,
        backend=member.backend or None,
    )


def _as_json(status: StatusResponse) -> dict[str, Any]:
    """Not protobuf's own JSON, which writes 64-bit counters as strings."""
    return {field.name: list(value) if field.is_repeated else value for field, value in status.ListFields()}
