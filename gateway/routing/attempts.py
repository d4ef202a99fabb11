"""Classifies a failed call to a worker: as the client's fault, as a fault worth a retry, or as fatal."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import Iterator
from typing import Any

import grpc

from daybreak.errors import ERROR_CODE_KEY, SHUTTING_DOWN
from daybreak.v1.sequence_pb2 import Sampling, Sequence, SequenceUpdate
from daybreak.v1.worker_stream_pb2 import SequenceStart
from daybreak_core.errors import STEP_FAILED, RequestError
from daybreak_core.mesh.membership import Member
from gateway.errors import WorkerError, deadline_error
from gateway.routing.router import Router

logger = logging.getLogger(__name__)

UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

Call = grpc.aio.UnaryStreamCall[Any, Any]


class AttemptError(Exception):
    """Reports that one try at generating a sequence failed, and that a retry on other workers may succeed."""

    kind = "worker_lost"  # The reason that metrics and traces give.

    def __init__(self, reason: str, lost: Member | None = None) -> None:
        super().__init__(reason)
        self.lost = lost  # The worker that became unreachable during the attempt, if any.


class EmbeddingsLostError(AttemptError):
    """Reports that a healthy worker could not get an input that was sent ahead of the sequence.

    The input is an image's embeddings, or a prompt or sampling constraints that several choices share.
    """

    kind = "embeddings_lost"


class StepError(AttemptError):
    """Reports that the model raised an exception in an engine step. Another worker or batch may succeed."""

    kind = "step_failed"

    def __init__(self, reason: str, worker: Member) -> None:
        super().__init__(reason)
        self.worker = worker


class TurnedAwayError(AttemptError):
    """Reports that the worker is draining, or was gone before the call, so the request is not to blame."""

    kind = "turned_away"

    def __init__(self, reason: str, worker: Member) -> None:
        super().__init__(reason)
        self.worker = worker


def without_addresses(reason: object) -> str:
    """Return `str(reason)` with each HOST:PORT replaced by "a peer". Only admins may learn addresses."""
    return re.sub(r"(?<![^\s(])[^\s(]+:\d{2,5}\b", "a peer", str(reason))


def classify_failure(router: Router, worker: Member, error: grpc.aio.AioRpcError) -> Exception:
    """Return the exception for a failed call to a worker, and exclude the worker if it is unreachable.

    Excluding stops routing to the worker until it answers again. It also applies to a worker that is shutting
    down, and an unreachable worker in another zone or on another host takes that zone's or host's other
    workers with it.

    An AttemptError means that a retry may succeed. Any other exception means that no retry on this revision's
    workers is worthwhile.
    """
    status, details = error.code(), error.details() or ""
    code = dict(iter(error.trailing_metadata() or ())).get(ERROR_CODE_KEY)
    if status == grpc.StatusCode.INVALID_ARGUMENT:
        return RequestError(details or f"{worker.id} refused the request.", code=str(code) if code else None)
    if status == grpc.StatusCode.DEADLINE_EXCEEDED:
        return deadline_error()
    reason = f"{worker.id} answered {status.name} ({details})"
    if status == grpc.StatusCode.ABORTED:
        return EmbeddingsLostError(reason)
    if code == STEP_FAILED:
        return StepError(reason, worker)
    if status not in UNREACHABLE:
        logger.error("A request failed: %s.", reason)
        return WorkerError(f"The request failed: {without_addresses(reason)}. See that worker's log.")
    (router.exclude if code == SHUTTING_DOWN else router.exclude_with_neighbours)(worker)
    # Only gRPC's message tells that a call was never sent. Should it change, this counts as a lost worker.
    if code == SHUTTING_DOWN or details.startswith("failed to connect"):
        return TurnedAwayError(reason, worker)
    return AttemptError(reason, worker)


@contextlib.contextmanager
def classifying_failures(router: Router, worker: Member) -> Iterator[None]:
    """Replace a gRPC error from the block with the exception that `classify_failure` returns for it."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise classify_failure(router, worker, error) from error


async def run_control(router: Router, worker: Member) -> None:
    """Test that a worker is healthy by having it serve a harmless one-token prompt.

    Returns normally if the worker finishes the request. A failed call raises what `classify_failure` returns,
    which is usually an AttemptError, and may exclude the worker. A call that ends early raises
    TurnedAwayError. There is no timeout.
    """
    max_tokens = 1 if worker.role == "prefill" else 2  # The second token takes a decode step.
    sampling = Sampling(max_tokens=max_tokens, top_p=1, repetition_penalty=1)
    sequence = Sequence(
        id=f"control.{secrets.token_hex(8)}", token_ids=[0], prompt_length=1, sampling=sampling
    )
    listener = _ControlListener()
    call = router.streams.to(worker).start(SequenceStart(sequence=sequence), listener)
    try:
        await listener.ended.wait()
    finally:
        call.cancel()
    if listener.error:
        raise classify_failure(router, worker, listener.error) from listener.error
    if not listener.has_finished:
        raise TurnedAwayError(f"{worker.id} did not finish a control request", worker)


class _ControlListener:
    """Records how a worker ended the request of `run_control`."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.has_finished = False
        self.error: grpc.aio.AioRpcError | None = None

    def on_token(self, token_id: int) -> None:
        pass

    def on_update(self, update: SequenceUpdate) -> None:
        self.has_finished = bool(update.finish_reason)
        if update.held_for_transfer:
            self.ended.set()

    def on_end(self, error: grpc.aio.AioRpcError | None) -> None:
        self.error = error
        self.ended.set()

    def on_fault(self, error: Exception) -> None:
        self.ended.set()
