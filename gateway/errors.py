"""Why a request failed, and how each front says so."""

import reprlib
from dataclasses import dataclass

from grpc import StatusCode

from daybreak_core.errors import RequestError


class NotFoundError(RequestError):
    """A model, a stream or a service that is not here."""


class ForbiddenError(RequestError):
    """It is for an admin key."""


class ServingError(Exception):
    """The request is sound, but was not served."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class UnavailableError(ServingError):
    """The mesh cannot serve the request now, but may later."""


class OverloadedError(ServingError):
    """The tenant's queue is full, or its quota is spent."""

    def __init__(self, message: str, code: str, retry_after: float) -> None:
        super().__init__(message, code)
        self.retry_after = retry_after
        self.model_name = ""  # Set once the request has been placed.


class DeadlineError(ServingError):
    """The client's own time limit has passed."""


class WorkerError(ServingError):
    """A worker failed in a way that another attempt would repeat."""


EXPECTED_ERRORS = (RequestError, ServingError)


@dataclass(frozen=True)
class Status:
    http: int
    grpc: StatusCode


_STATUSES: dict[type, Status] = {
    NotFoundError: Status(404, StatusCode.NOT_FOUND),
    ForbiddenError: Status(403, StatusCode.PERMISSION_DENIED),
    RequestError: Status(400, StatusCode.INVALID_ARGUMENT),
    OverloadedError: Status(429, StatusCode.RESOURCE_EXHAUSTED),
    UnavailableError: Status(503, StatusCode.UNAVAILABLE),
    DeadlineError: Status(408, StatusCode.DEADLINE_EXCEEDED),
    Exception: Status(500, StatusCode.INTERNAL),
}


def status_of(error: Exception) -> Status:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


# Unlike `repr`, it reads only the start of a long string or list.
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxlong = _SHORT_REPR.maxother = 80


def quoted(value: object) -> str:
    """A client's value, short enough for an error message, which gRPC sends as a header."""
    text = _SHORT_REPR.repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
