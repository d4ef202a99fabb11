"""Implements a worker's end of the one gRPC stream that each gateway keeps open to it.

The stream starts and cancels sequences, and carries their output back (see worker_stream.proto). Each
sequence runs in a task of its own, as if it had its own RPC: it has a deadline, a trace context and a final
status, and its failure harms no other. But its output is only appended to the stream's next message, so a
step costs one write for each gateway, however many sequences it has.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import grpc
from opentelemetry.context import attach

from daybreak.errors import SHUTTING_DOWN
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak.v1.worker_stream_pb2 import (
    GatewayMessage,
    SequenceEnd,
    SequenceEvent,
    SequenceStart,
    WorkerMessage,
)
from daybreak_core.mesh.flow_control import MAX_UNACKNOWLEDGED_OUTPUTS, count_outputs
from daybreak_core.mesh.outbox import MAX_BATCH_BYTES, Outbox
from daybreak_core.mesh.rpc import abort
from daybreak_core.tasks import first_of
from daybreak_core.telemetry.parent_span import read_parent_span
from kvstore.servicer import RpcContext

logger = logging.getLogger(__name__)

# A gateway that takes no message for this long loses its sequences. gRPC's pings do not find one whose event
# loop hangs, and its output would pile up here.
STALL_SECONDS = 30.0
# About what a sequence's number and a token id take in a message.
TOKEN_BYTES = 8

SequenceHandler = Callable[["SequenceCall"], Awaitable[None]]


class CallError(Exception):
    """Ends one sequence with a gRPC status, a message and an optional machine-readable error code."""

    def __init__(self, status: grpc.StatusCode, details: str, error_code: str = "") -> None:
        super().__init__(details)
        self.status, self.error_code = status, error_code

    def as_message(self) -> SequenceEnd:
        return SequenceEnd(status=self.status.value[0], details=str(self), error_code=self.error_code)


class SequenceCall:
    """Runs one sequence of a stream in a task, and sends its output. No method blocks."""

    def __init__(self, stream: "_Stream", start: SequenceStart, handler: SequenceHandler) -> None:
        self.start, self._number, self._stream = start, start.number, stream
        self._has_ended = False  # Whether the gateway has been sent the last event, or wants no more.
        self._task = asyncio.create_task(self._run(handler))
        self._deadline: asyncio.TimerHandle | None = None
        if start.HasField("timeout_seconds"):
            self._deadline = asyncio.get_running_loop().call_later(start.timeout_seconds, self._expire)

    def send_token(self, token_id: int) -> None:
        """Send the sequence's next token, which has no logprobs, and is neither its first nor its last."""
        stream = self._stream
        if not stream.numbers:
            stream.outbox.wake()
        stream.numbers.append(self._number)
        stream.token_ids.append(token_id)

    def send(self, update: SequenceUpdate) -> None:
        """Send any other output. An update with a finish reason is the last that the gateway gets."""
        if not self._has_ended:
            self._has_ended = bool(update.finish_reason)
            self._stream.add_event(SequenceEvent(number=self._number, update=update))

    def turn_away(self) -> None:
        """End the sequence because the worker is draining, so that the gateway retries it elsewhere."""
        self._abort(CallError(grpc.StatusCode.UNAVAILABLE, "the worker is draining", SHUTTING_DOWN))

    def fail(self, error: Exception) -> None:
        """Log an unexpected exception, and end the sequence with it."""
        logger.error("A request failed unexpectedly.", exc_info=error)
        self._abort(CallError(grpc.StatusCode.UNKNOWN, f"Unexpected {error!r:.300}"))

    def cancel(self) -> None:
        """Cancel the sequence's task, and send the gateway no further event."""
        if self._forget():
            self._task.cancel()

    async def _run(self, handler: SequenceHandler) -> None:
        if self.start.HasField("parent_span"):  # The trace context ends with this task.
            attach(read_parent_span(self.start.parent_span))
        try:
            await handler(self)
            self._end(SequenceEnd())
        except CallError as error:
            self._end(error.as_message())
        except Exception as error:
            self.fail(error)
        except asyncio.CancelledError:
            # Usually the gateway knows already. But something that the handler awaited may be the cause.
            self._end(CallError(grpc.StatusCode.CANCELLED, "the worker cancelled it").as_message())
        finally:
            self._forget()

    def _expire(self) -> None:
        self._abort(CallError(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))

    def _abort(self, error: CallError) -> None:
        self._end(error.as_message())
        self.cancel()

    def _end(self, end: SequenceEnd) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._stream.add_event(SequenceEvent(number=self._number, end=end))

    def _forget(self) -> bool:
        """Take the sequence off its stream, and return whether it was still on it."""
        self._has_ended = True
        if self._deadline:
            self._deadline.cancel()
        return self._stream.remove(self._number)


class _Stream:
    """Holds one gateway's sequences and their unsent output, and reads and writes that gateway's stream."""

    def __init__(self, context: RpcContext, report_load: Callable[[WorkerMessage], None]) -> None:
        self._context, self._report_load = context, report_load
        self._calls: dict[int, SequenceCall] = {}
        self._is_closing = False
        self._unacknowledged = 0  # The outputs that were written, and that the gateway may not have handled.
        self._gateway_has_written = asyncio.Event()
        self.outbox = Outbox(WorkerMessage)
        # The plain tokens that are not in the outbox yet. Lists are much cheaper to append to than messages.
        self.numbers: list[int] = []
        self.token_ids: list[int] = []

    async def read(self, handler: SequenceHandler) -> None:
        """Start and cancel sequences as the gateway asks, until it ends the stream."""
        while (message := await self._context.read()) is not grpc.aio.EOF:
            self._apply(message, handler)
            del message  # It may hold a long prompt, and the next one may be long in coming.

    async def write(self) -> None:
        """Write messages until the stream is closing and idle. Raises TimeoutError if the gateway stalls."""
        while self._calls or self.outbox or not self._is_closing:
            await self.outbox.wait()
            await self._wait_for_gateway()
            self._pack_tokens()
            if self.outbox:
                self._report_load(message := self.outbox.pop())
                self._unacknowledged += count_outputs(message)
                async with asyncio.timeout(STALL_SECONDS):
                    await self._context.write(message)

    def add_event(self, event: SequenceEvent) -> None:
        """Queue a sequence's update or end, after all the output that has been queued so far."""
        self._pack_tokens()
        batches = self.outbox.reserve(event.ByteSize()).batches
        (batches[-1] if batches else batches.add()).events.append(event)

    def remove(self, number: int) -> bool:
        """Forget a sequence, and return whether it was known."""
        if self._is_closing:
            self.outbox.wake()
        return self._calls.pop(number, None) is not None

    def close_when_idle(self) -> None:
        self._is_closing = True
        self.outbox.wake()

    def cancel_all(self) -> None:
        for call in list(self._calls.values()):
            call.cancel()

    async def _wait_for_gateway(self) -> None:
        """Wait while the gateway is too far behind. Raises TimeoutError if it stays silent meanwhile."""
        while self._unacknowledged >= MAX_UNACKNOWLEDGED_OUTPUTS:
            self._gateway_has_written.clear()
            async with asyncio.timeout(STALL_SECONDS):
                await self._gateway_has_written.wait()

    def _apply(self, message: GatewayMessage, handler: SequenceHandler) -> None:
        self._unacknowledged -= message.acknowledged_outputs
        self._gateway_has_written.set()
        for start in message.starts:
            self._calls[start.number] = SequenceCall(self, start, handler)
        for number in message.cancels:
            if call := self._calls.get(number):
                call.cancel()

    def _pack_tokens(self) -> None:
        """Move the plain tokens to the outbox."""
        limit = MAX_BATCH_BYTES // TOKEN_BYTES
        for start in range(0, len(self.numbers), limit):
            numbers, token_ids = self.numbers[start : start + limit], self.token_ids[start : start + limit]
            self.outbox.reserve(TOKEN_BYTES * len(numbers)).batches.add(numbers=numbers, token_ids=token_ids)
        self.numbers.clear()
        self.token_ids.clear()


class GatewayStreams:
    """Serves the streams of all the gateways that use one worker.

    `report_load(message)` fills in the worker's load, just before a message is written.
    """

    def __init__(self, report_load: Callable[[WorkerMessage], None]) -> None:
        self._report_load = report_load
        self._open: set[_Stream] = set()

    @property
    def has_unsent_output(self) -> bool:
        """Whether any output is still waiting to be written, as it does while its gateway is behind."""
        return any(stream.outbox or stream.numbers for stream in self._open)

    async def serve(self, context: RpcContext, handler: SequenceHandler) -> None:
        """Serve one stream until it ends, and then cancel its sequences, which frees their KV cache.

        `handler(call)` runs each sequence. It raises CallError to fail the sequence.
        """
        stream, is_stalled = _Stream(context, self._report_load), False
        self._open.add(stream)
        try:
            await context.send_initial_metadata(())  # The gateway sends nothing until it has been let in.
            await first_of(stream.read(handler), stream.write())
        except TimeoutError:
            is_stalled = True
        finally:
            self._open.remove(stream)
            stream.cancel_all()
        if is_stalled:
            logger.warning("Dropped the requests of %s, which has stopped reading.", context.peer())
            await abort(context, grpc.StatusCode.UNAVAILABLE, "the gateway stopped reading its stream")

    def close_when_idle(self) -> None:
        """End each stream once its sequences have ended, so that an open stream does not delay a shutdown."""
        for stream in self._open:
            stream.close_when_idle()
