"""Classifies a failed call to a worker: as the client's fault, as a fault worth a retry, or as fatal."""

import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, cast

import grpc

from daybreak.errors import ERROR_CODE_KEY, SHUTTING_DOWN
from daybreak.v1.decode_pb2 import DecodeRequest, DecodeResponse
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from daybreak.v1.prefill_pb2_grpc import PrefillStub
from daybreak.v1.sequence_pb2 import Sampling, Sequence
from daybreak_core.errors import STEP_FAILED, RequestError
from daybreak_core.mesh.membership import Member
from daybreak_core.tasks import closing_responses
from gateway.errors import DeadlineError, WorkerError
from gateway.routing.router import Router

logger = logging.getLogger(__name__)

UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

Call = grpc.aio.UnaryStreamCall[Any, Any]


class AttemptError(Exception):
    """Another attempt may succeed."""

    kind = "worker_lost"  # In metrics and traces.

    def __init__(self, reason: str, lost: Member | None = None) -> None:
        super().__init__(reason)
        self.lost = lost  # The worker that fell silent under it.


class EmbeddingsLostError(AttemptError):
    """A sound worker could not fetch an image's embeddings."""

    kind = "embeddings_lost"


class StepError(AttemptError):
    """The model raised. Another worker, or another batch, may do better."""

    kind = "step_failed"

    def __init__(self, reason: str, worker: Member) -> None:
        super().__init__(reason)
        self.worker = worker


class TurnedAwayError(AttemptError):
    """The worker drains, or was gone before the call. The request is not to blame."""

    kind = "turned_away"

    def __init__(self, reason: str, worker: Member) -> None:
        super().__init__(reason)
        self.worker = worker


def without_addresses(reason: object) -> str:
    """For a client: gRPC's words name the peer's HOST:PORT, which only admins may know."""
    return re.sub(r"(?<![^\s(])[^\s(]+:\d{2,5}\b", "a peer", str(reason))


@contextlib.contextmanager
def blaming(router: Router, worker: Member) -> Iterator[None]:
    """Turn a failed call into the fault of the client, of this attempt or of the worker."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        status, details = error.code(), error.details() or ""
        code = dict(iter(error.trailing_metadata() or ())).get(ERROR_CODE_KEY)
        if status == grpc.StatusCode.INVALID_ARGUMENT:
            message = details or f"{worker.id} refused the request."
            raise RequestError(message, code=str(code) if code else None) from error
        if status == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise deadline_error() from error
        reason = f"{worker.id} answered {status.name} ({details})"
        if status == grpc.StatusCode.ABORTED:
            raise EmbeddingsLostError(reason) from error
        if code == STEP_FAILED:
            raise StepError(reason, worker) from error
        if status not in UNREACHABLE:
            logger.error("A request failed: %s.", reason)
            message = f"The request failed: {without_addresses(reason)}. See that worker's log."
            raise WorkerError(message) from error
        (router.suspect if code == SHUTTING_DOWN else router.suspect_link)(worker)
        # Only gRPC's words tell that a call was never sent. Should they change, it counts as a loss.
        if code == SHUTTING_DOWN or details.startswith("failed to connect"):
            raise TurnedAwayError(reason, worker) from error
        raise AttemptError(reason, worker) from error


async def run_control(router: Router, worker: Member) -> None:
    """Have the worker answer a harmless one-token prompt, and raise an AttemptError if it cannot."""
    sampling = Sampling(max_tokens=2, top_p=1, repetition_penalty=1)  # The second token takes a decode step.
    sequence = Sequence(
        id=f"control.{secrets.token_hex(8)}", token_ids=[0], prompt_length=1, sampling=sampling
    )
    start: Callable[[], Call]
    if worker.role == "prefill":
        sequence.sampling.max_tokens = 1
        start = partial(PrefillStub(router.channel(worker)).Prefill, PrefillRequest(sequence=sequence))
    else:
        start = partial(DecodeStub(router.channel(worker)).Decode, DecodeRequest(sequence=sequence))
    call = start()
    try:
        with blaming(router, worker):
            async with closing_responses(call) as responses:
                async for response in cast(AsyncIterator[DecodeResponse | PrefillResponse], responses):
                    if response.update.finish_reason:
                        return
                    if response.update.offered:
                        break
    finally:
        call.cancel()
    raise TurnedAwayError(f"{worker.id} did not finish a control request", worker)


def deadline_error() -> DeadlineError:
    return DeadlineError("The reply was not complete in time. Give a longer timeout.", "deadline_exceeded")
