"""Lets a test start one sequence on a worker's stream, and read its output like that of a streaming RPC."""

import asyncio

from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak.v1.worker_stream_pb2 import SequenceEvent, SequenceStart


class SequenceReader:
    """Starts a sequence on a `WorkerStream`, and yields an event with an `update` for each of its outputs.

    `options` are further fields of `SequenceStart`. A failure is raised as an AioRpcError.
    """

    def __init__(self, stream, sequence, **options):
        self._events = asyncio.Queue()
        self._next_offset = None
        self._call = stream.start(SequenceStart(sequence=sequence, **options), self)

    def cancel(self):
        self._call.cancel()
        self.on_end(None)

    async def read(self):
        """Return the next event, or None after the last."""
        event = await self._events.get()
        if not isinstance(event, SequenceEvent):
            self._events.put_nowait(event)  # A later read gets the same.
            if event:
                raise event
        return event

    async def __aiter__(self):
        while event := await self.read():
            yield event

    def on_token(self, token_id):
        assert self._next_offset, "A plain token came before the first token."
        self.on_update(SequenceUpdate(offset=self._next_offset, token_ids=[token_id]))

    def on_update(self, update):
        if update.token_ids:
            self._next_offset = update.offset + len(update.token_ids)
        self._events.put_nowait(SequenceEvent(update=update))

    def on_end(self, error):
        self._events.put_nowait(error)

    on_fault = on_end
