"""Implements the blocking client and the asyncio client."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self, Unpack

import grpc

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
from daybreak.retries import DEFAULT_ADDRESS, ClientRetryState, GatewayList
from daybreak.v1.inference_pb2 import GenerateRequest, ListModelsRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub

TlsSetting = bool | str | os.PathLike[str]


def _connect(library: ModuleType, addresses: Sequence[str], tls: TlsSetting) -> list[Any]:
    """Open a channel to each address with `library`, which is `grpc` or `grpc.aio`."""
    # A single address may be a proxy, which drops clients that ping often. Several addresses are gateways,
    # which are pinged often so that failover is quick.
    ping_ms, ping_timeout_ms = (1_000, 2_500) if len(addresses) > 1 else (30_000, 20_000)
    options = (
        ("grpc.max_receive_message_length", -1),  # A long prompt's log-probabilities come in one message.
        ("grpc.enable_http_proxy", 0),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", ping_timeout_ms),
        ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
        ("grpc.min_reconnect_backoff_ms", ping_timeout_ms),  # How long one attempt to connect may take.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_reconnect_backoff_ms", 2_000),
    )
    if not tls:
        return [library.insecure_channel(address, options) for address in addresses]
    credentials = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
    return [library.secure_channel(address, credentials, options) for address in addresses]


class Client:
    """Calls a Daybreak server over gRPC, and blocks until each result arrives. Threads may share a client.

    `address` is the HOST:PORT of a gateway's gRPC port. Given several, the client uses one until it fails and
    then moves to the next. `timeout` is in seconds, for each whole request with its retries, and None sets no
    deadline. `tls` is False for an unencrypted connection, True to trust public certificate authorities, or
    the path of the PEM file of the authority to trust.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: TlsSetting = False,
    ) -> None:
        self._gateways = GatewayList(address, api_key, timeout)
        self._channels = _connect(grpc, self._gateways.addresses, tls)
        self._stubs = [InferenceStub(channel) for channel in self._channels]

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        """Generate a continuation of a text or a list of token ids, with no chat template."""
        return join_deltas(list(self.generate_stream(prompt, **options)))

    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Stream the continuation of a text or a list of token ids, as deltas.

        The request is sent when iteration begins. Closing or dropping the generator cancels the request on
        the server.
        """
        return self._stream(prompt_request(prompt, options))

    def chat(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> Reply:
        """Generate the assistant's next message in a chat.

        A string stands for one user message. `images` are put at the start of the last message.
        """
        return join_deltas(list(self.chat_stream(messages, images=images, **options)))

    def chat_stream(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> Generator[Delta, None, None]:
        """Stream the assistant's next message in a chat, as deltas. The arguments are those of `chat`.

        The request is sent when iteration begins. Closing or dropping the generator cancels the request on
        the server.
        """
        return self._stream(chat_request(messages, images, options))

    def models(self) -> list[Model]:
        """Return the name and context length of each model that the server serves."""
        response = self._call_unary("ListModels", ListModelsRequest())
        return [Model(model.name, model.max_model_len) for model in response.models]

    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        **options: Unpack[Options],
    ) -> list[int]:
        """Return the prompt's token ids, as `generate` would build them for a text or `chat` for messages.

        With `add_generation_prompt=False`, a chat does not end with the start of the assistant's turn.
        """
        response = self._call_unary("Tokenize", tokenize_request(prompt, add_generation_prompt, options))
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        """Return the text of a list of token ids, including special tokens."""
        response = self._call_unary("Detokenize", detokenize_request(token_ids, model))
        return str(response.text)

    def close(self) -> None:
        """Close the connections. Calls that are still running, and later ones, raise `DaybreakError`."""
        self._gateways.is_closed = True
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_unary(self, method: str, request: object) -> Any:
        state = ClientRetryState(self._gateways, request, method)
        while True:
            try:
                return state.call(self._stubs)
            except grpc.RpcError as error:
                time.sleep(state.retry_delay(error))

    def _stream(self, request: GenerateRequest) -> Generator[Delta, None, None]:
        state = ClientRetryState(self._gateways, request)
        while not state.complete:
            call = state.call(self._stubs)
            try:
                yield from map(state.read, call)
                return
            except grpc.RpcError as error:
                if not state.complete:
                    time.sleep(state.retry_delay(error))
            finally:
                call.cancel()


class AsyncClient:
    """Calls a Daybreak server from asyncio, with the same arguments and methods as `Client`.

    Create the client inside the event loop that will use it.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: TlsSetting = False,
    ) -> None:
        self._gateways = GatewayList(address, api_key, timeout)
        self._channels = _connect(grpc.aio, self._gateways.addresses, tls)
        self._stubs = [InferenceStub(channel) for channel in self._channels]

    async def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        """Generate a continuation of a text or a list of token ids, with no chat template."""
        return join_deltas([delta async for delta in self.generate_stream(prompt, **options)])

    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        """Stream the continuation of a text or token ids. Closing the stream cancels the request."""
        return self._stream(prompt_request(prompt, options))

    async def chat(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> Reply:
        """Generate the assistant's next message in a chat. See `Client.chat`."""
        return join_deltas([delta async for delta in self.chat_stream(messages, images=images, **options)])

    def chat_stream(
        self, messages: str | Sequence[Message], *, images: Sequence[Image] = (), **options: Unpack[Options]
    ) -> AsyncGenerator[Delta, None]:
        """Stream the assistant's next message in a chat. Closing the stream cancels the request."""
        return self._stream(chat_request(messages, images, options))

    async def models(self) -> list[Model]:
        """Return the name and context length of each model that the server serves."""
        response = await self._call_unary("ListModels", ListModelsRequest())
        return [Model(model.name, model.max_model_len) for model in response.models]

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        **options: Unpack[Options],
    ) -> list[int]:
        """Return the token ids of a text or a chat. See `Client.tokenize`."""
        response = await self._call_unary(
            "Tokenize", tokenize_request(prompt, add_generation_prompt, options)
        )
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        """Return the text of a list of token ids, including special tokens."""
        response = await self._call_unary("Detokenize", detokenize_request(token_ids, model))
        return str(response.text)

    async def close(self) -> None:
        """Close the connections. Calls that are still running, and later ones, raise `DaybreakError`."""
        self._gateways.is_closed = True
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call_unary(self, method: str, request: object) -> Any:
        state = ClientRetryState(self._gateways, request, method)
        while True:
            try:
                return await state.call(self._stubs)
            except grpc.RpcError as error:
                await asyncio.sleep(state.retry_delay(error))
            except asyncio.CancelledError:
                self._check_cancellation()
                raise

    async def _stream(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        state = ClientRetryState(self._gateways, request)
        while not state.complete:
            call = state.call(self._stubs)
            try:
                async for response in call:
                    yield state.read(response)
                return
            except grpc.RpcError as error:
                if not state.complete:
                    await asyncio.sleep(state.retry_delay(error))
            except asyncio.CancelledError:
                self._check_cancellation()
                raise
            finally:
                call.cancel()

    def _check_cancellation(self) -> None:
        """Raise DaybreakError if a CancelledError came from closing the client, and not from the task.

        gRPC cancels the calls of a channel that is closed, which would silently end the caller's task.
        """
        task = asyncio.current_task()
        if not (task and task.cancelling()):
            self._gateways.check_open()
