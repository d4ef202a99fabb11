"""Migrates the requests of a worker that is shutting down (draining) to other decode workers.

A running request moves by the same KV transfer as a prefilled prompt:

1. Another decode worker, the migration target, prefetches the request's full blocks, while the request goes
   on decoding here.
2. After its next token, the request stops but keeps its KV, and the gateway is told which worker is the
   target.
3. The gateway starts the request on the target with this worker as the source, and the target pulls the rest.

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
    """Moves the requests of a worker that is shutting down to other decode workers."""

    def __init__(self, node: Node, engine_loop: EngineLoop) -> None:
        self._node = node
        self._engine_loop = engine_loop
        self._migrations: dict[RequestHandle, asyncio.Task[None]] = {}
        self._round_robin = itertools.count()

    def migrate_requests(self) -> bool:
        """Start migrating running requests to other workers, and return whether no request is left.

        This is called repeatedly while the worker drains before a shutdown. At most MAX_CONCURRENT_MIGRATIONS
        requests migrate at once. Requests that are queued, preempted or loading KV are rejected, so that the
        gateway retries them elsewhere. If no other decode worker can take requests, nothing is rejected or
        moved, and the requests go on here.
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
        """Return the other decode workers of the same model that can take over this worker's requests.

        Workers in this worker's zone are preferred. If there are none, the result is the workers in other
        zones that can connect to this worker. Those are left out while Redis is unreachable, because the
        network between the zones may be down too.
        """
        members, me = self._node.members, self._node.members.me
        peers = [m for m in members.ready("decode") if m.id != me.id and m.serves(me.model, me.revision)]
        peers = [m for m in peers if m.fingerprint == me.fingerprint]
        far = [] if members.redis_away else [m for m in peers if reaches(m.zone, me.zone)]
        return [m for m in peers if m.zone == me.zone] or far

    async def _migrate(self, handle: RequestHandle, target: Member) -> None:
        """Have the worker `target` copy the request's KV blocks, then stop the request so that it can move.

        The request keeps decoding on this worker during the copy. Afterwards, even if the copy failed, it
        stops at its next token, and keeps its pages until the remaining KV has been pulled.
        """
        message = write_for_prefetch(handle.message, handle.request.tokens)
        rpc_request = PrefetchRequest(sequence=message, source=self._node.address)
        # If the prefetch fails, the gateway picks a target, which then pulls all the blocks.
        with contextlib.suppress(grpc.aio.AioRpcError), activate_span(handle.caller):
            await DecodeStub(self._node.channels.get(target.address)).Prefetch(rpc_request)
            handle.migration_target = target.id
        self._engine_loop.submit(partial(setattr, handle.request, "hold_for_transfer", True))
