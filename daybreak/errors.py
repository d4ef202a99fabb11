"""Defines the exceptions that the client raises."""

# The keys of a failed call's trailing metadata. UNAVAILABLE with no error code means that the connection
# failed.
ERROR_CODE_KEY = "daybreak-error-code"
RETRY_KEY = "grpc-retry-pushback-ms"
# The error code of a service that is shutting down. The request can be sent to another.
SHUTTING_DOWN = "shutting_down"


class DaybreakError(Exception):
    """Raised when a request fails. All of the client's other errors derive from this class."""


class InvalidRequestError(DaybreakError):
    """Raised when the request is invalid, or names something that does not exist. Retrying will not help."""


class AuthenticationError(DaybreakError):
    """Raised when the API key is missing or wrong."""


class OverloadedError(DaybreakError):
    """Raised when the server's queue is full or a quota is used up. Retry after `retry_after` seconds."""

    def __init__(self, message: str | None, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnavailableError(DaybreakError):
    """Raised when the server cannot be reached or cannot serve at the moment. The request may be retried."""


class DeadlineError(DaybreakError):
    """Raised when the reply is not complete within the client's `timeout`."""
