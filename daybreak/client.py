"""The blocking client and its asyncio twin."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self, Unpack

import grpc

from daybreak.errors import DaybreakError
from daybreak.replies import Delta, Model, Reply, join_deltas
from daybreak.requests import (
    Image,
    Message,
    Options,
    chat_request,
    detokenize_request,
    prompt_request,
    tokenize_request,
)
from daybreak.retries import DEFAULT_ADDRESS, Course, Gateways
from daybreak.v1.inference_pb2 import GenerateRequest, ListModelsRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub

Trust = bool | str | os.PathLike[str]


def _connect(library: ModuleType, addresses: Sequence[str], tls: Trust) -> list[Any]:
    # A lone address may be a proxy, which drops clients that ping often. Several are gateways.
    ping_ms, answer_ms = (1_000, 2_500) if len(addresses) > 1 else (30_000, 20_000)
    options = (
        ("grpc.max_receive_message_length", -1),  # A long prompt's log-probabilities come in one message.
        ("grpc.enable_http_proxy", 0),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", answer_ms),
        ("grpc.http2.ping_timeout_ms", answer_ms),
        ("grpc.min_reconnect_backoff_ms", answer_ms),  # How long one attempt to connect may take.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_reconnect_backoff_ms", 2_000),
    )
    if not tls:
        return [library.insecure_channel(address, options) for address in addresses]
    credentials = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
    return [library.secure_channel(address, credentials, options) for address in addresses]


class Client:
    """A connection to a gateway's gRPC port, which threads may share.

    Given several addresses, it uses one until that fails. `timeout` is per request. `tls` is True for a
    certificate from a public authority, or the PEM file of the authority to trust.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: Trust = False,
    ) -> None:
        self._gateways = Gateways(address, api_key, timeout)
        self._channels = _connect(grpc, self._gateways.addresses, tls)
        self._stubs = [InferenceStub(channel) for channel in self._channels]
        self._closed = False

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

    def models(self) -> list[Model]:
        response = self._ask("ListModels", ListModelsRequest())
        return [Model(model.name, model.max_model_len) for model in response.models]

    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        **options: Unpack[Options],
    ) -> list[int]:
        """The tokens that `generate` would give the model for a text, or `chat` for messages."""
        response = self._ask("Tokenize", tokenize_request(prompt, add_generation_prompt, options))
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        response = self._ask("Detokenize", detokenize_request(token_ids, model))
        return str(response.text)

    def close(self) -> None:
        self._closed = True
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, request: object) -> Any:
        course = Course(self._gateways, request, method)
        while True:
            try:
                return course.call(self._stubs)
            except grpc.RpcError as error:
                time.sleep(course.pause_after(error))

    def _stream(self, request: GenerateRequest) -> Generator[Delta, None, None]:
        course = Course(self._gateways, request)
        while not course.complete:
            call = course.call(self._stubs)
            try:
                yield from map(course.read, call)
                return
            except grpc.RpcError as error:
                if self._closed:
                    raise DaybreakError("The client was closed.") from None
                if not course.complete:
                    time.sleep(course.pause_after(error))
            finally:
                call.cancel()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: Trust = False,
    ) -> None:
        self._gateways = Gateways(address, api_key, timeout)
        self._channels = _connect(grpc.aio, self._gateways.addresses, tls)
        self._stubs = [InferenceStub(channel) for channel in self._channels]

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

    async def models(self) -> list[Model]:
        response = await self._ask("ListModels", ListModelsRequest())
        return [Model(model.name, model.max_model_len) for model in response.models]

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        **options: Unpack[Options],
    ) -> list[int]:
        response = await self._ask("Tokenize", tokenize_request(prompt, add_generation_prompt, options))
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        response = await self._ask("Detokenize", detokenize_request(token_ids, model))
        return str(response.text)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, request: object) -> Any:
        course = Course(self._gateways, request, method)
        while True:
            try:
                return await course.call(self._stubs)
            except grpc.RpcError as error:
                await asyncio.sleep(course.pause_after(error))

    async def _stream(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        course = Course(self._gateways, request)
        while not course.complete:
            call = course.call(self._stubs)
            try:
                async for response in call:
                    yield course.read(response)
                return
            except grpc.RpcError as error:
                if not course.complete:
                    await asyncio.sleep(course.pause_after(error))
            finally:
                call.cancel()
