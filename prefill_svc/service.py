"""The prefill service: computes a prompt, draws one token, and offers the state to a decode worker."""

import grpc

from daybreak.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from daybreak.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.shutdown import Departure
from daybreak_core.settings import Settings
from daybreak_engine.worker.serving import Load, load_model, serve_worker
from daybreak_engine.worker.worker import Worker
from kvstore.servicer import Context


class Servicer(PrefillServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Prefill(self, request: PrefillRequest, context: Context) -> None:  # type: ignore[override]
        async with self._worker.accept("prefill", request.sequence, context, park=True) as job:
            with self._worker.store.offer(request.sequence.id, job) as offer:

                async def send(update: SequenceUpdate) -> None:
                    offer.record(update)
                    await context.write(PrefillResponse(update=update))

                if first_token := await self._worker.run(job, send):
                    await send(first_token)
                    await offer.lease.wait()


async def serve(settings: Settings, load: Load = load_model, departure: Departure | None = None) -> None:
    def add_servicer(worker: Worker, server: grpc.aio.Server) -> None:
        add_PrefillServicer_to_server(Servicer(worker), server)

    await serve_worker(settings, "prefill", load, add_servicer, departure)
