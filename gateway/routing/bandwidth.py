"""How fast workers can fetch from each other. One pair is measured for all that lie alike."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import grpc

from daybreak.v1.admin_pb2 import MeasureLinkRequest
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak_core.mesh.bandwidth_probe import TIMEOUT_SECONDS, Link
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node

# What a link is taken for until it is measured, and for how many seconds a measurement holds.
ON_ONE_HOST = Link(0.001, 1e9), 600.0
IN_ONE_ZONE = Link(0.001, 5e8), 60.0
BETWEEN_ZONES = Link(0.1, 1e4), 10.0

# The two zones, and whether the hosts are the same.
_Kind = tuple[str, str, bool]


class Links:
    """Only links that requests ask about are measured, and in the background."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._links: dict[_Kind, Link] = {}
        self._transfers: Counter[_Kind] = Counter()
        self._due: dict[_Kind, float] = {}
        self._measuring: dict[_Kind, asyncio.Task[None]] = {}

    def between(self, receiver: Member, sender: Member) -> Link:
        kind = (receiver.zone, sender.zone, receiver.site == sender.site)
        if self._due.get(kind, 0) <= time.monotonic() and kind not in self._measuring:
            usual, lifetime = ON_ONE_HOST if kind[2] else IN_ONE_ZONE if kind[0] == kind[1] else BETWEEN_ZONES
            self._links.setdefault(kind, usual)
            self._measuring[kind] = asyncio.create_task(self._measure(kind, receiver, sender, lifetime))
        return self._links[kind]

    @contextlib.contextmanager
    def carrying(self, receiver: Member, sender: Member, size: float) -> Iterator[None]:
        """A hand-over between zones, for which later ones must wait."""
        kind, link = (receiver.zone, sender.zone, False), self.between(receiver, sender)
        end = max(link.free_at, time.monotonic()) + size / link.bytes_a_second
        self._links[kind] = replace(link, free_at=end)
        self._transfers[kind] += 1
        try:
            yield
        finally:
            self._transfers[kind] -= 1
            if not self._transfers[kind]:
                self._links[kind] = replace(self._links[kind], free_at=0)

    def doubt(self, zone: str) -> None:
        """Its links to other zones are measured again when next asked about."""
        self._due = {kind: due for kind, due in self._due.items() if kind[1] != zone or kind[0] == zone}

    def close(self) -> None:
        for task in self._measuring.values():
            task.cancel()

    async def _measure(self, kind: _Kind, receiver: Member, sender: Member, lifetime: float) -> None:
        self._due[kind] = time.monotonic() + 1  # Should it fail.
        with contextlib.suppress(grpc.aio.AioRpcError):
            stub = AdminStub(self._node.channels.get(receiver.address))
            found = await stub.MeasureLink(MeasureLinkRequest(id=sender.id), timeout=4 * TIMEOUT_SECONDS)
            self._links[kind] = Link(found.round_trip, found.bytes_a_second, self._links[kind].free_at)
            self._due[kind] = time.monotonic() + lifetime
        del self._measuring[kind]
