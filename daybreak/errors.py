"""What the client raises."""

# The trailing metadata of a refusal. Without a code, UNAVAILABLE means that the connection failed.
ERROR_CODE_KEY = "daybreak-error-code"
RETRY_KEY = "grpc-retry-pushback-ms"
# The code of a service that is leaving. Another can take the request.
SHUTTING_DOWN = "shutting_down"


class DaybreakError(Exception):
    """Any failed request."""


class InvalidRequestError(DaybreakError):
    """The request is at fault. Sending it again will not help."""


class AuthenticationError(DaybreakError):
    """The API key is missing or wrong."""


class OverloadedError(DaybreakError):
    """The queue is full or a quota is spent. Send the request again after `retry_after` seconds."""

    def __init__(self, message: str | None, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnavailableError(DaybreakError):
    """The server cannot be reached, or cannot serve now. The request may be sent again."""


class DeadlineError(DaybreakError):
    """The reply was not complete within the client's `timeout`."""
