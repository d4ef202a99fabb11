"""Runs a prefill worker, which computes a prompt, samples one token, and holds the KV for a decode worker."""

import grpc

from daybreak.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from daybreak.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_engine.worker.serving import ModelLoader, load_model, serve_worker
from daybreak_engine.worker.worker import Worker
from kvstore.servicer import RpcContext


class PrefillService(PrefillServicer):
    """Implements the Prefill gRPC service on one worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, request: PrefillRequest, context: RpcContext) -> None:  # type: ignore[override]
        """Compute a prompt, and stream the progress and the first sampled token to the gateway.

        The call then stays open, and keeps the prompt's KV cache allocated, until a decode worker has pulled
        the KV cache or a timeout has passed. If the output is already complete after prefill, the call ends
        at once and holds nothing.
        """
        async with self._worker.accept(
            "prefill", request.sequence, context, hold_for_transfer=True
        ) as handle:
            with self._worker.kv_sender.hold_for_transfer(request.sequence.id, handle) as transfer:

                async def send(update: SequenceUpdate) -> None:
                    transfer.record(update)
                    await context.write(PrefillResponse(update=update))

                if first_token := await self._worker.run(handle, send):
                    await send(first_token)
                    await transfer.lease.wait()


async def serve(
    settings: Settings, load: ModelLoader = load_model, drain_signal: DrainSignal | None = None
) -> None:
    """Run a prefill worker until it has drained or is cancelled."""

    def add_servicer(worker: Worker, server: grpc.aio.Server) -> None:
        add_PrefillServicer_to_server(PrefillService(worker), server)

    await serve_worker(settings, "prefill", load, add_servicer, drain_signal)
