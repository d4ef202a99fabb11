"""The receiving end: starts a sequence from as much state as other workers can give it.

Nothing here fails a request. Whatever does not arrive intact is computed.
"""

import asyncio
import logging
import random
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from engine.sequence import Sequence, Stage, Tail
from kvstore.frame import FrameError, Kind, Label
from kvstore.lookup import Lookup
from kvstore.transfer import Unpacker
from mesh.node import Node
from worker.driver import Driver, Job
from worker.peers import PREEMPTED, Compatibility, block_label, snapshot_label, tail_labels

if TYPE_CHECKING:
    from daybreak.v1.kvstore_pb2_grpc import KvStoreAsyncStub

logger = logging.getLogger(__name__)

# How much may wait for the engine's thread before the stream is left unread.
WINDOW_BYTES = 64 << 20
# A fetch reads only what is ready, so a silence this long means that computing is the better bet.
FETCH_SILENCE_SECONDS = 10.0


@dataclass(frozen=True)
class _Prefix:
    address: str
    blocks: int


class Loader:
    def __init__(self, node: Node, driver: Driver, compatibility: Compatibility) -> None:
        self.bytes_received = 0
        self._node = node
        self._driver = driver
        self._engine = driver.engine
        self._runner = driver.engine.runner
        self._lookup = Lookup(node)
        self._compatibility = compatibility
        self._unflushed = 0

    async def start(self, job: Job, source: str) -> SequenceUpdate | None:
        """Add the sequence to the engine. After a hand-over, return what it gained at `source`."""
        sequence, name, avoid = job.sequence, job.message.id, list(job.message.avoid)
        while source and await self._await_offer(name, source):
            sequence.cached_tokens = 0  # What a broken hand-over leaves in the cache is no prefix hit.
            await self._reserve(job)
            if gained := await self._pull(sequence, name, source):
                return gained
            if sequence.stage is Stage.LOADING:
                break
        if source and self._node.channels.get(source).get_state() != grpc.ChannelConnectivity.READY:
            avoid.append(source)  # Asking it again would cost another wait.
        if sequence.stage is Stage.LOADING:
            prefix = await self._look_up(sequence, avoid)
        elif prefix := await self._look_up(sequence, avoid):
            await self._reserve(job)
        else:
            self._driver.submit(partial(self._engine.add, sequence))
            return None
        if prefix:
            await self._fetch(sequence, prefix)
        self._driver.submit(partial(self._engine.end_load, sequence))
        return None

    async def prefetch(self, job: Job, source: str) -> None:
        """Load the sequence's full blocks, which stay cached once the job is closed."""
        if blocks := len(job.sequence.chain.keys):
            await self._reserve(job)
            await self._fetch(job.sequence, _Prefix(source, blocks))

    async def _reserve(self, job: Job) -> None:
        self._driver.submit(partial(self._engine.add, job.sequence, load=True))
        await job.until(lambda: job.sequence.stage is Stage.LOADING)

    async def _await_offer(self, name: str, source: str) -> bool:
        request = pb.AwaitOfferRequest(id=name, fingerprint=self._runner.fingerprint)
        try:
            await self._stub(source).AwaitOffer(request)
        except grpc.aio.AioRpcError as error:
            _report("hand-over", source, error)
            return False
        return True

    async def _pull(self, sequence: Sequence, name: str, source: str) -> SequenceUpdate | None:
        known = sequence.blocks
        tail_parts = tail_labels(self._runner, sequence, sequence.length)
        unpacker = Unpacker(
            [*(block_label(self._runner, k) for k in sequence.chain.keys[known:]), *tail_parts]
        )
        tail: list[bytes | memoryview] = []
        gained = SequenceUpdate()
        request = pb.PullRequest(id=name, fingerprint=self._runner.fingerprint, known_blocks=known)
        call = self._stub(source).Pull(request)
        try:
            async for message in call:
                for label, payload in unpacker.feed(message.pieces):
                    if label in tail_parts:
                        self.bytes_received += label.size
                        tail.append(payload)
                    else:
                        await self._store(sequence, label, payload)
                gained = message.update
            if not gained.finish_reason:
                if not unpacker.complete or len(gained.token_ids) != 1:
                    raise FrameError("the stream ended early")
                self._driver.submit(
                    partial(self._engine.take_over, sequence, Tail(*tail), gained.token_ids[0])
                )
            return gained
        except (grpc.aio.AioRpcError, FrameError) as error:
            if isinstance(error, grpc.aio.AioRpcError) and error.code() == PREEMPTED:
                self._driver.submit(partial(self._engine.unload, sequence))
            else:
                _report("hand-over", source, error)
        finally:
            call.cancel()
        await self._driver.flush()  # So that `sequence.blocks` counts all that did arrive.
        return None

    async def _look_up(self, sequence: Sequence, avoid: Collection[str]) -> _Prefix | None:
        """A live peer that has more of the sequence than this worker."""
        peers = {
            member.id: member
            for member in self._node.members.ready("prefill") + self._node.members.ready("decode")
            if member.id != self._node.id
            and member.address not in avoid
            and self._compatibility.allows(bytes.fromhex(member.fingerprint), member.id)
        }
        known = self._engine.cache.match(sequence).blocks
        held = await self._lookup.prefixes(
            sequence.chain.keys[known : sequence.reusable_blocks],
            random.sample(list(peers.values()), len(peers)),  # Spreads the load among equal holders.
            with_snapshot=self._runner.num_slots > 0,
        )
        best = max(held.workers, key=held.workers.__getitem__, default=None)
        return _Prefix(peers[best].address, known + held.workers[best]) if best else None

    async def _fetch(self, sequence: Sequence, prefix: _Prefix) -> None:
        keys = sequence.chain.keys[sequence.blocks : prefix.blocks]
        request = pb.FetchRequest(fingerprint=self._runner.fingerprint, block_keys=keys)
        labels = [block_label(self._runner, key) for key in keys]
        last_key = sequence.chain.keys[prefix.blocks - 1]
        if self._runner.num_slots and not self._engine.cache.slots.has(last_key):
            request.snapshot_key = last_key
            labels.append(snapshot_label(self._runner, last_key))
        unpacker = Unpacker(labels)
        if unpacker.complete:  # Another sequence fetched it meanwhile.
            return
        call = self._stub(prefix.address).Fetch(request)
        messages = aiter(call)
        try:
            while message := await asyncio.wait_for(anext(messages, None), FETCH_SILENCE_SECONDS):
                for label, payload in unpacker.feed(message.pieces):
                    await self._store(sequence, label, payload)
        except (grpc.aio.AioRpcError, FrameError, TimeoutError) as error:
            _report("prefix fetch", prefix.address, error)
        finally:
            call.cancel()

    async def _store(self, sequence: Sequence, label: Label, payload: bytes | memoryview) -> None:
        if label.kind is Kind.BLOCK:
            self._driver.submit(partial(self._engine.load_block, sequence, payload))
        else:
            self._driver.submit(partial(self._engine.load_snapshot, sequence, label.key, payload))
        self.bytes_received += label.size
        self._unflushed += label.size
        if self._unflushed > WINDOW_BYTES:
            await self._driver.flush()
            self._unflushed = 0

    def _stub(self, address: str) -> "KvStoreAsyncStub":
        return KvStoreStub(self._node.channels.get(address))


def _report(what: str, address: str, error: Exception) -> None:
    reason = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error) or "it fell silent"
    logger.warning("A %s from %s failed: %s. The rest is computed here.", what, address, reason)
