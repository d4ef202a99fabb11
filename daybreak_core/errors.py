"""Defines the errors that a user can fix. Each message names the cause and the remedy."""

# The error code of a request that was in a batch whose forward pass failed. The cause may be any request in
# that batch, or the device.
STEP_FAILED = "step_failed"


class SetupError(Exception):
    """Reports that a command or a service cannot start, because of a flag, the model, a port or Redis."""


class RequestError(Exception):
    """Reports an invalid request, and becomes HTTP 400 or gRPC INVALID_ARGUMENT.

    `param` names the field at fault, and `code` is a machine-readable reason, as in OpenAI's error objects.
    """

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
