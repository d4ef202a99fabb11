"""Estimates the latency and bandwidth of KV transfers between workers.

Links are grouped by their two zones and by whether they stay on one host. One pair of workers is measured for
each group.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import grpc

from daybreak.v1.admin_pb2 import MeasureLinkRequest
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak_core.mesh.bandwidth_probe import TIMEOUT_SECONDS, LinkEstimate
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node

# For each kind of link: the estimate to use until it is measured, and the seconds that a measurement lasts.
ON_ONE_HOST = LinkEstimate(0.001, 1e9), 600.0
IN_ONE_ZONE = LinkEstimate(0.001, 5e8), 60.0
BETWEEN_ZONES = LinkEstimate(0.1, 1e4), 10.0

# A group of links: the receiver's zone, the sender's zone, and whether both are on one host.
_Kind = tuple[str, str, bool]


class LinkEstimates:
    """Caches the measured latency and bandwidth between workers, for estimating KV transfer times.

    All pairs of workers with the same two zones share one estimate, except that a zone's pairs on the same
    host have their own. An estimate that is missing or has expired is measured in the background when routing
    asks for it.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._links: dict[_Kind, LinkEstimate] = {}
        self._transfers: Counter[_Kind] = Counter()
        self._due: dict[_Kind, float] = {}
        self._measuring: dict[_Kind, asyncio.Task[None]] = {}

    def between(self, receiver: Member, sender: Member) -> LinkEstimate:
        """Return the current estimate for the link from `sender` to `receiver`, without waiting.

        If the estimate is missing or has expired, a measurement is started in the background. Until that
        finishes, the result is the old estimate, or a default for that kind of link.
        """
        kind = (receiver.zone, sender.zone, receiver.site == sender.site)
        if self._due.get(kind, 0) <= time.monotonic() and kind not in self._measuring:
            default, lifetime = (
                ON_ONE_HOST if kind[2] else IN_ONE_ZONE if kind[0] == kind[1] else BETWEEN_ZONES
            )
            self._links.setdefault(kind, default)
            self._measuring[kind] = asyncio.create_task(self._measure(kind, receiver, sender, lifetime))
        return self._links[kind]

    @contextlib.contextmanager
    def transferring(self, receiver: Member, sender: Member, size: float) -> Iterator[None]:
        """Mark the link between two zones as busy with a KV transfer of `size` bytes while the block runs.

        Routing then expects later transfers over that link to wait for this one.
        """
        kind, link = (receiver.zone, sender.zone, False), self.between(receiver, sender)
        end = max(link.free_at, time.monotonic()) + size / link.bytes_per_second
        self._links[kind] = replace(link, free_at=end)
        self._transfers[kind] += 1
        try:
            yield
        finally:
            self._transfers[kind] -= 1
            if not self._transfers[kind]:
                self._links[kind] = replace(self._links[kind], free_at=0)

    def invalidate(self, zone: str) -> None:
        """Expire the estimates of links from `zone` to other zones, so that they are measured on next use."""
        self._due = {kind: due for kind, due in self._due.items() if kind[1] != zone or kind[0] == zone}

    def close(self) -> None:
        for task in self._measuring.values():
            task.cancel()

    async def _measure(self, kind: _Kind, receiver: Member, sender: Member, lifetime: float) -> None:
        self._due[kind] = time.monotonic() + 1  # The time of the retry, if this measurement fails.
        with contextlib.suppress(grpc.aio.AioRpcError):
            stub = AdminStub(self._node.channels.get(receiver.address))
            found = await stub.MeasureLink(MeasureLinkRequest(id=sender.id), timeout=4 * TIMEOUT_SECONDS)
            self._links[kind] = LinkEstimate(
                found.round_trip, found.bytes_per_second, self._links[kind].free_at
            )
            self._due[kind] = time.monotonic() + lifetime
        del self._measuring[kind]
