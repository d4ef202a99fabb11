"""Runs a rank's KV agent, and the gRPC port at which other workers fetch the rank's shard.

Both live on an event loop in a thread of their own, so the rank's main thread only runs steps. The port has
the authentication and TLS of the worker's own, and serves blocks only by their names, as the worker does.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import uvloop

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import with_mesh_token
from daybreak_core.mesh.addresses import WILDCARDS, is_loopback, join_address, split_address
from daybreak_core.mesh.grpcio_patch import free_abandoned_batches
from daybreak_core.mesh.rpc import UNUSED_CHANNEL_SECONDS, Channels, internal_server
from daybreak_core.mesh.zones import check_advertised_address
from daybreak_core.settings import Settings
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.kv_agent.agent import KVAgent
from daybreak_engine.kv_agent.calls import Cached, Count, Load, Locate, Read, Serve, Serving, Settle, Write
from daybreak_engine.kv_agent.direct import open_transports
from daybreak_engine.kv_agent.link import AnyCall, Link
from daybreak_engine.kv_agent.servicer import KVCacheServicer
from daybreak_engine.kv_cache.access import Pools
from kvstore.client import FetchClient
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS
from kvstore.servicer import RpcContext
from kvstore.shards import Selections


def rank_addresses(settings: Settings, rank: int, local_host: str, call: Serve) -> tuple[str, int, str, int]:
    """Return the host and port that a rank binds, and the host and port that it advertises.

    A host's ranks take the ports after the worker's replicas', and a port of 0 stays 0. On the worker's own
    host they use the worker's addresses. Elsewhere they use `local_host`, the address from which they reach
    --master-addr. So do all ranks of a multi-host worker that listens on loopback, to reach each other.
    """
    config = ParallelConfig.of(settings)
    # Hosts that reach each other on loopback are one machine, so their ranks must not take the same ports.
    first_rank = 0 if is_loopback(local_host) else config.ranks_on(settings.node_rank).start
    offset = config.dp_size + rank - first_rank
    host, port = split_address(call.listen, "--listen")
    advertised_host, advertised_port = split_address(call.advertise, "--advertise")
    if settings.node_rank or (config.nnodes > 1 and is_loopback(host)):
        host, advertised_host, advertised_port = local_host, local_host, 0
    return host, port and port + offset, advertised_host, advertised_port and advertised_port + offset


def start_loop() -> asyncio.AbstractEventLoop:
    """Start an event loop on a thread that lasts as long as the process."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="kv", daemon=True).start()
    return loop


class RankEndpoint:
    """Answers a worker's KV calls in one rank, whose KV cache `pools` holds the part `selections`.

    It runs on `loop`. Pass the worker's messages to `link.receive`. `send` writes a message to the worker,
    and `fail` ends the process after an unexpected exception.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        settings: Settings,
        rank: int,
        local_host: str,
        pools: Pools,
        selections: Selections,
        device: str,
        send: Callable[[bytes], None],
        fail: Callable[[BaseException], object],
    ) -> None:
        self._settings, self._rank, self._local_host = settings, rank, local_host
        self._pools, self._selections, self._device = pools, selections, device
        self._received = Counter[str]()
        self.link = Link(loop, send, self._answer, fail)

    async def close(self) -> None:
        """Close the port and the channels. A rank's process has no need to, because it is simply ended."""
        self._pruning.cancel()
        await self._server.stop(None)
        await self._channels.close()

    async def _answer(self, call: AnyCall) -> object:
        match call:
            case Serve():
                try:
                    return await self._serve(call)
                except SetupError as error:
                    return Serving(error=f"Rank {self._rank} cannot serve its KV cache. {error}")
            case Read():
                return await self._agent.read(call)
            case Write():
                return await self._agent.write(call)
            case Load():
                try:
                    return await self._agent.load(call)
                finally:
                    if received := dict(self._received):
                        self._received.clear()
                        self.link.notify(Count(0, received))
            case Settle():
                await self._agent.settle(call)
        return None

    async def _serve(self, call: Serve) -> Serving:
        """Open the rank's port, and create its agent. The worker calls this before anything else."""
        settings = self._worker_settings(call)
        host, port, advertised_host, advertised_port = rank_addresses(
            settings, self._rank, self._local_host, call
        )
        if max(port, advertised_port) > 65535:
            raise SetupError("Ranks take the ports after --listen's and --advertise's. Choose lower ones.")
        free_abandoned_batches()
        try:
            self._server, port = internal_server(settings, host, port)
        except SetupError as error:
            raise SetupError(f"Each rank takes one of the ports after --listen's. {error}") from error
        address = join_address(advertised_host, advertised_port or port)
        check_advertised_address(settings, address)
        self._channels = channels = Channels(settings)
        pools = self._pools
        transport, direct = open_transports(
            settings, address, channels, pools, self._selections, self._device
        )
        client = FetchClient(channels, transport, self._rank)
        self._agent = KVAgent(pools, self._selections, client, direct, self._count_received)
        sizes = {
            FrameKind.BLOCK: BLOCK_TOKENS * pools.token_bytes,
            FrameKind.STATE_CHECKPOINT: pools.slot_bytes,
        }
        servicer = _RankServicer(transport, self._agent, self._locate, sizes)
        servicer.shard_id, servicer.link = call.shard, self.link
        servicer.add_to(self._server)
        await self._server.start()
        self._pruning = asyncio.create_task(_prune(channels))
        return Serving(address, join_address(self._local_host if host in WILDCARDS else host, port))

    def _worker_settings(self, call: Serve) -> Settings:
        """Return this host's settings, with the mesh's rules from the worker's host."""
        settings = self._settings
        if call.has_tls and not settings.mesh_ca:
            raise SetupError(
                "The mesh uses TLS. Give every host --mesh-ca, --mesh-certfile and --mesh-keyfile."
            )
        if not call.has_tls:
            settings = replace(settings, mesh_ca=None, mesh_certfile=None, mesh_keyfile=None)
        transport = cast(Any, call.kv_transport)
        return with_mesh_token(
            replace(settings, deployment=call.deployment, kv_transport=transport, insecure=call.insecure)
        )

    async def _locate(self, names: Sequence[bytes]) -> list[Cached]:
        return await self.link.call(Locate(names), list[Cached])

    def _count_received(self, address: str, size: int) -> None:
        self._received[address] += size


class _RankServicer(KVCacheServicer):
    """Serves a rank's shard, and reports the bytes of each call to the worker."""

    link: Link

    async def Fetch(self, request: pb.FetchRequest, context: RpcContext) -> None:
        try:
            await super().Fetch(request, context)
        finally:
            if self.bytes_sent:
                self.link.notify(Count(self.bytes_sent, {}))
                self.bytes_sent = 0


async def _prune(channels: Channels) -> None:
    while True:
        await asyncio.sleep(UNUSED_CHANNEL_SECONDS)
        await channels.prune(keep=())
