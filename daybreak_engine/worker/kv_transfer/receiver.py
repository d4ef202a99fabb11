"""Implements the receiving end of KV transfer: load a request's KV from elsewhere, then start the request.

Nothing here fails a request. If a block is damaged, or the sender dies or drops the request, the blocks that
arrived intact are kept and a warning is logged. The receiver then looks for the missing blocks in other
caches, and the engine recomputes the rest. Later requests may still use the same sender.
"""

import contextlib
import logging
import time
from functools import partial

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.node import Node
from daybreak_core.telemetry.metrics import duration_histogram
from daybreak_core.telemetry.tracing import mark_failed
from daybreak_engine.scheduler.request import KVTail, Request, RequestStatus
from daybreak_engine.worker.engine_loop import EngineLoop, RequestHandle
from daybreak_engine.worker.kv_transfer.peers import PREEMPTED, block_header, tail_headers
from daybreak_engine.worker.kv_transfer.prefix_lookup import ExternalPrefix, PrefixFetcher
from kvstore import wire
from kvstore.fetch import TRANSFER_ERRORS, Fetcher, describe
from kvstore.frame import FrameError, FrameHeader, FrameKind, Payload
from kvstore.wire import FrameAssembler

logger = logging.getLogger(__name__)

# The most received bytes that may wait for the engine thread. Beyond that, reading the stream pauses.
WINDOW_BYTES = 64 << 20


class KVReceiver:
    """Fills requests' pages with KV from a prefill worker, or with a prefix that is cached elsewhere."""

    def __init__(
        self, node: Node, engine_loop: EngineLoop, fetcher: Fetcher, prefix_fetcher: PrefixFetcher
    ) -> None:
        self.prefix_wait = duration_histogram()
        self._node = node
        self._engine_loop = engine_loop
        self._engine = engine_loop.engine
        self._runner = engine_loop.engine.runner
        self._fetcher = fetcher
        self._prefix_fetcher = prefix_fetcher
        self._unflushed = 0

    async def start(self, handle: RequestHandle, source: str) -> SequenceUpdate | None:
        """Load whatever KV other workers and caches have for a request, and add the request to the engine.

        `source` is the address of the worker that prefills or hands off the request, or empty if there is
        none. If the KV transfer from `source` succeeds, return that worker's update, which has the token that
        it sampled. If that update has a finish reason, the output is complete and the request does not run
        here. Without a successful transfer, fetch the longest cached prefix, and return None.
        """
        request, name, avoid = handle.request, handle.message.id, list(handle.message.avoid)
        while source and await self._await_transfer(name, source):
            request.cached_tokens = 0  # Blocks left by a failed transfer do not count as a prefix cache hit.
            await self._reserve(handle)
            with self._node.tracing.span("transfer", {"daybreak.source": source}) as span:
                span.set_attribute("daybreak.blocks", len(request.key_chain.keys) - request.num_full_blocks)
                if sender_update := await self._pull(request, name, source):
                    return sender_update
                mark_failed(span, "incomplete")
            if request.status is RequestStatus.LOADING_KV:
                break
        if source and self._is_unreachable(source):
            avoid.append(source)  # Asking it again would cost another timeout.
        if prefix := await self._prefix_fetcher.find(request, avoid, request.max_hit_blocks):
            has_state_checkpoint = await self._load(handle, prefix)
            if self._runner.num_slots and not has_state_checkpoint:
                await self._fall_back(handle, prefix, avoid)
        begin = (
            self._engine.transfers.end_load
            if request.status is RequestStatus.LOADING_KV
            else self._engine.add
        )
        self._engine_loop.submit(partial(begin, request))
        return None

    async def prefetch(self, handle: RequestHandle, source: str) -> None:
        """Copy a request's full blocks from the worker at `source` into the prefix cache.

        This first waits for the scheduler to give the request pages, and leaves it LOADING_KV, so it does not
        run. Copying stops without an error at the first block that cannot be fetched.
        """
        if blocks := len(handle.request.key_chain.keys):
            await self._load(handle, ExternalPrefix(blocks, address=source))

    async def _load(self, handle: RequestHandle, prefix: ExternalPrefix) -> bool:
        """Wait until the request has its pages, and fetch the KV blocks of `prefix` into them.

        Return whether the checkpoint of recurrent state at the end of `prefix` has arrived or was already
        cached. The result matters only in a recurrent model.
        """
        request, kind = handle.request, FrameKind.BLOCK
        with self._prefix_fetcher.reading_ahead(request, prefix) as reading:
            if request.status is not RequestStatus.LOADING_KV:
                await self._reserve(handle)
            reading.cancel()
            start = time.monotonic()
            with self._node.tracing.span(
                "fetch prefix", {"daybreak.blocks": prefix.blocks - request.num_full_blocks}
            ):
                async with contextlib.aclosing(self._prefix_fetcher.frames(request, prefix)) as frames:
                    async for header, payload in frames:
                        await self._write_frame(request, header, payload)
                        kind = header.kind
            self.prefix_wait.observe(time.monotonic() - start)
        return kind is FrameKind.STATE_CHECKPOINT or self._engine.kv_cache_manager.has(
            FrameKind.STATE_CHECKPOINT, request.key_chain.keys[prefix.blocks - 1]
        )

    async def _fall_back(self, handle: RequestHandle, prefix: ExternalPrefix, avoid: list[str]) -> None:
        """Load an earlier recurrent state checkpoint, because the one at the end of `prefix` did not arrive.

        A recurrent model can resume only from a checkpoint, so the KV blocks that did arrive are useless
        without one. Nothing is loaded if no earlier checkpoint is found. Services whose address is in `avoid`
        are not asked.
        """
        request = handle.request
        await self._engine_loop.flush()
        avoid = avoid + [member.address for member in prefix.members if self._is_unreachable(member.address)]
        if earlier := await self._prefix_fetcher.find(
            request, avoid, min(request.num_full_blocks, prefix.blocks - 1)
        ):
            await self._load(handle, earlier)

    def _is_unreachable(self, address: str) -> bool:
        return self._node.channels.get(address).get_state() != grpc.ChannelConnectivity.READY

    async def _reserve(self, handle: RequestHandle) -> None:
        """Queue the request in the engine, and wait until it has pages into which its KV can be loaded."""
        # Queue time starts here. Until now the request waited for other workers.
        handle.queued_at = time.monotonic()
        self._engine_loop.submit(partial(self._engine.add, handle.request, load_kv=True))
        await handle.until(lambda: handle.request.status is RequestStatus.LOADING_KV)

    async def _await_transfer(self, name: str, source: str) -> bool:
        """Wait until the worker at `source` has scheduled the request with the id `name`, and return True.

        Return False if the call fails, for example because that worker is down or has dropped the request.
        """
        rpc_request = pb.AwaitTransferRequest(id=name, fingerprint=self._runner.fingerprint)
        try:
            await KvStoreStub(self._node.channels.get(source)).AwaitTransfer(rpc_request)
        except grpc.aio.AioRpcError as error:
            _report(source, error)
            return False
        return True

    async def _pull(self, request: Request, name: str, source: str) -> SequenceUpdate | None:
        """Stream the request's KV from `source` into its pages, and let the engine start decoding.

        `name` is the request's id on the sending worker. Return the sender's update, which has the token that
        it sampled. If the update has a finish reason, decoding does not start. Return None if the transfer
        failed or the sender preempted the request. After a preemption, the request's pages here are freed
        too.
        """
        known = request.num_full_blocks
        tail_parts = tail_headers(self._runner, request, request.num_tokens)
        assembler = FrameAssembler(
            [*(block_header(self._runner, k) for k in request.key_chain.keys[known:]), *tail_parts]
        )
        tail: list[Payload] = []
        sender_update = SequenceUpdate()
        transport = self._fetcher.transport
        rpc_request = pb.PullRequest(
            id=name,
            fingerprint=self._runner.fingerprint,
            known_blocks=known,
            transport=transport.preferred_for(source),
        )
        call = wire.call(self._node.channels.get(source), rpc_request)
        try:
            async for encoded in call:
                message, data = wire.decode(encoded)
                for header, payload in assembler.feed(await transport.receive(source, message, data)):
                    self._fetcher.count(source, len(payload))
                    if header in tail_parts:
                        tail.append(payload)
                    else:
                        await self._write_frame(request, header, payload)
                sender_update = message.update
            if not sender_update.finish_reason:
                if not assembler.complete or len(sender_update.token_ids) != 1:
                    raise FrameError("the stream ended early")
                self._engine_loop.submit(
                    partial(
                        self._engine.transfers.finish_transfer,
                        request,
                        KVTail(*tail),
                        sender_update.token_ids[0],
                    )
                )
            return sender_update
        except TRANSFER_ERRORS as error:
            if isinstance(error, grpc.aio.AioRpcError) and error.code() == PREEMPTED:
                self._engine_loop.submit(partial(self._engine.transfers.unload, request))
            else:
                _report(source, error)
        finally:
            call.cancel()
        await self._engine_loop.flush()  # So that `num_full_blocks` counts every block that did arrive.
        return None

    async def _write_frame(self, request: Request, header: FrameHeader, payload: Payload) -> None:
        """Queue a received KV block or state checkpoint for the engine thread to write into the KV cache.

        If more than WINDOW_BYTES are queued, wait until the engine thread has written them.
        """
        if header.kind is FrameKind.BLOCK:
            self._engine_loop.submit(partial(self._engine.transfers.load_block, request, payload))
        else:
            self._engine_loop.submit(
                partial(self._engine.transfers.load_state_checkpoint, request, header.key, payload)
            )
        self._unflushed += len(payload)
        if self._unflushed > WINDOW_BYTES:
            await self._engine_loop.flush()
            self._unflushed = 0


def _report(address: str, fault: Exception) -> None:
    logger.warning("A KV transfer from %s failed: %s. The rest is computed here.", address, describe(fault))
