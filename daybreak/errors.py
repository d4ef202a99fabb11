"""What the client raises."""

# Internal: the trailing metadata in which a worker's refusal carries its error code to the gateway.
ERROR_CODE_KEY = "daybreak-error-code"


class DaybreakError(Exception):
    """Any failed request."""


class InvalidRequestError(DaybreakError):
    """The request is at fault. Sending it again will not help."""


class AuthenticationError(DaybreakError):
    """The API key is missing or wrong."""


class UnavailableError(DaybreakError):
    """The server cannot be reached, or cannot serve now. The request may be sent again."""


class DeadlineError(DaybreakError):
    """The reply was not complete within the client's `timeout`."""
