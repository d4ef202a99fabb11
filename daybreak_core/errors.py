"""Failures that a user can mend. Their text names the cause and the remedy, and needs no traceback."""

# The code of a call whose batch the model failed on. Any request in it, or the device, may be the cause.
STEP_FAILED = "step_failed"


class SetupError(Exception):
    """The service cannot start: a flag, the model, a port or Redis is at fault."""


class RequestError(Exception):
    """One request is at fault. It becomes a 400 or INVALID_ARGUMENT."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
