"""Defines the errors that a request can end with, and the HTTP and gRPC status of each."""

import reprlib
from dataclasses import dataclass

from grpc import StatusCode

from daybreak_core.errors import RequestError


class NotFoundError(RequestError):
    """Reports that the request names a model, revision, stream or service that does not exist here."""


class ForbiddenError(RequestError):
    """Reports that the request needs an admin key."""


class ServingError(Exception):
    """Reports that a valid request could not be served. `code` is the error code that the client sees.

    With None, the error has no code of its own.
    """

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class UnavailableError(ServingError):
    """Reports that the server cannot serve the request now, but may be able to later (HTTP 503)."""


class OverloadedError(ServingError):
    """Rejects a request that is over one of its tenant's limits, with the seconds to wait before a retry.

    `retry_after` holds those seconds. The APIs answer with HTTP 429 or RESOURCE_EXHAUSTED.
    """

    def __init__(self, message: str, code: str, retry_after: float) -> None:
        super().__init__(message, code)
        self.retry_after = retry_after
        self.model_name = ""  # For the metrics. It is set once the request's model is known.


class DeadlineError(ServingError):
    """Reports that the client's own timeout has expired."""


class WorkerError(ServingError):
    """Reports that a worker failed in a way that a retry would repeat."""


EXPECTED_ERRORS = (RequestError, ServingError)


def deadline_error() -> DeadlineError:
    """Return the error for a request whose client's timeout has expired."""
    return DeadlineError("The reply was not complete in time. Give a longer timeout.", "deadline_exceeded")


@dataclass(frozen=True)
class Status:
    """Holds the HTTP and gRPC status codes for one kind of error."""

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
    """Return the HTTP and gRPC status codes for an error: 500 and INTERNAL if its type has no others."""
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


# Unlike `repr`, this reads only the start of a long string or list.
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _SHORT_REPR.maxlong = _SHORT_REPR.maxother = 80


def quoted(value: object) -> str:
    """Return the `repr` of a client's value for an error message, cut to 80 characters.

    Messages must be short because gRPC sends them as headers.
    """
    text = _SHORT_REPR.repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
