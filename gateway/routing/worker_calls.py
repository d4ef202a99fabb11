"""Starts one sequence on its prefill and decode workers, and merges their output.

Both calls start at once, and the decode worker pulls the KV cache from the prefill worker. Each of them
reports the first token, so the client gets it without waiting for the transfer, and a frozen prefill worker
does not hold up a decode worker that has computed the prompt itself. `Choice.absorb` drops the duplicate.

A call here is one sequence on a worker's stream. The stream's reader runs all the code that handles output,
and the choice's own task sleeps in `AttemptCalls.wait` until the attempt is over.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import grpc

from daybreak.v1 import sequence_pb2
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak.v1.worker_stream_pb2 import SequenceStart
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.zones import reaches
from daybreak_core.telemetry.parent_span import write_parent_span
from gateway.observability.spans import RequestTrace
from gateway.routing.attempts import AttemptError, Call, EmbeddingsLostError, classify_failure
from gateway.routing.costs import RoutePlan
from gateway.routing.delivery import Delivery
from gateway.routing.router import Router
from gateway.routing.worker_stream import StartedSequence


@dataclass(frozen=True)
class Migration:
    """Describes a running sequence that must move off a worker that is shutting down.

    That worker keeps the sequence's KV cache, for another worker to pull, until `call` is cancelled.
    """

    sequence_id: str
    source: Member
    call: StartedSequence
    target_id: str  # The worker that the source suggests for going on with the sequence.


class WorkerCall:
    """Runs a sequence on one worker, and listens to its output on behalf of an attempt.

    While the call runs, this counts it in the worker's load and in the use of any link between zones, and
    records a trace span for it.
    """

    def __init__(
        self, attempt: "AttemptCalls", worker: Member, start: SequenceStart, plan: RoutePlan
    ) -> None:
        router, self._trace = attempt.router, attempt.trace
        self.worker, self._attempt = worker, attempt
        self.is_exhausted = False  # Whether no further output is wanted from the call.
        # Whether plain tokens go straight to the sink. Until then they are turned into updates.
        self._is_direct = False
        self._choice, self._add_token = attempt.delivery.choice, attempt.delivery.sink.add_token
        self._next_offset = 0  # In the reply, of this worker's next token. Not kept once `_is_direct`.
        self._is_in_prompt = True
        self._span = self._trace.start_call(worker)
        write_parent_span(self._span, start.parent_span)
        self.call = router.streams.to(worker).start(start, self)
        self._load = router.loads.busy(worker, plan.seconds if worker is plan.prompt_worker else 0)
        self._transfer: contextlib.ExitStack | None = None
        if plan.prefill and plan.prefill.zone != worker.zone:
            self._transfer = contextlib.ExitStack()
            self._transfer.enter_context(router.links.transferring(worker, plan.prefill, plan.transfer_bytes))

    def on_token(self, token_id: int) -> None:
        if self._is_direct:  # The path of nearly every token.
            self._add_token(self._choice, token_id)
            if self._choice.finish_reason:
                self._attempt.end()
        else:
            self.on_update(SequenceUpdate(offset=self._next_offset, token_ids=[token_id]))

    def on_update(self, update: SequenceUpdate) -> None:
        if self.is_exhausted:
            return
        attempt, num_tokens = self._attempt, len(update.token_ids)
        if num_tokens:
            self._next_offset = update.offset + num_tokens
        if self._is_in_prompt and not update.held_for_transfer:
            self._record_prompt_update(is_prompt_done=bool(num_tokens or update.finish_reason))
        attempt.in_order(self, partial(attempt.add, self, update))
        if num_tokens and self.worker.role == "prefill":
            self.on_end(None)  # After its one token, it only waits for its KV cache to be pulled.
        elif num_tokens and attempt.takes_plain_tokens:
            self._is_direct = True

    def on_end(self, error: grpc.aio.AioRpcError | None) -> None:
        if not self.is_exhausted:
            failure = classify_failure(self._attempt.router, self.worker, error) if error else None
            if failure:
                failure.__cause__ = error
            self.finish(failure)
            self._attempt.in_order(self, partial(self._attempt.remove, self, failure))

    def on_fault(self, error: Exception) -> None:
        self._attempt.end(error)

    def finish(self, error: Exception | None = None) -> None:
        """Ignore further output, stop counting the call in the worker's load, and end its trace span.

        The worker keeps the sequence. Later calls do nothing.
        """
        if self.is_exhausted:
            return
        if self._is_direct:
            self._attempt.delivery.count_direct_tokens()
        self.is_exhausted, self._is_direct = True, False
        self._end_transfer()
        self._load.close()
        self._trace.end(self._span, error)

    def _record_prompt_update(self, *, is_prompt_done: bool) -> None:
        self._load.record(self.call.stream.load, is_prompt_done)
        if is_prompt_done:
            self._is_in_prompt = False
            self._end_transfer()
            if self._span.is_recording():
                self._span.add_event("first_token")

    def _end_transfer(self) -> None:
        if self._transfer:
            self._transfer.close()


class AttemptCalls:
    """Holds the prefill and decode calls of one try at generating a sequence, whose output `delivery` gets.

    Use it as a context manager. Leaving the block cancels the calls.
    """

    def __init__(self, router: Router, trace: RequestTrace, delivery: Delivery) -> None:
        self.router, self.trace, self.delivery = router, trace, delivery
        self._calls: list[WorkerCall] = []
        self._num_running = 0
        # While the prefill worker's output must come first: what to do afterwards with the decode worker's.
        self._deferred: list[Callable[[], None]] | None = None
        self._sequence_id = ""
        self._holds: Sequence[Call] = ()
        self._over = asyncio.Event()
        self._error: Exception | None = None
        self._migration: Migration | None = None  # Set when a draining worker asks for the sequence to move.
        self._kept_open: StartedSequence | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        for each in self._calls:
            if each.call is not self._kept_open:
                each.call.cancel()
        # These refer back to this object, and the cycles would keep the request in memory.
        self._calls, self._deferred, self._error = [], None, None

    def start(
        self,
        plan: RoutePlan,
        sequence: sequence_pb2.Sequence,
        kv_source: Member | None,
        holds: Sequence[Call],
        timeout: float | None,
    ) -> None:
        """Start the sequence on the prefill worker, the decode worker, or both, as `plan` says.

        The decode worker pulls the KV cache from `kv_source`: the prefill worker, or the worker that the
        sequence migrates from. `holds` are the open calls that keep the sequence's image embeddings and its
        uploaded prompt and constraints available. They are cancelled if a worker cannot get such an input.
        """
        self._sequence_id, self._holds = sequence.id, holds
        start = SequenceStart(sequence=sequence, timeout_seconds=timeout)
        if plan.prefill:
            self._calls.append(WorkerCall(self, plan.prefill, start, plan))
        if plan.decode:
            if kv_source and reaches(plan.decode.zone, kv_source.zone):
                start.source = kv_source.address
            # Only the prefill worker reports prompt logprobs, and they must come before any token.
            if plan.prefill and sequence.sampling.HasField("prompt_logprobs"):
                start.sequence.sampling.ClearField("prompt_logprobs")
                self._deferred = []
            self._calls.append(WorkerCall(self, plan.decode, start, plan))
        self._num_running = len(self._calls)

    async def wait(self) -> Migration | None:
        """Wait until the choice has finished and return None, or until a draining worker asks to move it.

        In a migration, that worker is excluded from routing, and the caller must cancel `Migration.call`
        later. Raises AttemptError if a call fails in a way that a retry may fix, or if all calls end before
        the reply. Other failures raise what `classify_failure` returns, or what the sink raised.
        """
        await self._over.wait()
        if self._error:
            raise self._error
        self._kept_open = self._migration.call if self._migration else None
        return self._migration

    # The calls' side.

    @property
    def takes_plain_tokens(self) -> bool:
        """Whether the decode worker's plain tokens may go straight to the sink from now on."""
        return self._deferred is None and not self.delivery.is_watching and not self._over.is_set()

    def in_order(self, call: WorkerCall, handle: Callable[[], None]) -> None:
        """Run `handle`, which deals with an event of `call`, now or once the prefill worker is done."""
        if self._deferred is not None and call.worker.role == "decode":
            self._deferred.append(handle)
        elif not self._over.is_set():
            handle()

    def add(self, call: WorkerCall, update: SequenceUpdate) -> None:
        """Deliver a worker's update, and end the attempt if the choice has finished or must migrate."""
        if update.held_for_transfer:
            self.delivery.flush()
            self.router.exclude(call.worker)
            self._migration = Migration(self._sequence_id, call.worker, call.call, update.migration_target)
        else:
            self.delivery.add(update)
        if self._migration or self.delivery.choice.finish_reason:
            self.end()

    def remove(self, call: WorkerCall, failure: Exception | None) -> None:
        """Deal with the end of a call. The attempt fails if the call has failed, or if it was the last."""
        self._num_running -= 1
        if isinstance(failure, EmbeddingsLostError):
            # The call that kept the lost input may still look open. Cancel them all, so that the next
            # attempt sends the inputs again.
            for hold in self._holds:
                hold.cancel()
        if failure or not self._num_running:
            self.end(failure or AttemptError("the workers ended their streams before the reply"))
        deferred, self._deferred = self._deferred, None
        for handle in deferred or ():
            self.in_order(call, handle)

    def end(self, error: Exception | None = None) -> None:
        """Unless the attempt is over, ignore further output, and have `wait` return or raise `error`."""
        if not self._over.is_set():
            self._error = error
            self._over.set()
            for call in self._calls:
                call.finish()
