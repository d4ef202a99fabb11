"""Defines `RequestContext`, which holds the state of one request from its parsing to its end."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Self

from gateway.admission.queue import QueueEntry
from gateway.admission.tenant_limiter import TenantPermit
from gateway.admission.tenants import Tenant
from gateway.errors import deadline_error
from gateway.observability.spans import RequestTrace
from gateway.requests.request import GenerationRequest
from gateway.streaming.journal import Journal
from gateway.streaming.positions import StreamPosition

# The names of Daybreak's own HTTP headers, which gRPC uses as metadata keys.
SESSION_HEADER = "x-session-id"
ROUTE_HEADER = "x-daybreak-route"
REVISION_HEADER = "x-daybreak-revision"
WORKERS_HEADER = "x-daybreak-workers"


@dataclass(eq=False)
class RequestContext:
    """Holds one request's state: what the client asked for, and what the gateway has acquired for it.

    The REST or gRPC API creates the context and closes it when the request ends, usually by leaving
    `with context:`. That stops the request's work and releases all that it holds.
    """

    request: GenerationRequest
    # The request's share of its tenant's limits: an open request, the bytes of its body, and threads.
    permit: TenantPermit
    timeout: float | None = None
    # Requests with the same session go to the same workers, where that costs little.
    session: str = ""
    # Whether a `max_tokens` beyond the context length is lowered to fit, instead of being rejected.
    clamp_max_tokens: bool = False
    # An admin may choose the revision, whatever the traffic split, and the ids of the workers.
    chosen_revision: str = ""
    chosen_workers: frozenset[str] = frozenset()
    # A resumable stream has a journal. When it is resumed, `position` says how much the client has.
    journal: Journal | None = None
    position: StreamPosition = field(default_factory=lambda: StreamPosition([], set()))
    trace: RequestTrace = field(default_factory=RequestTrace)

    # The gateway fills in the remaining fields.
    id: str = field(init=False)
    # When the request first arrived, in Unix seconds. A resumed stream keeps its original time.
    created: int = field(init=False)
    arrival: float = field(init=False, default_factory=time.monotonic)
    # If set, this replaces the context length of the revision that serves the request.
    max_model_len: int | None = field(init=False, default=None)
    queue_entries: list[QueueEntry] = field(init=False, default_factory=list)  # One for each choice.
    # The fingerprint of the workers that began the reply. Workers with another one never continue it.
    fingerprint: str | None = field(init=False, default=None)
    route: str = field(init=False, default="")  # "split" or "local", as the first attempt was routed.
    # The callbacks that release what the request holds. They run when it ends, the last one first.
    cleanup: list[Callable[[], object]] = field(init=False, default_factory=list)
    # What the request has failed with, for those callbacks. It is set only while they run.
    error: BaseException | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if journal := self.journal:
            self.id, self.created = journal.request_id, journal.head.created
        else:
            self.id, self.created = secrets.token_hex(12), int(time.time())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        """End the request: stop its work and release what it holds. Later calls do nothing.

        `error` is what the request failed with, or None if it succeeded.
        """
        self.error = error
        try:
            self.release(keep=0)
        finally:
            self.error = None  # Its traceback refers to this object.

    def release(self, keep: int) -> None:
        """Run and remove all but the first `keep` of the `cleanup` callbacks, even if one of them raises."""
        while len(self.cleanup) > keep:
            try:
                self.cleanup.pop()()
            except BaseException:
                self.release(keep)
                raise

    def cancel(self) -> None:
        """End the request because its client has disconnected. Does nothing if it has already ended."""
        if self.cleanup:
            self.close(asyncio.CancelledError())

    @property
    def tenant(self) -> Tenant:
        return self.permit.tenant

    @property
    def is_resumed(self) -> bool:
        """Whether the request continues a stream that began on an earlier connection."""
        return self.journal is not None and self.journal.is_resumed

    @property
    def deadline(self) -> float | None:
        """The monotonic time at which the client's timeout expires, or None if it gave no timeout."""
        return None if self.timeout is None else self.arrival + self.timeout

    def until_deadline(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Return a context manager that cancels its block and raises DeadlineError at the deadline."""
        return contextlib.nullcontext() if self.deadline is None else _until(self.deadline)


@contextlib.asynccontextmanager
async def _until(deadline: float) -> AsyncIterator[None]:
    timeout = asyncio.timeout(deadline - time.monotonic())
    try:
        async with timeout:
            yield
    except TimeoutError:
        if timeout.expired():
            raise deadline_error() from None
        raise
