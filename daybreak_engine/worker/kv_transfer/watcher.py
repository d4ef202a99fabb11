"""Follows the progress of incoming KV transfers, over one `Watch` stream to each sending worker."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak_core.mesh.outbox import Outbox
from daybreak_core.mesh.rpc import Channels
from daybreak_core.tasks import discard
from kvstore.client import describe

# How often a receiver that is still fetching renews the sender's lease.
RENEW_SECONDS = 15.0


class WatchedTransfer:
    """Holds the latest state that the sender has reported for one transfer. A failure is a state too."""

    def __init__(self, renew: Callable[[], None]) -> None:
        self.state = pb.TransferState()
        self.seconds_with_pages = 0.0  # The receiver sets this when the transfer has completed.
        self._renew = renew
        self._changed: asyncio.Future[None] | None = None

    async def until(self, condition: Callable[[pb.TransferState], object]) -> pb.TransferState:
        """Wait for a state that meets `condition` or is the last, and return it."""
        while not (self.is_final or condition(self.state)):
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        return self.state

    @property
    def is_final(self) -> bool:
        return bool(self.state.error) or self.state.HasField("update")

    def update(self, state: pb.TransferState) -> None:
        if not self.is_final:
            self.state = state
            if self._changed and not self._changed.done():
                self._changed.set_result(None)

    @contextlib.contextmanager
    def renewing(self) -> Iterator[None]:
        """Keep the sender's lease alive while the block runs. The block must have a timeout of its own."""

        def renew() -> None:
            self._renew()
            self._timer = loop.call_later(RENEW_SECONDS, renew)

        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(RENEW_SECONDS, renew)
        try:
            yield
        finally:
            self._timer.cancel()


class _Stream:
    """Runs one `Watch` call. Ids that pile up while a message is being written go into the next one."""

    def __init__(
        self, call: "grpc.aio.StreamStreamCall[Any, Any]", new_request: Callable[[], pb.WatchRequest]
    ) -> None:
        self.transfers: dict[str, WatchedTransfer] = {}
        self._call, self._outbox = call, Outbox(new_request)
        self.task = asyncio.create_task(self._run())

    def watch(self, name: str) -> None:
        self._outbox.reserve(len(name)).ids.append(name)

    def release(self, name: str, seconds_with_pages: float) -> None:
        self._outbox.reserve(len(name)).released.add(id=name, seconds_with_pages=seconds_with_pages)

    async def _run(self) -> None:
        writing, error = asyncio.create_task(self._write()), "the worker has stopped"
        try:
            while isinstance(response := await self._call.read(), pb.WatchResponse):
                for state in response.transfers:
                    if transfer := self.transfers.get(state.id):
                        transfer.update(state)
        except grpc.aio.AioRpcError as fault:
            error = describe(fault)
        finally:
            discard(writing)
            self._call.cancel()
            for transfer in self.transfers.values():
                transfer.update(pb.TransferState(error=error))

    async def _write(self) -> None:
        # A failed write means that the call has ended, which the reading task reports.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._outbox.wait()
                while self._outbox:
                    await self._call.write(self._outbox.pop())


class TransferWatcher:
    """Opens a `Watch` stream to a sending worker when it is first needed, and again after it has failed.

    With `accepts_frames`, senders may put small amounts of KV in their reports.
    """

    def __init__(self, channels: Channels, fingerprint: bytes, accepts_frames: bool) -> None:
        self._channels = channels
        self._new_request = partial(pb.WatchRequest, fingerprint=fingerprint, accepts_frames=accepts_frames)
        self._streams: dict[str, _Stream] = {}

    @contextlib.contextmanager
    def watch(self, address: str, name: str) -> Iterator[WatchedTransfer]:
        """Follow the transfer with the id `name` from the worker at `address`, and release it on exit."""
        stream = self._streams.get(address)
        if stream is None or stream.task.done():
            self._streams = {peer: each for peer, each in self._streams.items() if not each.task.done()}
            # The call outlives this request, so it must not become a part of the request's trace.
            call = contextvars.Context().run(KvStoreStub(self._channels.get(address)).Watch)
            stream = self._streams[address] = _Stream(call, self._new_request)
        transfer = WatchedTransfer(partial(stream.watch, name))
        if stream.transfers.setdefault(name, transfer) is not transfer:
            transfer.update(pb.TransferState(error="another request has the same id"))
            yield transfer
            return
        stream.watch(name)
        try:
            yield transfer
        finally:
            del stream.transfers[name]
            stream.release(name, transfer.seconds_with_pages)

    def close(self) -> None:
        for stream in self._streams.values():
            discard(stream.task)
