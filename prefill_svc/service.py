"""Runs a prefill worker, which computes a prompt, samples one token, and holds the KV for a decode worker."""

import grpc

from daybreak.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_engine.worker.gateway_stream import SequenceCall
from daybreak_engine.worker.serving import ModelLoader, load_model, serve_worker
from daybreak_engine.worker.worker import Worker
from kvstore.servicer import RpcContext


class PrefillService(PrefillServicer):
    """Implements the Prefill gRPC service on one worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, messages: object, context: RpcContext) -> None:  # type: ignore[override]
        """Serve one gateway's stream of sequences."""
        await self._worker.streams.serve(context, self._prefill)

    async def _prefill(self, call: SequenceCall) -> None:
        """Compute a prompt, and send the progress and the first sampled token to the gateway.

        The prompt's KV cache then stays allocated until a decode worker has pulled it or a timeout has
        passed. If the output is already complete after prefill, nothing is held.
        """
        worker, sequence = self._worker, call.start.sequence
        async with worker.accept("prefill", sequence, call.turn_away, hold_for_transfer=True) as handle:
            with worker.kv.sender.hold_for_transfer(sequence.id, handle) as transfer:
                if await worker.run(handle, call, transfer.record):
                    await transfer.lease.wait()


async def serve(
    settings: Settings, load: ModelLoader = load_model, drain_signal: DrainSignal | None = None
) -> None:
    """Run a prefill worker until it has drained or is cancelled."""

    def add_servicer(worker: Worker, server: grpc.aio.Server) -> None:
        add_PrefillServicer_to_server(PrefillService(worker), server)

    await serve_worker(settings, "prefill", load, add_servicer, drain_signal)
