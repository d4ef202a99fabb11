"""The blocking client and its asyncio twin."""

import re
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Self, Unpack

import grpc

from daybreak.errors import (
    AuthenticationError,
    DaybreakError,
    DeadlineError,
    InvalidRequestError,
    UnavailableError,
)
from daybreak.replies import Delta, Reply, join_deltas, read_delta
from daybreak.requests import Image, Message, Options, chat_request, prompt_request
from daybreak.v1.inference_pb2 import GenerateRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A long prompt's log-probabilities come in one message.
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
)
_ERRORS: dict[grpc.StatusCode, type[DaybreakError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
}


class _Target:
    def __init__(self, address: str, api_key: str | None, timeout: float | None) -> None:
        if re.match("https?://", address):
            raise ValueError(f"{address} is a REST address. Give the gRPC one, such as {DEFAULT_ADDRESS}.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("`api_key` must be ASCII on one line.")
        self.address = address
        self.call_options: dict[str, Any] = {
            "timeout": timeout,
            "metadata": (("authorization", f"Bearer {key}"),) if key else (),
        }

    def explain(self, error: grpc.RpcError) -> DaybreakError:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            return UnavailableError(
                f"Daybreak's gRPC port at {self.address} is not available: {error.details()}"
            )
        return _ERRORS.get(error.code(), DaybreakError)(error.details())


class Client:
    """One connection to a gateway's gRPC port, which threads may share. `timeout` is per request."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        self._target = _Target(address, api_key, timeout)
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        """Continue a text or token ids, with no chat template."""
        return join_deltas(list(self.generate_stream(prompt, **options)))

    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Closing or dropping the stream stops the server's work."""
        return self._stream(prompt_request(prompt, options))

    def chat(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> Reply:
        """Answer a chat, or one user message. `images` go at the start of the last message."""
        return join_deltas(list(self.chat_stream(messages, images=images, **options)))

    def chat_stream(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Closing or dropping the stream stops the server's work."""
        return self._stream(chat_request(messages, images, options))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, request: GenerateRequest) -> Generator[Delta, None, None]:
        call = self._stub.Generate(request, **self._target.call_options)
        try:
            yield from map(read_delta, call)
        except grpc.RpcError as error:
            raise self._target.explain(error) from None
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        self._target = _Target(address, api_key, timeout)
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    async def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        return join_deltas([delta async for delta in self.generate_stream(prompt, **options)])

    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        return self._stream(prompt_request(prompt, options))

    async def chat(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> Reply:
        return join_deltas([delta async for delta in self.chat_stream(messages, images=images, **options)])

    def chat_stream(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        return self._stream(chat_request(messages, images, options))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        call = self._stub.Generate(request, **self._target.call_options)
        try:
            async for response in call:
                yield read_delta(response)
        except grpc.RpcError as error:
            raise self._target.explain(error) from None
        finally:
            call.cancel()
