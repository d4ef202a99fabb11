"""Implements an API server's connection to its coordinator."""

import asyncio
import socket
from collections.abc import Callable, Iterable
from typing import Self

from prometheus_client import Metric

from daybreak.v1.revision_pb2 import GetStatsResponse
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.tasks import first_of
from gateway.admission.queue import Capacity
from gateway.api_servers import messages
from gateway.api_servers.counts import Count, CountTable
from gateway.api_servers.link import Link
from gateway.api_servers.records import RecordTables
from gateway.api_servers.remote_queue import RemoteQueue, Tickets

# An API server that is killed loses what it has counted since its last report.
REPORT_SECONDS = 1.0


class CoordinatorClient:
    """Gives the parts of one API server their access to the state that all API servers share.

    Parts of the gateway take `CoordinatorClient | None`, where None means that the gateway is one process.
    """

    member: Member  # The coordinator's record.
    _index: int

    def __init__(self, end: socket.socket, counts: CountTable, drain_signal: DrainSignal) -> None:
        """Create a client, which `async with` connects through this process's end of the socket pair."""
        self.link = Link(self._handle)
        # The gateway's parts replace these hooks, which give what this process reports to the coordinator.
        self.metrics: Callable[[], Iterable[Metric]] = tuple
        self.activity: Callable[[], messages.Activity] = messages.Activity
        self.canary_stats: Callable[[str], GetStatsResponse] = lambda rollout: GetStatsResponse()
        self._end, self._counts, self._drain_signal = end, counts, drain_signal
        self._tickets = Tickets()
        self.records = RecordTables(self.link.send)  # This process's copies of the shared tables.

    async def __aenter__(self) -> Self:
        await self.link.connect(self._end)
        self._index, record = await self.link.call(messages.Hello())
        self.member = Member(**record)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._report()
        self.link.close()
        await self.link.closed.wait()

    def count(self, name: str) -> Count:
        """Return the count of this name that all API servers add to."""
        return self._counts.open(self._index, name)

    def queue(self, name: str, capacity: Capacity) -> RemoteQueue:
        """Return the gateway's one queue for the revision "MODEL:REVISION", whose workers have `capacity`."""
        return RemoteQueue(self.link, self._tickets, name, capacity)

    async def run(self, node: Node, next_change: Callable[[], asyncio.Event]) -> None:
        """Keep the coordinator informed, and return if it has gone. Call this once the process is listening.

        `next_change` returns an event that is set when the readiness of this process's `node` may next
        change.
        """
        await first_of(
            self.link.closed.wait(),
            self._report_readiness(node, next_change),
            self._keep_reporting(),
            self._pass_on_drain(),
        )

    async def _report_readiness(self, node: Node, next_change: Callable[[], asyncio.Event]) -> None:
        while True:
            self.link.send(messages.Readiness(node.can_serve(), node.waits_for_workers()))
            await next_change().wait()

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(REPORT_SECONDS)

    async def _pass_on_drain(self) -> None:
        """Make the whole gateway drain once this process does, since its clients cannot choose another."""
        await self._drain_signal.drain_requested.wait()
        self.link.send(messages.Drain())
        await asyncio.Event().wait()

    def _report(self) -> None:
        families = [
            messages.Family(each.name, each.documentation, each.type, [sample[:3] for sample in each.samples])
            for each in self.metrics()
        ]
        self.link.send(messages.Report(families, self.activity()))

    def _handle(self, message: messages.Message) -> bytes | None:
        match message:
            case messages.Start() | messages.Preempt():
                self._tickets.apply(message)
            case messages.SendReport():
                self._report()
            case messages.GetCanaryStats(rollout):
                return self.canary_stats(rollout).SerializeToString()
            case messages.Record():
                self.records.apply(message)
            case messages.Drain():
                self._drain_signal.drain_requested.set()
        return None
