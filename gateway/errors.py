"""Why a request failed, beyond `RequestError`, in terms that each front maps to its own codes."""

from mesh.errors import RequestError


class UnknownModelError(RequestError):
    """404 or NOT_FOUND."""


class UnavailableError(Exception):
    """The mesh cannot serve the request now, but may later: 503 or UNAVAILABLE."""


class WorkerError(Exception):
    """A worker failed in a way that another attempt would repeat: 500 or INTERNAL."""


def quoted(value: object) -> str:
    """A client's value, short enough for an error message, which gRPC sends as a header."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
