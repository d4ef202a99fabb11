"""Implements every service's life cycle: it registers in Redis, serves admin RPCs, and drains to stop.

Every service follows this pattern:

    async with join(settings, "decode") as node:
        ...  # Load the model. Others see this service as "starting".
        add_DecodeServicer_to_server(servicer, node.server)
        await node.start(model=name, fingerprint=fingerprint, max_model_len=length, counters=counters)
        await node.run()
"""

import asyncio
import contextlib
import inspect
import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar, get_args

import grpc
import psutil
from grpc_health.v1 import health, health_pb2_grpc
from prometheus_client import Metric
from redis.asyncio import Redis
from redis.exceptions import RedisError

from daybreak.v1.admin_pb2 import (
    DrainRequest,
    DrainResponse,
    MeasureLinkRequest,
    MeasureLinkResponse,
    PadRequest,
    PadResponse,
    StatusRequest,
    StatusResponse,
)
from daybreak.v1.admin_pb2_grpc import AdminServicer, AdminStub, add_AdminServicer_to_server
from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import with_mesh_token
from daybreak_core.mesh.addresses import WILDCARDS, is_loopback, join_address, listen_address, split_address
from daybreak_core.mesh.bandwidth_probe import MAX_PROBE_BYTES, measure_link
from daybreak_core.mesh.membership import Member, Membership
from daybreak_core.mesh.redis_client import connect, first_host, key_prefix
from daybreak_core.mesh.rpc import Channels, abort, internal_server
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.mesh.zones import TLS_REMEDY, check_advertised_address
from daybreak_core.settings import DEFAULT_REVISION, Role, Settings
from daybreak_core.tasks import discard, first_of, is_cancelling
from daybreak_core.telemetry.metrics import peak_memory_bytes, series_of
from daybreak_core.telemetry.tracing import Tracing

logger = logging.getLogger(__name__)

STATUS_TIMEOUT_SECONDS = 2.0
# How long a request waits for a Redis command before it goes on without Redis.
REDIS_TIMEOUT_SECONDS = 0.5
# How long a service that has finished loading waits for a Redis that went down in the meantime.
REGISTER_TIMEOUT_SECONDS = 30.0
DRAIN_TICK_SECONDS = 0.02
# The time allowed for calls that were already sent when a drain began, and for the last replies to go out.
DRAIN_GRACE_SECONDS = 0.5

T = TypeVar("T")


class Node(AdminServicer):
    """Holds what one service needs in order to talk to the other services.

    That is its gRPC server, its channels to peers, its Redis client and the list of live services. The class
    also implements the Admin gRPC service, through which peers ask for this service's status or drain it.
    """

    def __init__(
        self, settings: Settings, server: grpc.aio.Server, redis: Redis, me: Member, drain_signal: DrainSignal
    ) -> None:
        self.id = me.id
        # Where peers reach this service.
        self.address = me.address
        self.server = server
        self.tracing = Tracing(me.role, me.id, me.zone)
        self.channels = Channels(settings)
        # Replies are bytes. While Redis is down, commands raise RedisError within seconds.
        self.redis = redis
        self.key_prefix = key_prefix(settings.deployment)
        self.mesh_token = settings.mesh_token or ""
        self.members = Membership(redis, settings, me)
        # A gateway replaces these hooks. They return its metrics beyond those in its status, and whether it
        # has the workers that it needs to serve.
        self.metrics: Callable[[], Awaitable[Iterable[Metric]]] | None = None
        self.can_serve: Callable[[], bool] = lambda: True
        # Whether a gateway that lacks workers holds requests until they return.
        self.waits_for_workers: Callable[[], bool] = lambda: False
        self._drain_signal, self._drain_timeout = drain_signal, settings.drain_timeout
        self._is_launched = settings.role is None
        self._is_registered = False
        drain_signal.nodes.append(self)
        self._counters: Callable[[], StatusResponse | Awaitable[StatusResponse]] = StatusResponse
        self._heartbeat = asyncio.create_task(self.members.run())
        self._pruning = asyncio.create_task(self._prune_channels())

    async def start(
        self,
        *,
        model: str,
        fingerprint: bytes = b"",
        max_model_len: int = 0,
        max_num_seqs: int = 0,
        device: str = "",
        backend: str = "",
        block_bytes: int = 0,
        state_checkpoint_bytes: int = 0,
        counters: Callable[[], StatusResponse | Awaitable[StatusResponse]] = StatusResponse,
    ) -> None:
        """Start the gRPC server, and announce in Redis that this service is "ready".

        Add the service's own servicers to `self.server` first. `counters` is called on the event loop for
        each status report or scrape, and returns the service's own statistics. It may be async. The other
        arguments go into the service's discovery record, and are described at `Member`. If Redis is down,
        this waits for it, and raises SetupError after `REGISTER_TIMEOUT_SECONDS`.
        """
        self._counters = counters
        add_AdminServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), self.server)
        await self.server.start()
        self._drain_signal.on_ready()
        self._drain_signal.can_drain = True
        await self.members.announce(
            replace(
                self.members.me,
                state="ready",
                model=model,
                fingerprint=fingerprint.hex(),
                max_model_len=max_model_len,
                max_num_seqs=max_num_seqs,
                device=device,
                backend=backend,
                block_bytes=block_bytes,
                state_checkpoint_bytes=state_checkpoint_bytes,
            )
        )
        if is_cancelling():  # The Redis client may have swallowed a cancellation during the start.
            raise asyncio.CancelledError
        await self._wait_until_registered()
        if not self.members.me.parent:
            logger.info("%s is ready; its peers call it at %s.", self.id, self.address)

    async def _wait_until_registered(self) -> None:
        """Wait until a heartbeat has reached Redis, since no peer knows of this service before that.

        Also return if a drain begins. Raises SetupError after `REGISTER_TIMEOUT_SECONDS`.
        """
        deadline = time.monotonic() + REGISTER_TIMEOUT_SECONDS
        while self.members.redis_away and not self.draining:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"{self.id} cannot join the mesh: Redis has failed for {REGISTER_TIMEOUT_SECONDS:.0f} s "
                    f"({self.members.redis_error}). Restart Redis, and then this service."
                )
            await asyncio.sleep(0.1)
        self._is_registered = True

    def accepts_traffic(self) -> bool:
        """Return whether a load balancer should send requests to this service.

        The result is False until the service has registered in Redis, and once it is draining. A gateway that
        lacks workers still returns True if it is holding requests until they restart and Redis is reachable,
        so that clients wait and are not refused.
        """
        if not self._is_registered or self.draining:
            return False
        return self.can_serve() or (self.waits_for_workers() and not self.members.redis_away)

    @property
    def draining(self) -> bool:
        return self._drain_signal.drain_requested.is_set()

    async def run(self, drain_step: Callable[[], bool] = lambda: True) -> None:
        """Block until this service has been told to drain and has finished draining.

        If the task that sends heartbeats to Redis fails, its exception is raised here.

        During a drain, `drain_step` is called repeatedly to move work to other services. It returns True once
        no work is left. The drain ends at --drain-timeout even if work is left.
        """
        await first_of(asyncio.shield(self._heartbeat), self._drained(drain_step))

    async def ask_redis(self, command: Callable[[], Awaitable[T]], extra_seconds: float = 0) -> T:
        """Run a Redis command with a short timeout, for a request that can go on without its result.

        Raises RedisError if the command fails or times out, and at once if Redis is known to be down. A
        failure or timeout also marks Redis as down until the next successful heartbeat, and a command that
        timed out keeps running. `extra_seconds` lengthens the timeout.
        """
        if self.members.redis_away:
            raise RedisError("Redis is away")
        # The command gets its own task, since cancelling the client may fail or drop its connection.
        task = asyncio.ensure_future(command())
        task.add_done_callback(discard)
        await asyncio.wait([task], timeout=REDIS_TIMEOUT_SECONDS + extra_seconds)
        try:
            if not task.done():
                raise RedisError("it is slow to answer")
            return task.result()
        except RedisError as error:
            self.members.record_redis_failure(error)
            raise

    async def _drained(self, drain_step: Callable[[], bool]) -> None:
        """Wait until this service is told to drain, and then call `drain_step` until it returns True.

        True means that no work is left. The drain is announced to the other services, lasts at least
        `DRAIN_GRACE_SECONDS`, and is cut short at --drain-timeout.
        """
        await self._drain_signal.drain_requested.wait()
        if not self.members.me.parent:
            logger.info("%s is draining.", self.id)
        self.members.announce_soon(replace(self.members.me, state="draining"))
        clock = asyncio.get_running_loop().time
        start = clock()
        while not drain_step() or clock() - start < DRAIN_GRACE_SECONDS:
            if clock() - start > max(self._drain_timeout, DRAIN_GRACE_SECONDS):
                logger.warning("Leaving with work unfinished, since --drain-timeout has passed.")
                return
            await asyncio.sleep(DRAIN_TICK_SECONDS)

    async def Drain(
        self, request: DrainRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> DrainResponse:
        """Start draining this service, if `request.id` is its id.

        Otherwise answer NOT_FOUND, since the caller means a service that had this address earlier.
        """
        if request.id != self.id:
            await abort(context, grpc.StatusCode.NOT_FOUND, f"{self.id} is now at its address")
        self._drain_signal.drain_requested.set()
        return DrainResponse()

    async def MeasureLink(
        self, request: MeasureLinkRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> MeasureLinkResponse:
        """Measure the latency and bandwidth at which this service downloads from the service `request.id`."""
        member = self.members.find(request.id)
        if member is None or not self.members.reaches(member):
            await abort(context, grpc.StatusCode.NOT_FOUND, "no such member is in reach")
        try:
            link = await measure_link(self.channels.get(member.address))
        except grpc.aio.AioRpcError:
            await abort(context, grpc.StatusCode.UNAVAILABLE, "that member does not answer")
        return MeasureLinkResponse(round_trip=link.round_trip, bytes_per_second=link.bytes_per_second)

    async def Pad(self, request: PadRequest, context: object) -> PadResponse:
        """Return random bytes of the requested size, for a peer's bandwidth probe.

        The size is capped at `MAX_PROBE_BYTES`.
        """
        size = min(request.size, MAX_PROBE_BYTES)
        return PadResponse(data=(os.urandom(2**16) * (size // 2**16 + 1))[:size])

    async def Status(self, request: StatusRequest, context: object) -> StatusResponse:
        return await self.status()

    async def status(self) -> StatusResponse:
        """Return this service's current state, resource use and counters."""
        counters = self._counters()
        if inspect.isawaitable(counters):
            counters = await counters
        status = _published_status(self.members.me)
        status.can_serve = status.state == "ready" and not self.draining and self.can_serve()
        status.redis_away = self.members.redis_away
        status.cpu_seconds, status.memory_bytes = time.process_time(), psutil.Process().memory_info().rss
        status.MergeFrom(counters)
        status.peak_memory_bytes = max(status.peak_memory_bytes, status.memory_bytes, peak_memory_bytes())
        return status

    async def series(self) -> list[Metric]:
        """Return this service's Prometheus metrics.

        A gateway that `daybreak serve` started without --role also returns the metrics of the other services
        on its host, since they have no metrics port.
        """
        own = await self.metrics() if self.metrics else ()
        families, me = list(series_of(await self.status(), own)), self.members.me
        if self._is_launched and me.role == "gateway":
            others = (each for each in self.members.all() if each.site == me.site and each.role != me.role)
            for status in await asyncio.gather(*map(self.status_of, others)):
                families += series_of(status)
        return families

    async def mesh_status(self) -> list[dict[str, Any]]:
        """Ask every live service for its status, and return the entries of `daybreak status --json`.

        They are sorted by role: gateway, vision, prefill, decode, kvstore.
        """
        members = sorted(self.members.all(), key=lambda member: get_args(Role).index(member.role))
        return [_as_json(status) for status in await asyncio.gather(*map(self.status_of, members))]

    async def status_of(self, member: Member) -> StatusResponse:
        """Ask the service `member` for its status over gRPC.

        If that service is starting, is in a zone that this one may not call, or does not answer, return only
        the fields that it has published in Redis. In the last case, `state` is "unreachable".
        """
        status = _published_status(member)
        if member.state != "starting" and self.members.reaches(member):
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
        await self.server.stop(DRAIN_GRACE_SECONDS if self.draining else None)
        await self.channels.close()
        self.tracing.close()


@contextlib.asynccontextmanager
async def join(
    settings: Settings, role: Role, drain_signal: DrainSignal | None = None, parent: Member | None = None
) -> AsyncIterator[Node]:
    """Register this service in Redis as "starting", yield its `Node`, and deregister it on exit.

    Enter this before any slow loading, because it raises SetupError for bad addresses, an unusable Redis, or
    a link to another zone that lacks TLS. It also binds the gRPC port, and generates a mesh token if one is
    needed. `drain_signal` lets the process's signal handlers tell the service to drain.

    One of a gateway's several API servers passes that gateway's record as `parent`. It binds no port, since
    the parent answers the other services.
    """
    if settings.redis is None:
        raise SetupError("--role needs --redis, the server through which the services find each other.")
    host, port = listen_address(settings)
    async with await connect(settings.redis, settings.deployment) as redis:
        settings = with_mesh_token(settings)
        if parent:
            server, address = grpc.aio.server(), parent.address
        else:
            server, port = internal_server(settings, host, port)
            address = _advertised(settings, host, port)
            await asyncio.to_thread(check_advertised_address, settings, address)
        me = Member(f"{role}-{secrets.token_hex(4)}", role, os.getpid(), address, settings.zone)
        revision = "" if role in ("gateway", "kvstore") else settings.revision_name or DEFAULT_REVISION
        me = replace(
            me, model=settings.served_model_name or "", revision=revision, parent=parent.id if parent else ""
        )
        node = Node(settings, server, redis, me, drain_signal or DrainSignal())
        try:
            await node.members.announce(me)
            if peer := next(filter(node.members.lacks_tls_to, node.members.all()), None):
                raise SetupError(
                    f"{peer.id} is in zone {peer.zone!r} and this service in {me.zone!r}, and links between "
                    f"zones need TLS. {TLS_REMEDY}."
                )
            yield node
        finally:
            await node._leave()


def _advertised(settings: Settings, host: str, port: int) -> str:
    """Return the address at which peers should call a service that is bound to `host` and `port`."""
    if settings.advertise:
        host, advertised_port = split_address(settings.advertise, "--advertise")
        return join_address(host, advertised_port or port)
    if host not in WILDCARDS:
        return join_address(host, port)
    # Every peer reaches Redis, so the interface that leads there is the likeliest to serve them.
    redis_host = first_host(settings.redis or "") or "127.0.0.1"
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
    """Build a partial status, with no counters, from the record that a service has published in Redis."""
    return StatusResponse(
        id=member.id,
        role=member.role,
        pid=member.pid,
        address=member.address,
        state=member.state,
        model=member.model if member.revision else None,
        revision=member.revision or None,
        device=member.device or None,
        backend=member.backend or None,
    )


def _as_json(status: StatusResponse) -> dict[str, Any]:
    """Return a status as a dict for JSON, without its internal fields.

    The internal fields are cleared in `status` itself, and unset fields are left out. Protobuf's own JSON
    mapping is not used, because it writes 64-bit counters as strings.
    """
    status.ClearField("kv_bytes_from")
    status.ClearField("details")
    return {field.name: list(value) if field.is_repeated else value for field, value in status.ListFields()}
