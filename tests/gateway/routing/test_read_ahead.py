"""Tests that only messages which are far behind wait for the ones after them."""

import asyncio
import time

from daybreak.v1.worker_stream_pb2 import WorkerMessage
from gateway.routing.read_ahead import ReadAhead

CLOCK_OFFSET = 1e6


def message(seconds_late):
    # A negative lateness makes a message the promptest so far, however long the test's own steps take.
    return WorkerMessage(sent_at=time.monotonic() + CLOCK_OFFSET - seconds_late)


async def test_late_messages_are_handled_together_and_in_order():
    handled, sent = [], []
    read_ahead = ReadAhead(handled.append)
    for seconds_late, num_handled in ((0, 1), (-10, 2), (3, 2), (2, 2), (-20, 5), (-30, 6)):
        sent.append(message(seconds_late))
        read_ahead.add(sent[-1])
        assert handled == sent[:num_handled]


async def test_a_late_message_is_handled_even_if_no_other_follows():
    handled = asyncio.Queue()
    read_ahead = ReadAhead(handled.put_nowait)
    for seconds_late in (0, 5):
        read_ahead.add(sent := message(seconds_late))
        assert await handled.get() is sent
