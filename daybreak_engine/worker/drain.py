"""Migrates a draining worker's requests to other decode workers.

A running request moves by the same KV transfer as a prefilled prompt:

1. The migration target prefetches the request's full blocks, while the request goes on decoding here.
2. After its next token, the request is held for transfer, and the gateway is told the target.
3. The gateway calls `Decode` on the target with this worker as the source, and the target pulls the rest.

Because of the prefetch, the pause in the stream does not grow with the context.
"""

import asyncio
import contextlib
import itertools
from functools import partial

import grpc

from daybreak.v1.decode_pb2 import PrefetchRequest
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.zones import reaches
from daybreak_core.telemetry.tracing import activate_span
from daybreak_engine.scheduler.request import RequestStatus
from daybreak_engine.worker.engine_loop import EngineLoop, RequestHandle
from daybreak_engine.worker.messages import write_for_prefetch

# Only a few requests migrate at once, so that none pauses for the transfers of many others.
MAX_CONCURRENT_MIGRATIONS = 8


class Drainer:
    """Moves the requests of one draining worker elsewhere."""

    def __init__(self, node: Node, engine_loop: EngineLoop) -> None:
        self._node = node
        self._engine_loop = engine_loop
        self._migrations: dict[RequestHandle, asyncio.Task[None]] = {}
        self._round_robin = itertools.count()

    def migrate_requests(self) -> bool:
        """Start moving whichever requests can move now, and return whether the worker is empty.

        The node calls this repeatedly during a drain. Requests that are not running yet are rejected, so that
        the gateway retries them elsewhere. If there is no migration target, all requests finish here.
        """
        handles, targets = self._engine_loop.handles, self._migration_targets()
        for handle in [handle for handle in self._migrations if handle.request not in handles]:
            self._migrations.pop(handle).cancel()
        for request, handle in handles.items() if targets else ():
            if request.status in (RequestStatus.NEW, RequestStatus.WAITING, RequestStatus.LOADING_KV):
                handle.reject()
            elif (
                not request.hold_for_transfer
                and handle not in self._migrations
                and len(self._migrations) < MAX_CONCURRENT_MIGRATIONS
            ):
                target = targets[next(self._round_robin) % len(targets)]
                self._migrations[handle] = asyncio.create_task(self._migrate(handle, target))
        return not handles

    def _migration_targets(self) -> list[Member]:
        """Return the decode workers that can pull this worker's KV cache, preferring its own zone.

        A worker in another zone must be able to call this one. While Redis is unreachable, the link to other
        zones may be down too, so they are left out.
        """
        members, me = self._node.members, self._node.members.me
        peers = [m for m in members.ready("decode") if m.id != me.id and m.serves(me.model, me.revision)]
        peers = [m for m in peers if m.fingerprint == me.fingerprint]
        far = [] if members.redis_away else [m for m in peers if reaches(m.zone, me.zone)]
        return [m for m in peers if m.zone == me.zone] or far

    async def _migrate(self, handle: RequestHandle, target: Member) -> None:
        """Have `target` prefetch the request's blocks, then hold the request for transfer.

        The request keeps decoding here until the target has admitted the prefetch and finished it.
        """
        message = write_for_prefetch(handle.message, handle.request.tokens)
        rpc_request = PrefetchRequest(sequence=message, source=self._node.address)
        # If the prefetch fails, the gateway picks a target, which then pulls all the blocks.
        with contextlib.suppress(grpc.aio.AioRpcError), activate_span(handle.caller):
            await DecodeStub(self._node.channels.get(target.address)).Prefetch(rpc_request)
            handle.migration_target = target.id
        self._engine_loop.submit(partial(setattr, handle.request, "hold_for_transfer", True))
