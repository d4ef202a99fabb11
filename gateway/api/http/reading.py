"""Reads a REST request's body, within the limits on its size."""

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gateway.admission.tenant_limiter import TenantPermit
from gateway.requests.limits import MAX_REQUEST_BYTES


async def read_body(request: Request, permit: TenantPermit | None) -> bytes:
    """Read and return the whole body of an HTTP request. Raises HTTP 413 if the body is too large.

    Raises HTTP 400 if the client disconnects first. If `permit` is given, the bytes also count against the
    tenant's limit on the total size of its open requests, and a large request that exceeds it raises
    OverloadedError.
    """
    too_large = HTTPException(
        413, f"The body is over {MAX_REQUEST_BYTES >> 20} MiB. Send less, or smaller images."
    )
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if permit:
                permit.grow(len(piece))
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return bytes(body)
