"""Runs a store node: a service that caches KV blocks in memory and on disk, and loads no model.

All workers in its network zone share it.
"""

import contextlib
import math
import secrets
from dataclasses import replace
from functools import partial

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.admin_pb2 import StatusResponse
from daybreak_core.mesh.node import join
from daybreak_core.mesh.rpc import abort
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_core.tasks import first_of
from kvstore.eviction import Entry
from kvstore.fetch import Fetcher, KVSource, open_transport
from kvstore.frame import FrameHeader
from kvstore.index import BlockIndex
from kvstore.rebalance import Rebalancer
from kvstore.servicer import KVSourceServicer, RpcContext
from kvstore.tiers import Tiers, store_memory_bytes


class StoreServicer(KVSourceServicer):
    """Implements the gRPC calls of a shared KV cache service: `Keep` saves blocks, `Fetch` reads them."""

    def __init__(self, tiers: Tiers, fetcher: Fetcher) -> None:
        super().__init__(fetcher.transport, tiers.read, tiers.is_in_memory)
        self.keeping = 0
        self._tiers = tiers
        self._fetcher = fetcher

    async def Keep(self, request: pb.KeepRequest, context: RpcContext) -> pb.KeepResponse:
        """Cache the KV blocks that the request lists, fetching the missing ones from the caller.

        Each block counts as used, unless the request is a copy between store nodes. A block that the eviction
        policy does not admit is not fetched. The response says whether all admitted blocks arrived. For a
        copy, it also lists the blocks that are not on this node's disk, or not in its memory if it has no
        disk.
        """
        try:
            entries = [_checked(entry) for entry in request.entries]
        except ValueError as error:
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        source = KVSource(request.source, partial(self._fetcher.read, request.source))
        self.keeping += 1
        try:
            response = pb.KeepResponse(
                complete=await self._tiers.keep(entries, source, is_copy=request.is_copy)
            )
        finally:
            self.keeping -= 1
        if request.is_copy:
            response.lacking.extend(
                entry.name for entry in entries if not self._tiers.has_in_lowest_tier(entry.name)
            )
        return response

    def counters(self) -> StatusResponse:
        status = self._tiers.counters()
        status.running = self.keeping
        status.kv_bytes_sent, status.kv_bytes_received = self.bytes_sent, self._fetcher.bytes_received
        status.kv_bytes_from.update(self._fetcher.bytes_from)
        return status


def _checked(entry: pb.Entry) -> Entry:
    if not math.isfinite(entry.weight):
        raise ValueError("an entry's weight must be finite")
    return Entry(FrameHeader.named(entry.name).name, entry.size, entry.depth, entry.weight)


async def serve(settings: Settings, drain_signal: DrainSignal | None = None) -> None:
    """Run a store node, the shared KV cache service, until it has drained or is cancelled."""
    memory = store_memory_bytes(settings)
    # The tiers close last, so that the folder stays locked until no call can write in it.
    async with contextlib.AsyncExitStack() as last, join(settings, "kvstore", drain_signal) as node:
        tiers = await last.enter_async_context(Tiers.open(memory, settings.kv_dir, settings.kv_disk_bytes))
        index = BlockIndex(node.redis, node.key_prefix, node.id, tiers.names)
        tiers.listener = index.record
        await index.publish()  # So that the first request after a restart finds what the disk holds.
        servicer = StoreServicer(tiers, Fetcher(node, open_transport(settings, node)))
        servicer.add_to(node.server)
        placement = tiers.disk.identity() if tiers.disk else secrets.token_hex(8)
        await node.members.announce(
            replace(node.members.me, placement=placement, replicas=settings.kv_replicas)
        )
        await node.start(model="", counters=servicer.counters)
        rebalancer = Rebalancer(node, tiers)
        await first_of(
            node.run(lambda: rebalancer.is_balanced() and not servicer.keeping), index.run(), rebalancer.run()
        )
