"""Timing the link from a peer, without filling it for long."""

import time
from dataclasses import dataclass

import grpc

from daybreak.v1.admin_pb2 import PadRequest
from daybreak.v1.admin_pb2_grpc import AdminStub

FIRST_BYTES, MOST_BYTES = 8 << 10, 8 << 20
# Each answer is four times the last, until one takes this long, and four round trips for TCP to speed up.
ENOUGH_SECONDS = 0.05
TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Link:
    round_trip: float
    bytes_a_second: float
    # Between zones, where all share it: when the transfers that were sent its way will be over.
    free_at: float = 0

    def seconds_for(self, size: float) -> float:
        return self.round_trip + size / self.bytes_a_second


async def measure_link(channel: grpc.aio.Channel) -> Link:
    stub = AdminStub(channel)

    async def fetch(size: int) -> float:
        start = time.perf_counter()
        await stub.Pad(PadRequest(size=size), timeout=TIMEOUT_SECONDS)
        return time.perf_counter() - start

    round_trip = min([await fetch(0) for _ in range(3)])  # The first may have to connect.
    size = FIRST_BYTES
    while (seconds := await fetch(size)) < ENOUGH_SECONDS + 4 * round_trip and size < MOST_BYTES:
        size *= 4
    # A busy host makes a link seem slow, and never fast.
    seconds = min(seconds, await fetch(size))
    return Link(round_trip, size / max(seconds - round_trip, seconds / 2))
