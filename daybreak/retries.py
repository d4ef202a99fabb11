"""One request's way through gateways: which call to make next, and whether to make another.

It does no I/O, so the blocking client and its asyncio twin share it.
"""

import re
import time
from collections.abc import Sequence
from typing import Any

import grpc

from daybreak.errors import (
    ERROR_CODE_KEY,
    RETRY_KEY,
    SHUTTING_DOWN,
    AuthenticationError,
    DaybreakError,
    DeadlineError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from daybreak.replies import Delta, read_delta
from daybreak.v1.inference_pb2 import GenerateRequest, GenerateResponse, ResumeRequest

DEFAULT_ADDRESS = "127.0.0.1:50051"
# Without a `timeout`, how long a broken stream looks for a gateway, and how often.
RESUME_SECONDS, ROUND_SECONDS = 60.0, 0.2

_ERRORS: dict[grpc.StatusCode, type[DaybreakError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
}
# How a connection breaks: by itself, as a server stops, or as a proxy resets the stream.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class Gateways:
    def __init__(self, address: str | Sequence[str], api_key: str | None, timeout: float | None) -> None:
        self.addresses = [address] if isinstance(address, str) else list(address)
        if not self.addresses:
            raise ValueError(f"Give at least one address, such as {DEFAULT_ADDRESS}.")
        for given in self.addresses:
            if re.match("https?://", given):
                raise ValueError(f"{given} is a REST address. Give the gRPC one, such as {DEFAULT_ADDRESS}.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("`api_key` must be ASCII on one line.")
        self.metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self.timeout = timeout
        self.preferred = 0  # Requests stay with one gateway until it fails.


class Course:
    def __init__(self, gateways: Gateways, request: Any, method: str = "Generate") -> None:
        self.complete = False
        self._gateways, self._request, self._method = gateways, request, method
        self._resumable = isinstance(request, GenerateRequest) and request.resumable
        self._current = gateways.preferred
        self._deadline = None if gateways.timeout is None else time.monotonic() + gateways.timeout
        self._resumption: ResumeRequest | None = None
        self._failures = 0
        self._failing_since = 0.0

    def call(self, stubs: Sequence[Any]) -> Any:
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        stub = stubs[self._current]
        method, request = (
            (stub.Resume, self._resumption)
            if self._resumption
            else (getattr(stub, self._method), self._request)
        )
        return method(request, timeout=timeout, metadata=self._gateways.metadata)

    def read(self, response: GenerateResponse) -> Delta:
        delta = read_delta(response)
        if self._resumption is None:
            self._resumption = ResumeRequest(
                request_id=delta.request_id, offsets=[0] * max(self._request.n, 1)
            )
        if delta.progress is None:
            self._resumption.offsets[delta.index] = delta.offset + len(delta.token_ids)
        if delta.finish_reason:
            self._resumption.finished.append(delta.index)
        self._failures, self.complete = 0, delta.usage is not None
        return delta

    def pause_after(self, error: grpc.RpcError) -> float:
        """The seconds until the next call. If there is to be none, this raises what the user should see."""
        trailers: dict[str, Any] = dict(iter(error.trailing_metadata() or ()))  # type: ignore[arg-type]
        failure, code = self._explain(error, trailers), trailers.get(ERROR_CODE_KEY)
        gateway_is_gone = code == SHUTTING_DOWN or (code is None and error.code() in _BROKEN)
        begun, now = self._resumption is not None, time.monotonic()
        if not self._failures:
            self._failing_since = now
        self._failures += 1
        count = len(self._gateways.addresses)
        if gateway_is_gone:
            self._current = self._gateways.preferred = (self._current + 1) % count
        pause = ROUND_SECONDS if self._failures % count == 0 else 0
        if isinstance(failure, OverloadedError):
            pause = failure.retry_after

        if not self._resumable:  # Until something has come, another gateway can take the request as it is.
            may_go_on = gateway_is_gone and not begun and self._failures < count
        else:
            passing = code == "redis_away" or (begun and isinstance(failure, OverloadedError))
            limit = self._deadline or self._failing_since + RESUME_SECONDS
            may_go_on = (gateway_is_gone or passing) and now + pause < limit
        if not may_go_on:
            raise failure from None
        return pause

    def _explain(self, error: grpc.RpcError, trailers: dict[str, Any]) -> DaybreakError:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            address = self._gateways.addresses[self._current]
            return UnavailableError(f"Daybreak's gRPC port at {address} is not available: {error.details()}")
        if RETRY_KEY in trailers:
            return OverloadedError(error.details(), int(trailers[RETRY_KEY]) / 1000)
        return _ERRORS.get(error.code(), DaybreakError)(error.details())
