"""Measures the latency and bandwidth of the network link from a peer, without saturating it for long."""

import time
from dataclasses import dataclass

import grpc

from daybreak.v1.admin_pb2 import PadRequest
from daybreak.v1.admin_pb2_grpc import AdminStub

FIRST_PROBE_BYTES, MAX_PROBE_BYTES = 8 << 10, 8 << 20
# Each probe is four times as large as the last, until one takes this long plus four round trips, which allow
# for TCP's slow start.
ENOUGH_SECONDS = 0.05
TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class LinkEstimate:
    """Holds the estimated round-trip time, in seconds, and the bandwidth of a network link.

    `bytes_per_second` is measured in the direction from the peer to this service.
    """

    round_trip: float
    bytes_per_second: float
    # For a link between zones, which all transfers share: the monotonic time when those under way will end.
    free_at: float = 0

    def seconds_for(self, size: float) -> float:
        """Return how long it takes to fetch `size` bytes over this link when it is idle."""
        return self.round_trip + size / self.bytes_per_second


async def measure_link(channel: grpc.aio.Channel) -> LinkEstimate:
    """Estimate the link from the peer on `channel`, by timing downloads of growing size."""
    stub = AdminStub(channel)

    async def fetch(size: int) -> float:
        start = time.perf_counter()
        await stub.Pad(PadRequest(size=size), timeout=TIMEOUT_SECONDS)
        return time.perf_counter() - start

    round_trip = min([await fetch(0) for _ in range(3)])  # The first may have to connect.
    size = FIRST_PROBE_BYTES
    while (seconds := await fetch(size)) < ENOUGH_SECONDS + 4 * round_trip and size < MAX_PROBE_BYTES:
        size *= 4
    # The faster of two tries counts, since a busy host can only make a link seem slower.
    seconds = min(seconds, await fetch(size))
    return LinkEstimate(round_trip, size / max(seconds - round_trip, seconds / 2))
