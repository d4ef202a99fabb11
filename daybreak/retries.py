"""Decides when a client's request is retried or resumed, and on which gateway.

This module only invokes the stubs that it is given, and leaves sleeping and reading streams to its caller, so
the blocking client and the asyncio client share it.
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
# How long a resumable request keeps retrying, if the client has no `timeout`.
RESUME_SECONDS = 60.0
# The delay after every address has been tried once.
ROUND_DELAY_SECONDS = 0.2

_ERRORS: dict[grpc.StatusCode, type[DaybreakError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
}
# The statuses of a broken connection: a network failure, a server that stops, or a proxy that resets the
# stream.
_CONNECTION_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class GatewayList:
    """Holds a client's connection settings: gateway addresses, API key and request timeout.

    Also remembers which address new requests try first, and whether the client has been closed.
    """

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
        self.preferred = 0  # The index of the gateway that new requests use, until that gateway fails.
        self.is_closed = False

    def check_open(self) -> None:
        """Raise DaybreakError if the client has been closed."""
        if self.is_closed:
            raise DaybreakError("The client was closed.") from None


class ClientRetryState:
    """Tracks one client request across retries: which gateway to call, and how much output has arrived.

    The client starts the RPC with `call`, and passes each streamed response to `read`. After an error, the
    client sleeps for the time that `retry_delay` returns, and uses `call` again. `complete` becomes true when
    the last response of the stream has been read.
    """

    def __init__(self, gateways: GatewayList, request: Any, method: str = "Generate") -> None:
        self.complete = False
        self._gateways, self._request, self._method = gateways, request, method
        self._resumable = isinstance(request, GenerateRequest) and request.resumable
        self._current = gateways.preferred
        self._deadline = None if gateways.timeout is None else time.monotonic() + gateways.timeout
        self._resume_request: ResumeRequest | None = None
        self._num_failures = 0
        self._failing_since = 0.0

    def call(self, stubs: Sequence[Any]) -> Any:
        """Send the request to the current gateway, and return what the gRPC method returns.

        `stubs` has one gRPC stub for each gateway address. If any response has already been read, a `Resume`
        RPC is sent instead, which continues the stream where it broke off. Raises DaybreakError if the client
        has been closed.
        """
        self._gateways.check_open()
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        stub = stubs[self._current]
        method, request = (
            (stub.Resume, self._resume_request)
            if self._resume_request
            else (getattr(stub, self._method), self._request)
        )
        return method(request, timeout=timeout, metadata=self._gateways.metadata)

    def read(self, response: GenerateResponse) -> Delta:
        """Convert a response to a `Delta`, and record the position from which the stream would resume.

        Also resets the count of failures, and sets `complete` if this is the stream's last response.
        """
        delta = read_delta(response)
        if self._resume_request is None:
            self._resume_request = ResumeRequest(
                request_id=delta.request_id, offsets=[0] * max(self._request.n, 1)
            )
        if delta.progress is None:
            self._resume_request.offsets[delta.index] = delta.offset + len(delta.token_ids)
        if delta.finish_reason:
            self._resume_request.finished.append(delta.index)
        self._num_failures, self.complete = 0, delta.usage is not None
        return delta

    def retry_delay(self, error: grpc.RpcError) -> float:
        """Record a failed RPC, and return the seconds to wait before retrying.

        If the current gateway is unreachable or shutting down, this request and the client's later ones
        switch to the next address. Raises a `DaybreakError` if the request should not be retried. A request
        that is not resumable tries each address at most once, and only until its first response. A resumable
        one is retried after transient failures until its deadline or, with no timeout, until it has been
        failing for RESUME_SECONDS.
        """
        self._gateways.check_open()
        trailers: dict[str, Any] = dict(iter(error.trailing_metadata() or ()))  # type: ignore[arg-type]
        failure, code = self._to_client_error(error, trailers), trailers.get(ERROR_CODE_KEY)
        gateway_is_gone = code == SHUTTING_DOWN or (code is None and error.code() in _CONNECTION_CODES)
        has_started, now = self._resume_request is not None, time.monotonic()
        if not self._num_failures:
            self._failing_since = now
        self._num_failures += 1
        count = len(self._gateways.addresses)
        if gateway_is_gone:
            self._current = self._gateways.preferred = (self._current + 1) % count
        delay = ROUND_DELAY_SECONDS if self._num_failures % count == 0 else 0
        if isinstance(failure, OverloadedError):
            delay = failure.retry_after

        # A request that is not resumable can be sent to another gateway only before its first response.
        if not self._resumable:
            can_retry = gateway_is_gone and not has_started and self._num_failures < count
        else:
            is_transient = code == "redis_away" or (has_started and isinstance(failure, OverloadedError))
            limit = self._deadline or self._failing_since + RESUME_SECONDS
            can_retry = (gateway_is_gone or is_transient) and now + delay < limit
        if not can_retry:
            raise failure from None
        return delay

    def _to_client_error(self, error: grpc.RpcError, trailers: dict[str, Any]) -> DaybreakError:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            address = self._gateways.addresses[self._current]
            return UnavailableError(f"Daybreak's gRPC port at {address} is not available: {error.details()}")
        if RETRY_KEY in trailers:
            return OverloadedError(error.details(), int(trailers[RETRY_KEY]) / 1000)
        return _ERRORS.get(error.code(), DaybreakError)(error.details())
