"""Sends one sequence to its prefill and decode workers, and merges their updates into one stream.

Both calls start at once, and the decode worker pulls the KV cache from the prefill worker. Each of them
reports the first token, so the client gets it without waiting for the transfer, and a frozen prefill worker
does not hold up a decode worker that has computed the prompt itself. `Choice.absorb` drops the duplicate.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from daybreak.v1 import sequence_pb2
from daybreak.v1.decode_pb2 import DecodeRequest
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.prefill_pb2 import PrefillRequest
from daybreak.v1.prefill_pb2_grpc import PrefillStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.zones import reaches
from daybreak_core.tasks import discard
from daybreak_core.telemetry.tracing import activate_span
from gateway.observability.spans import RequestTrace
from gateway.routing.attempts import AttemptError, Call, EmbeddingsLostError, classify_failure
from gateway.routing.costs import RoutePlan
from gateway.routing.router import Router


@dataclass(frozen=True)
class Migration:
    """Describes a running sequence that must move off a worker that is shutting down.

    That worker keeps the sequence's KV cache, for another worker to pull, as long as `call` stays open.
    """

    sequence_id: str
    source: Member
    call: Call
    target_id: str  # The worker that the source suggests for going on with the sequence.


class WorkerCall:
    """Reads the updates of one streaming Prefill or Decode call.

    While the call runs, this counts it in the worker's load and in the use of any link between zones, and
    records a trace span for it.
    """

    def __init__(
        self, worker: Member, start: Callable[[], Call], plan: RoutePlan, router: Router, trace: RequestTrace
    ) -> None:
        self.worker, self._router, self._trace = worker, router, trace
        self._span = trace.start_call(worker)
        with activate_span(self._span):
            self.call = start()
        self.is_exhausted = False  # Whether no further update is wanted from the call.
        self._is_in_prompt = True
        self._worker_load = router.loads.of[worker.id]
        self._accounting, self._transfer = contextlib.ExitStack(), contextlib.ExitStack()
        seconds = plan.seconds if worker is plan.prompt_worker else 0
        self._load = self._accounting.enter_context(router.loads.busy(worker, seconds))
        if plan.prefill and plan.prefill.zone != worker.zone:
            self._transfer.enter_context(router.links.transferring(worker, plan.prefill, plan.transfer_bytes))

    async def read(self) -> SequenceUpdate | None:
        """Return the worker's next update, or None if it has ended the stream.

        The update's load report is applied to the worker's load. If the call fails, this stops counting it
        and raises what `classify_failure` returns.
        """
        try:
            response: Any = await self.call.read()
        except grpc.aio.AioRpcError as error:
            raise self._failed(error) from error
        if response is grpc.aio.EOF:
            self.finish()
            return None
        update: SequenceUpdate = response.update
        if not update.held_for_transfer:
            self._worker_load.kv_is_full = update.kv_is_full
            if self._is_in_prompt:
                self._record_prompt_update(update)
        return update

    def finish(self, error: Exception | None = None) -> None:
        """Stop counting the call in the worker's load, and end its trace span. The gRPC call stays open."""
        self.is_exhausted = True
        self._transfer.close()
        self._accounting.close()
        self._trace.end(self._span, error)

    def _record_prompt_update(self, update: SequenceUpdate) -> None:
        is_prompt_done = bool(update.token_ids or update.finish_reason)
        self._load.record(update.load, is_prompt_done)
        if is_prompt_done:
            self._is_in_prompt = False
            self._transfer.close()
            if self._span.is_recording():
                self._span.add_event("first_token")
            # After its one token, a prefill worker only waits for its KV cache to be pulled.
            if self.worker.role == "prefill" and update.token_ids:
                self.finish()

    def _failed(self, error: grpc.aio.AioRpcError) -> Exception:
        failure = classify_failure(self._router, self.worker, error)
        self.finish(failure)
        return failure


class AttemptCalls:
    """Holds the open Prefill and Decode calls of one try at generating a sequence. `close` cancels them."""

    def __init__(self, router: Router, trace: RequestTrace) -> None:
        self._router, self._trace = router, trace
        self._calls: list[WorkerCall] = []
        self._reading: list[WorkerCall] = []  # The calls that may have more updates, prefill first.
        self._reads: dict[WorkerCall, asyncio.Task[SequenceUpdate | None]] = {}
        self._is_prefill_first = False
        self._sequence_id = ""
        self._holds: Sequence[Call] = ()
        self._migration: Migration | None = None  # Set when a draining worker asks for the sequence to move.
        self._kept_open: Call | None = None

    def start(
        self,
        plan: RoutePlan,
        sequence: sequence_pb2.Sequence,
        kv_source: Member | None,
        holds: Sequence[Call],
        timeout: float | None,
    ) -> None:
        """Start the Prefill call, the Decode call, or both, on the workers that `plan` names.

        The decode worker pulls the KV cache from `kv_source`: the prefill worker, or the worker that the
        sequence migrates from. `holds` are the open calls that keep the sequence's image embeddings and its
        uploaded prompt and constraints available. `read` cancels them if a worker cannot get such an input.
        """
        router, self._sequence_id, self._holds = self._router, sequence.id, holds
        if plan.prefill:
            prefill = PrefillStub(router.channel(plan.prefill)).Prefill
            self._add(
                plan.prefill, partial(prefill, PrefillRequest(sequence=sequence), timeout=timeout), plan
            )
        if plan.decode:
            request = DecodeRequest(sequence=sequence)
            if kv_source and reaches(plan.decode.zone, kv_source.zone):
                request.source = kv_source.address
            # Only the prefill worker reports prompt logprobs, and they must come before any token.
            if plan.prefill and sequence.sampling.HasField("prompt_logprobs"):
                request.sequence.sampling.ClearField("prompt_logprobs")
                self._is_prefill_first = True
            decode = DecodeStub(router.channel(plan.decode)).Decode
            self._add(plan.decode, partial(decode, request, timeout=timeout), plan)

    async def read(self) -> SequenceUpdate | None:
        """Return the next update from either worker, or None if a draining worker asks to move the sequence.

        After None, that worker is excluded from routing, and `take_migration` describes the move. Raises
        AttemptError if a call fails in a way that a retry may fix, or if all streams have ended. Other
        failures raise what `classify_failure` returns.
        """
        while self._reading:
            try:
                if self._is_prefill_first or (len(self._reading) == 1 and not self._reads):
                    call = self._reading[0]  # The path of nearly every token, which takes no extra task.
                    update = await call.read()
                else:
                    call = await self._first_with_update()
                    update = self._reads.pop(call).result()
            except EmbeddingsLostError:
                # The call that kept the lost input may still look open. Cancel them all, so that the next
                # attempt sends the inputs again.
                for hold in self._holds:
                    hold.cancel()
                raise
            if call.is_exhausted:
                self._reading.remove(call)
            if update is None:
                continue
            if update.held_for_transfer:
                self._router.exclude(call.worker)
                self._migration = Migration(
                    self._sequence_id, call.worker, call.call, update.migration_target
                )
                return None
            return update
        raise AttemptError("the workers ended their streams before the reply")

    def take_migration(self) -> Migration | None:
        """Return the migration that a draining worker asked for, or None.

        `close` then leaves the call to that worker open, so the caller must cancel `Migration.call` later.
        """
        self._kept_open = self._migration.call if self._migration else None
        return self._migration

    def close(self) -> None:
        while self._reads:
            discard(self._reads.popitem()[1])
        for each in self._calls:
            each.finish()
            if each.call is not self._kept_open:
                each.call.cancel()

    def _add(self, worker: Member, start: Callable[[], Call], plan: RoutePlan) -> None:
        call = WorkerCall(worker, start, plan, self._router, self._trace)
        self._calls.append(call)
        self._reading.append(call)

    async def _first_with_update(self) -> WorkerCall:
        """Read all calls concurrently, and return the first to answer. Its result stays in `_reads`."""
        for call in self._reading:
            if call not in self._reads:
                self._reads[call] = asyncio.create_task(call.read())
        await asyncio.wait(self._reads.values(), return_when=asyncio.FIRST_COMPLETED)
        return next(call for call in self._reading if self._reads[call].done())
