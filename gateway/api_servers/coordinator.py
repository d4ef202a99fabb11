"""Runs the coordinator: the process that starts a gateway's API servers, and stands for them in the mesh.

It takes no client's connection. To other services and to operators it is the gateway: it has the gateway's
id, `--listen` address and metrics port, and answers for the status, metrics and canary statistics of all its
API servers. If it ends, so do they.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Protocol

import psutil
from prometheus_client import Metric

from daybreak.v1.admin_pb2 import StatusResponse
from daybreak.v1.revision_pb2 import GetStatsRequest, GetStatsResponse
from daybreak.v1.revision_pb2_grpc import CanaryServicer, add_CanaryServicer_to_server
from daybreak_core.chat.messages import Json
from daybreak_core.errors import SetupError
from daybreak_core.mesh.node import Node, join
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_core.tasks import discard, first_of
from daybreak_core.telemetry.metrics import exposition
from gateway.admission.quotas import Quotas
from gateway.api_servers import messages
from gateway.api_servers.client import REPORT_SECONDS
from gateway.api_servers.counts import CountTable
from gateway.api_servers.link import Link
from gateway.api_servers.merged_metrics import MergedMetrics
from gateway.api_servers.queues import QueueMessage, Queues
from gateway.api_servers.records import Key, RecordTables
from gateway.console.merged_activity import MergedActivity
from gateway.ports import log_ports, protect_ports, reserve_port

logger = logging.getLogger(__name__)

# An API server that takes longer to answer is represented by its previous answer.
ANSWER_SECONDS = 1.0
# An API server that misses this many reports in a row is killed, since it holds slots and gets connections.
MAX_MISSED_REPORTS = 20


class ChildProcess(Protocol):
    """Runs one API server as a child process, again and again. The launcher implements it."""

    pid: int | None

    async def run_once(self, *fds: int) -> str:
        """Run the process with these file descriptors until it exits, and return why it did."""

    async def wait_to_restart(self, reason: str) -> None:
        """Log why the process exited, and wait for longer the more often that has happened of late."""

    def kill(self) -> None: ...


async def serve(
    settings: Settings, drain_signal: DrainSignal, new_process: Callable[[Settings], ChildProcess]
) -> None:
    """Run a gateway of `--api-server-count` API servers until cancelled, or until all of them have drained.

    Raises SetupError if a port is in use, or if an API server exits before all have started.
    """
    with (
        reserve_port(settings.host, settings.port, "--port"),
        reserve_port(settings.host, settings.grpc_port, "--grpc-port"),
        protect_ports(settings) as settings,
        open(os.memfd_create("daybreak-counts"), "rb") as counts,  # noqa: ASYNC230
    ):
        async with join(settings, "gateway", drain_signal) as node:
            table = CountTable(counts.fileno(), settings.api_server_count)
            await Coordinator(settings, node, drain_signal, table).run(new_process)


class _ApiServer:
    """Holds what the coordinator knows of one run of an API server's process."""

    def __init__(self, index: int, process: ChildProcess, handle: Callable[..., object]) -> None:
        self.index, self.process = index, process
        self.link = Link(partial(handle, self))
        self.is_loaded = False
        self.readiness: messages.Readiness | None = None  # None until it listens.
        self.missed_reports = 0
        self.own_records: set[tuple[str, Key]] = set()  # The table and key of those that end with it.


class Coordinator(CanaryServicer):
    """Keeps a gateway's API servers running, and holds the state that they share."""

    def __init__(self, settings: Settings, node: Node, drain_signal: DrainSignal, counts: CountTable) -> None:
        self._settings, self._node, self._drain_signal, self._counts = settings, node, drain_signal, counts
        self._servers: set[_ApiServer] = set()
        self._all_loaded, self._all_listening = asyncio.Event(), asyncio.Event()
        self._queues = Queues(settings.max_queued_requests)
        self._quotas = Quotas(node)
        self._records = RecordTables()  # A restarted API server gets them from here.
        self._metrics, self._activity = MergedMetrics(), MergedActivity()
        # By rollout: the latest serialized statistics of each API server, including those that have ended.
        self._canary_stats: dict[str, dict[_ApiServer, bytes]] = defaultdict(dict)
        self._cpu_seconds, self._peak_memory = 0.0, 0
        node.metrics = self._collect_metrics
        node.can_serve = lambda: any(each.can_serve for each in self._readiness())
        node.waits_for_workers = lambda: any(each.waits_for_workers for each in self._readiness())
        add_CanaryServicer_to_server(self, node.server)

    async def run(self, new_process: Callable[[Settings], ChildProcess]) -> None:
        """Start the API servers, and keep them running until the gateway has drained or this is cancelled."""
        settings = replace(self._settings, metrics_port=None)
        servers = [
            self._supervise(index, new_process(settings)) for index in range(settings.api_server_count)
        ]
        await first_of(self._serve(), self._kill_stuck_servers(), self._pass_on_drain(), *servers)

    async def GetStats(self, request: GetStatsRequest, context: object) -> GetStatsResponse:
        """Return the canary statistics of all API servers, which `daybreak rollout` adds up."""
        return GetStatsResponse.FromString(await self._collect_canary_stats(request.rollout))

    async def _collect_canary_stats(self, rollout: str) -> bytes:
        answers = await self._ask_all(messages.GetCanaryStats(rollout))
        known = self._canary_stats[rollout]
        known |= answers
        rollouts = {split.rollout for split in self._node.members.splits.by_model.values()}
        for ended in self._canary_stats.keys() - rollouts:
            del self._canary_stats[ended]
        return b"".join(known.values())  # Protobuf reads this as one message, with the lists joined.

    async def _serve(self) -> None:
        await self._all_listening.wait()
        await self._node.start(model=self._settings.served_model_name or "", counters=self._resource_use)
        log_ports(self._settings)
        await self._node.run(lambda: not self._servers)

    async def _supervise(self, index: int, process: ChildProcess) -> None:
        """Run the API server of this index, and restart it whenever it exits, until the gateway drains."""
        while not self._node.draining:
            reason = await self._run_once(_ApiServer(index, process, self._handle))
            if not self._all_listening.is_set():
                raise SetupError(reason)
            if not self._node.draining:
                await process.wait_to_restart(reason)
        await asyncio.Event().wait()

    async def _run_once(self, server: _ApiServer) -> str:
        """Run an API server until it exits, free all that it held, and return why it exited."""
        ours, theirs = socket.socketpair()
        self._servers.add(server)
        with theirs:
            await server.link.connect(ours)
            reason = await server.process.run_once(theirs.fileno(), self._counts.fd)
        await server.link.closed.wait()  # Its last messages may still be unread.
        self._servers.remove(server)
        self._counts.clear(server.index)
        self._queues.remove(server.link)
        for table, key in list(server.own_records):
            self._pass_on_record(server, messages.Record(table, key, None, 0))
        self._metrics.remove(server)
        self._activity.remove(server)
        return reason

    async def _pass_on_drain(self) -> None:
        await self._drain_signal.drain_requested.wait()
        self._send_to_all(messages.Drain())
        await asyncio.Event().wait()

    async def _kill_stuck_servers(self) -> None:
        # This counts reports and not seconds, so that a pause of the coordinator itself kills nothing.
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            for server in self._servers:
                server.missed_reports += server.readiness is not None
                if server.missed_reports == MAX_MISSED_REPORTS:
                    logger.error("The API server with pid %s is stuck. Killing it.", server.process.pid)
                    server.process.kill()

    def _handle(self, server: _ApiServer, message: messages.Message) -> object:
        """Act on an API server's message, and return the reply, or a coroutine that gives it."""
        if isinstance(message, QueueMessage):
            return self._queues.handle(server.link, message)
        match message:
            case messages.Hello():
                for record in self._records.all():
                    server.link.send(record)
                return server.index, asdict(self._node.members.me)
            case messages.Loaded():
                # If the first to load listened at once, it would get all the connections that are waiting.
                server.is_loaded = True
                self._set_if_all(self._all_loaded, lambda each: each.is_loaded)
                return self._all_loaded.wait()
            case messages.Readiness():
                server.readiness = message
                self._set_if_all(self._all_listening, lambda each: each.readiness is not None)
            case messages.Report(metrics, activity):
                server.missed_reports = 0
                self._metrics.update(server, metrics)
                self._activity.update(server, activity)
            case messages.Scrape():
                return self._scrape()
            case messages.GetActivity():
                return self._describe_activity()
            case messages.GetCanaryStats(rollout):
                return self._collect_canary_stats(rollout)
            case messages.ChargeOffline(tenant, amounts, must_fit):
                return self._quotas.charge_offline(tenant, amounts, must_fit=must_fit)
            case messages.Record():
                self._pass_on_record(server, message)
            case messages.Drain():
                self._drain_signal.drain_requested.set()
        return None

    def _pass_on_record(self, sender: _ApiServer, record: messages.Record) -> None:
        if record.until == math.inf:
            sender.own_records.add((record.table, record.key))
        else:
            sender.own_records.discard((record.table, record.key))
        self._records.apply(record)
        for server in self._servers - {sender}:
            server.link.send(record)

    def _set_if_all(self, event: asyncio.Event, holds: Callable[[_ApiServer], bool]) -> None:
        if sum(map(holds, self._servers)) == self._settings.api_server_count:
            event.set()

    def _readiness(self) -> list[messages.Readiness]:
        return [server.readiness for server in self._servers if server.readiness]

    def _send_to_all(self, message: messages.Message) -> None:
        for server in self._servers:
            server.link.send(message)

    async def _ask_all(self, message: messages.Message) -> dict[_ApiServer, bytes]:
        """Call every listening API server, and return the replies that come within ANSWER_SECONDS."""
        calls = {
            each: asyncio.create_task(each.link.call(message)) for each in self._servers if each.readiness
        }
        try:
            if calls:
                await asyncio.wait(calls.values(), timeout=ANSWER_SECONDS)
            return {
                each: call.result() for each, call in calls.items() if call.done() and not call.exception()
            }
        finally:
            for call in calls.values():
                discard(call)

    async def _collect_metrics(self) -> Iterable[Metric]:
        await self._ask_all(messages.SendReport())
        return list(self._metrics.collect())

    async def _scrape(self) -> bytes:
        return exposition(await self._node.series())

    async def _describe_activity(self) -> Json:
        await self._ask_all(messages.SendReport())
        return self._activity.describe()

    def _resource_use(self) -> StatusResponse:
        """Return the CPU time and the resident memory of the coordinator and its API servers together."""
        times = os.times()  # The children's times are those of the processes that have ended.
        cpu_seconds = times.user + times.system + times.children_user + times.children_system
        memory = psutil.Process().memory_info().rss
        for pid in filter(None, (server.process.pid for server in self._servers)):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                cpu_seconds += sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
        # A process that ends during the reading is in neither sum.
        self._cpu_seconds = max(self._cpu_seconds, cpu_seconds)
        self._peak_memory = max(self._peak_memory, memory)
        return StatusResponse(
            cpu_seconds=self._cpu_seconds, memory_bytes=memory, peak_memory_bytes=self._peak_memory
        )
