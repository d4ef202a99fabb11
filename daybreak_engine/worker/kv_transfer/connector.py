"""Puts together one worker's parts for KV transfer, on its own KV cache or on those of its ranks."""

from collections.abc import Callable
from functools import partial

from daybreak.v1.admin_pb2 import StatusResponse
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import to_durations
from daybreak_engine.executor.replica_kv import ReplicaKV
from daybreak_engine.kv_agent.agent import KVAgent
from daybreak_engine.kv_agent.calls import Count
from daybreak_engine.kv_agent.direct import open_transports
from daybreak_engine.kv_agent.group import AgentGroup
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.worker.engine_loop import EngineLoop
from daybreak_engine.worker.kv_transfer.call_sizes import CallSizes
from daybreak_engine.worker.kv_transfer.directory import Directory
from daybreak_engine.worker.kv_transfer.offload import Offloader
from daybreak_engine.worker.kv_transfer.page_loader import PageLoader
from daybreak_engine.worker.kv_transfer.peers import FingerprintCheck
from daybreak_engine.worker.kv_transfer.prefix_lookup import PrefixFetcher
from daybreak_engine.worker.kv_transfer.receiver import KVReceiver
from daybreak_engine.worker.kv_transfer.sender import KVSender
from daybreak_engine.worker.kv_transfer.watcher import TransferWatcher
from kvstore.fetch import Fetcher
from kvstore.frame import FrameKind
from kvstore.placement import StorePool
from kvstore.shards import Selection
from kvstore.tiers import Tiers
from kvstore.transport import Transport


class KVConnector:
    """Owns a worker's `sender`, `receiver` and `offloader`. `fail` ends the worker after a fatal error."""

    def __init__(
        self,
        settings: Settings,
        node: Node,
        engine_loop: EngineLoop,
        tiers: Tiers,
        fail: Callable[[BaseException], object],
    ) -> None:
        self._settings, self._node = settings, node
        engine, runner = engine_loop.engine, engine_loop.engine.runner
        directory, fingerprint_check = Directory(engine), FingerprintCheck(runner.fingerprint)
        self._agent: KVAgent | AgentGroup
        if isinstance(kv := runner.kv, ReplicaKV):
            # This process has no device, so it leaves Mooncake to the ranks.
            self._fetcher = Fetcher(node, Transport())
            self._agent = group = kv.agents(directory.locate, self._count, fail)
            self._call_sizes = CallSizes(runner.ranks // group.copies, group.copies)
        else:
            assert isinstance(kv, Pools)
            sizes = {FrameKind.BLOCK: kv.token_bytes, FrameKind.STATE_CHECKPOINT: kv.slot_bytes}
            whole = {kind: Selection.everything(size) for kind, size in sizes.items() if size}
            device = runner.device.partition(":")[0]
            transport, direct = open_transports(settings, node.address, node.channels, kv, whole, device)
            self._fetcher = Fetcher(node, transport)
            self._agent = KVAgent(kv, whole, self._fetcher.client, direct, self._fetcher.count)
            self._call_sizes = CallSizes()
        new_loader = partial(
            PageLoader, engine_loop=engine_loop, agent=self._agent, call_sizes=self._call_sizes
        )
        # Reading ahead and frames in reports would take KV through this process instead of its ranks.
        holds_kv = isinstance(self._agent, KVAgent)
        self._watcher = TransferWatcher(node.channels, runner.fingerprint, accepts_frames=holds_kv)
        self._prefix_fetcher = PrefixFetcher(node, engine, tiers, self._fetcher, fingerprint_check, holds_kv)
        self.sender = KVSender(
            runner, self._agent, directory, tiers, self._fetcher.transport, fingerprint_check
        )
        self.receiver = KVReceiver(
            node, engine, new_loader, self._watcher, self._fetcher, self._prefix_fetcher
        )
        self.offloader = Offloader(engine, tiers, StorePool(node), self.sender.read_cached)

    async def start(self) -> None:
        """Add the KV service to the worker's server, and open its ranks' ports, or raise SetupError."""
        self.sender.add_to(self._node.server)
        if isinstance(self._agent, AgentGroup):
            await self._agent.serve(self._settings, self._node.address)

    async def run(self) -> None:
        """Offload blocks in the background until cancelled, and then end the streams to other workers."""
        try:
            await self.offloader.run()
        finally:
            self._watcher.close()

    def counters(self) -> StatusResponse:
        hits = self._fetcher.hits
        status = StatusResponse(
            kv_bytes_sent=self.sender.bytes_sent,
            kv_bytes_received=self._fetcher.bytes_received,
            kv_bytes_from=self._fetcher.bytes_from,
            kv_hits_pages=self._prefix_fetcher.page_hits,
            kv_hits_peers=hits["prefill"] + hits["decode"],
            kv_hits_store=hits["kvstore"],
            kv_saves_pending=self.offloader.unfinished,
            kv_slowed_fetches=self._call_sizes.slowed_calls,
        )
        for kind, histogram in (
            ("hand_over", self.sender.transfer_wait),
            ("prefix", self.receiver.prefix_wait),
        ):
            status.details.transfer_wait[kind].CopyFrom(to_durations(histogram))
        return status

    def _count(self, count: Count) -> None:
        self.sender.bytes_sent += count.sent
        for address, size in count.received.items():
            self._fetcher.count(address, size)
