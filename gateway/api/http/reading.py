"""Reads a REST request's body, within the limits on its size."""

from fastapi import Request
from starlette.exceptions import HTTPException

from gateway.admission.tenant_limiter import TenantPermit
from gateway.requests.limits import MAX_REQUEST_BYTES


async def read_body(request: Request, permit: TenantPermit | None) -> bytes:
    """Read and return the whole body of an HTTP request. Raises HTTP 413 if the body is too large.

    Raises HTTP 400 if the client disconnects first. If `permit` is given, the bytes also count against the
    tenant's limit on the total size of its open requests, and a large request that exceeds it raises
    OverloadedError.
    """
    for name, value in request.scope["headers"]:
        if name == b"content-length":
            _check_size(int(value))
    body = bytearray()
    while (message := await request.receive())["type"] == "http.request":
        body += message["body"]
        if permit:
            permit.grow(len(message["body"]))
        _check_size(len(body))
        if not message["more_body"]:
            return bytes(body)
    raise HTTPException(400, "The body was cut short.")


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(
            413, f"The body is over {MAX_REQUEST_BYTES >> 20} MiB. Send less, or smaller images."
        )
