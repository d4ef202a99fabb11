"""The decode service: takes a sequence over, or computes it from nothing, and streams its reply."""

import grpc

from daybreak.v1.decode_pb2 import DecodeRequest, DecodeResponse, PrefetchRequest, PrefetchResponse
from daybreak.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.shutdown import Departure
from daybreak_core.settings import Settings
from daybreak_engine.worker.serving import Load, load_model, serve_worker
from daybreak_engine.worker.worker import Worker
from decode_svc.pacing import Pacer, competes_with_prefill
from kvstore.servicer import Context


class Servicer(DecodeServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        async def send(update: SequenceUpdate) -> None:
            await context.write(DecodeResponse(update=update))

        async with self._worker.accept("decode", request.sequence, context) as job:
            if last := await self._worker.run(job, send, request.source):
                # A drain has parked it. The last token travels with the state, and its heir reports it.
                with self._worker.store.offer(request.sequence.id, job) as offer:
                    offer.record(last)
                    await send(SequenceUpdate(offered=True, heir=job.heir))
                    await offer.lease.wait()

    async def Prefetch(self, request: PrefetchRequest, context: Context) -> PrefetchResponse:
        async with self._worker.accept("prefetch", request.sequence, context) as job:
            await self._worker.loader.prefetch(job, request.source)
        return PrefetchResponse()


async def serve(settings: Settings, load: Load = load_model, departure: Departure | None = None) -> None:
    def add_servicer(worker: Worker, server: grpc.aio.Server) -> None:
        if worker.device == "cpu" and competes_with_prefill(settings):
            worker.driver.pacing = Pacer().pause_after
        add_DecodeServicer_to_server(Servicer(worker), server)

    await serve_worker(settings, "decode", load, add_servicer, departure)
