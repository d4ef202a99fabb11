"""The prefill service: computes a prompt, draws one token, and offers the state to a decode worker."""

import grpc

from daybreak.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from daybreak.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from daybreak.v1.sequence_pb2 import SequenceUpdate
from mesh.settings import Settings
from worker.store import Context
from worker.worker import Load, Worker, load_model, serve_worker


class Servicer(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, request: PrefillRequest, context: Context) -> None:  # type: ignore[override]
        async with self._worker.accept(request.sequence, context, park=True) as job:
            with self._worker.store.offer(request.sequence.id, job) as offer:

                async def send(update: SequenceUpdate) -> None:
                    offer.record(update)
                    await context.write(PrefillResponse(update=update))

                await self._worker.run(job, request.sequence, send)
                if not offer.gained.finish_reason:
                    await offer.lease.wait()


async def serve(settings: Settings, load: Load = load_model) -> None:
    def add_servicer(worker: Worker, server: grpc.aio.Server) -> None:
        add_PrefillServicer_to_server(Servicer(worker), server)

    await serve_worker(settings, "prefill", load, add_servicer)
