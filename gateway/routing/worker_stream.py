"""Implements the gateway's end of the one gRPC stream that it keeps open to each prefill or decode worker.

The stream starts and cancels sequences, and carries their output back, in one message for each of the
worker's steps (see worker_stream.proto). One task reads it, and calls each sequence's listener directly, so
no other task wakes for a token.

A stream that breaks fails all its sequences with its gRPC status, as if each had had its own RPC. The next
sequence opens a new one.
"""

import asyncio
import contextlib
import contextvars
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import grpc

from daybreak.errors import ERROR_CODE_KEY, SHUTTING_DOWN
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.prefill_pb2_grpc import PrefillStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak.v1.worker_stream_pb2 import (
    GatewayMessage,
    OutputBatch,
    PrefillLoad,
    SequenceEvent,
    SequenceStart,
    WorkerMessage,
)
from daybreak_core.mesh.flow_control import OUTPUTS_PER_ACKNOWLEDGEMENT, count_outputs
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.outbox import Outbox
from daybreak_core.mesh.rpc import Channels
from daybreak_core.tasks import closing_responses, discard

_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
_NUMBER_BYTES = 8

_StreamCall = grpc.aio.StreamStreamCall[GatewayMessage, WorkerMessage]


class SequenceListener(Protocol):
    """Receives one sequence's output. The stream's reader calls these methods, so none may block."""

    def on_token(self, token_id: int) -> None:
        """Take the next token, which has no logprobs, and is neither the worker's first nor its last."""

    def on_update(self, update: SequenceUpdate) -> None:
        """Take any other output."""

    def on_end(self, error: grpc.aio.AioRpcError | None) -> None:
        """Learn that the worker no longer has the sequence. `error` is None if nothing went wrong."""

    def on_fault(self, error: Exception) -> None:
        """Learn that another of these methods raised `error`, and that the sequence has been cancelled."""


@dataclass(slots=True)
class StartedSequence:
    """Lets the caller cancel a sequence that it has started on a stream."""

    stream: "WorkerStream"
    number: int

    def cancel(self) -> None:
        """Have the worker drop the sequence and free its KV cache, unless it has ended.

        The listener is not called again.
        """
        self.stream.cancel(self.number)


class WorkerStream:
    """Runs sequences on one worker, over one bidirectional gRPC call.

    `role` is "prefill" or "decode". `on_kv_usage(is_full)` is called with each of the worker's messages.
    """

    def __init__(
        self, channel: grpc.aio.Channel, role: str, on_kv_usage: Callable[[bool], None] = lambda is_full: None
    ) -> None:
        self.is_open = True  # Once this is False, no sequence may be started.
        self.load = PrefillLoad()  # From the worker's latest message.
        self._on_kv_usage = on_kv_usage
        self._listeners: dict[int, SequenceListener] = {}
        self._numbers = itertools.count(1)
        self._outbox = Outbox(GatewayMessage)
        self._unacknowledged = 0  # The outputs that were handled since the last acknowledgement.
        self._is_closing = False
        connect = PrefillStub(channel).Prefill if role == "prefill" else DecodeStub(channel).Decode
        # The stream outlives the request that opens it, so it must not inherit that request's trace context.
        self.task = asyncio.create_task(self._run(connect), context=contextvars.Context())

    def start(self, start: SequenceStart, listener: SequenceListener) -> StartedSequence:
        """Give the sequence in `start` a number, and queue a copy for the worker. This does not block."""
        start.number = number = next(self._numbers)
        self._listeners[number] = listener
        self._outbox.reserve(start.ByteSize()).starts.append(start)
        return StartedSequence(self, number)

    def cancel(self, number: int) -> None:
        """Tell the worker to drop the sequence with this number, unless it has ended."""
        if self._remove(number):
            self._outbox.reserve(_NUMBER_BYTES).cancels.append(number)

    def close_when_idle(self) -> None:
        """End the stream as soon as it has no sequence."""
        self._is_closing = True
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self.is_open and not self._listeners:
            self.is_open = False
            self.task.cancel()

    def _remove(self, number: int) -> SequenceListener | None:
        listener = self._listeners.pop(number, None)
        if self._is_closing:
            self._close_if_idle()
        return listener

    async def _run(self, connect: Callable[[], _StreamCall]) -> None:
        """Open the call and read it to its end. Then fail the sequences that are left."""
        error = _rpc_error(grpc.StatusCode.CANCELLED, "the stream was closed")
        try:
            await self._exchange(connect())
            error = _rpc_error(grpc.StatusCode.UNAVAILABLE, "the worker has drained", SHUTTING_DOWN)
        except grpc.aio.AioRpcError as broken:
            # A sequence's own errors come in messages. On the stream, INTERNAL is how grpcio reports a write
            # that found the connection broken.
            status = (
                grpc.StatusCode.UNAVAILABLE if broken.code() == grpc.StatusCode.INTERNAL else broken.code()
            )
            error = _rpc_error(status, broken.details() or "")
        finally:
            self.is_open = False
            for number in list(self._listeners):
                self._end(number, error)

    async def _exchange(self, call: _StreamCall) -> None:
        writer = asyncio.create_task(self._write(call))
        try:
            async with closing_responses(call) as messages:
                async for message in messages:
                    self._handle(message)
        finally:
            discard(writer)
            call.cancel()

    def _handle(self, message: WorkerMessage) -> None:
        """Deliver a worker's message, and acknowledge the outputs so far if enough have been handled."""
        self.load = message.load
        self._on_kv_usage(message.kv_is_full)
        for batch in message.batches:
            self._dispatch(batch)
        self._unacknowledged += count_outputs(message)
        if self._unacknowledged >= OUTPUTS_PER_ACKNOWLEDGEMENT:
            self._outbox.reserve(_NUMBER_BYTES).acknowledged_outputs += self._unacknowledged
            self._unacknowledged = 0

    async def _write(self, call: _StreamCall) -> None:
        """Write the queued messages until the call ends. The reader learns why it did."""
        # A write that raced with the worker's refusal of the call would hide the reason for the refusal.
        await call.initial_metadata()
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._outbox.wait()
                if self._outbox:
                    await call.write(self._outbox.pop())

    def _dispatch(self, batch: OutputBatch) -> None:
        """Pass outputs to their sequences' listeners. Those of sequences that were cancelled are dropped."""
        find_listener = self._listeners.get
        # Copying a repeated field to a list is several times faster than iterating over it.
        for number, token_id in zip(batch.numbers[:], batch.token_ids[:], strict=True):
            if listener := find_listener(number):
                try:
                    listener.on_token(token_id)
                except Exception as error:
                    self._fault(number, listener, error)
        for event in batch.events:
            self._dispatch_event(event)

    def _dispatch_event(self, event: SequenceEvent) -> None:
        number = event.number
        if event.HasField("end"):
            end, status = event.end, _STATUSES.get(event.end.status, grpc.StatusCode.UNKNOWN)
            self._end(number, _rpc_error(status, end.details, end.error_code) if end.status else None)
        elif listener := self._listeners.get(number):
            update = event.update
            try:
                listener.on_update(update)
            except Exception as error:
                self._fault(number, listener, error)
            if update.finish_reason:
                self._end(number, None)

    def _end(self, number: int, error: grpc.aio.AioRpcError | None) -> None:
        if listener := self._remove(number):
            try:
                listener.on_end(error)
            except Exception as fault:
                listener.on_fault(fault)

    def _fault(self, number: int, listener: SequenceListener, error: Exception) -> None:
        self.cancel(number)
        listener.on_fault(error)


class WorkerStreams:
    """Keeps one open stream to each worker that is in use.

    `on_kv_usage(worker, is_full)` is called with each message that a worker sends.
    """

    def __init__(self, channels: Channels, on_kv_usage: Callable[[Member, bool], None]) -> None:
        self._channels, self._on_kv_usage = channels, on_kv_usage
        self._streams: dict[str, WorkerStream] = {}  # By worker id.
        self._is_closing = False

    def to(self, worker: Member) -> WorkerStream:
        """Return the stream to a worker, opening it if need be. Start a sequence on it before any `await`."""
        stream = self._streams.get(worker.id)
        if stream is None or not stream.is_open:
            channel = self._channels.get(worker.address)
            stream = WorkerStream(channel, worker.role, partial(self._on_kv_usage, worker))
            self._streams[worker.id] = stream
            stream.task.add_done_callback(partial(self._forget, worker.id))
            if self._is_closing:
                asyncio.get_running_loop().call_soon(stream.close_when_idle)
        return stream

    def keep_open(self) -> None:
        """Undo `close_when_idle` for the streams that are opened from now on."""
        self._is_closing = False

    def close_when_idle(self) -> None:
        """End each stream, including any that is opened later, as soon as it has no sequence."""
        self._is_closing = True
        for stream in self._streams.values():
            stream.close_when_idle()

    def _forget(self, worker_id: str, task: asyncio.Task[None]) -> None:
        if (stream := self._streams.get(worker_id)) and stream.task is task:
            del self._streams[worker_id]


def _rpc_error(status: grpc.StatusCode, details: str, error_code: str = "") -> grpc.aio.AioRpcError:
    """Return the error with which an RPC of its own would have failed, so that both are classified alike."""
    trailers = grpc.aio.Metadata((ERROR_CODE_KEY, error_code)) if error_code else grpc.aio.Metadata()
    return grpc.aio.AioRpcError(status, grpc.aio.Metadata(), trailers, details)
