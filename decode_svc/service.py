"""Runs a decode worker, which streams a request's output tokens.

The worker first pulls the prompt's KV cache from another worker, or computes it.
"""

import asyncio

import grpc

from daybreak.v1.decode_pb2 import PrefetchRequest, PrefetchResponse
from daybreak.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.rpc import abort
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_core.tasks import first_of
from daybreak_engine.worker.gateway_stream import CallError, SequenceCall
from daybreak_engine.worker.serving import ModelLoader, load_model, serve_worker
from daybreak_engine.worker.worker import Worker
from decode_svc.pacing import Pacer, competes_with_prefill
from kvstore.servicer import RpcContext


class DecodeService(DecodeServicer):
    """Implements the Decode gRPC service on one worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Decode(self, messages: object, context: RpcContext) -> None:  # type: ignore[override]
        """Serve one gateway's stream of sequences."""
        await self._worker.streams.serve(context, self._decode)

    async def _decode(self, call: SequenceCall) -> None:
        """Send a request's output tokens until it finishes, or a drain migrates it to another worker.

        In a migration, the request's KV cache is held until the target has pulled it or a timeout has passed.
        """
        worker, sequence = self._worker, call.start.sequence
        async with worker.accept("decode", sequence, call.turn_away) as handle:
            if last := await worker.run(handle, call):
                # A drain is migrating the request. Its last token travels with the KV, and the migration
                # target reports it.
                with worker.kv.sender.hold_for_transfer(sequence.id, handle) as transfer:
                    transfer.record(last)
                    call.send(
                        SequenceUpdate(held_for_transfer=True, migration_target=handle.migration_target)
                    )
                    await transfer.lease.wait()

    async def Prefetch(self, request: PrefetchRequest, context: RpcContext) -> PrefetchResponse:
        """Copy a request's full KV blocks from a draining worker, before the request migrates to this one."""
        worker, rejected = self._worker, asyncio.Event()
        try:
            async with worker.accept("prefetch", request.sequence, rejected.set) as handle:
                await first_of(worker.kv.receiver.prefetch(handle, request.source), rejected.wait())
        except CallError as error:
            await abort(context, error.status, str(error))
        if rejected.is_set():
            await abort(context, grpc.StatusCode.UNAVAILABLE, "the worker is draining")
        return PrefetchResponse()


async def serve(
    settings: Settings, load: ModelLoader = load_model, drain_signal: DrainSignal | None = None
) -> None:
    """Run a decode worker until it has drained or is cancelled."""

    def add_servicer(worker: Worker, server: grpc.aio.Server) -> None:
        if worker.device == "cpu" and competes_with_prefill(settings):
            worker.engine_loop.pacing = Pacer().pause_after
        add_DecodeServicer_to_server(DecodeService(worker), server)

    await serve_worker(settings, "decode", load, add_servicer, drain_signal)
