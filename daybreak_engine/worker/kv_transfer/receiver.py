"""Implements the receiving end of KV transfer: load a request's KV from elsewhere, then start the request.

Nothing here fails a request. If a block is damaged, or the sender dies or drops the request, the blocks that
arrived intact are kept and a warning is logged. The receiver then looks for the missing blocks in other
caches, and the engine recomputes the rest. Later requests may still use the same sender.
"""

import logging
import time
from collections.abc import Callable, Sequence

import grpc

from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.node import Node
from daybreak_core.telemetry.metrics import duration_histogram
from daybreak_core.telemetry.tracing import mark_failed
from daybreak_engine.engine import EngineCore
from daybreak_engine.worker.engine_loop import RequestHandle
from daybreak_engine.worker.kv_transfer.page_loader import PageLoader
from daybreak_engine.worker.kv_transfer.peers import block_header, tail_headers
from daybreak_engine.worker.kv_transfer.prefix_lookup import ExternalPrefix, PrefixFetcher
from daybreak_engine.worker.kv_transfer.watcher import TransferWatcher, WatchedTransfer
from kvstore.fetch import Fetcher
from kvstore.frame import HEADER_BYTES, Frame, FrameError, FrameHeader, FrameKind

logger = logging.getLogger(__name__)

# How long a transfer waits for its next message. It is more patient than a prefix fetch, because the gateway
# chose it over computing the prompt here, and many transfers may share a slow link.
TRANSFER_SILENCE_SECONDS = 60.0


class KVReceiver:
    """Fills requests' pages with KV from a prefill worker, or with a prefix that is cached elsewhere."""

    def __init__(
        self,
        node: Node,
        engine: EngineCore,
        new_loader: Callable[[RequestHandle], PageLoader],
        watcher: TransferWatcher,
        fetcher: Fetcher,
        prefix_fetcher: PrefixFetcher,
    ) -> None:
        self.prefix_wait = duration_histogram()
        self._node, self._runner, self._kv_cache = node, engine.runner, engine.kv_cache_manager
        self._new_loader, self._watcher = new_loader, watcher
        self._fetcher, self._prefix_fetcher = fetcher, prefix_fetcher

    async def start(self, handle: RequestHandle, source: str) -> SequenceUpdate | None:
        """Load whatever KV other workers and caches have for a request, and add the request to the engine.

        `source` is the address of the worker that prefills or hands off the request, or empty if there is
        none. If the KV transfer from `source` succeeds, return that worker's update, which has the token that
        it sampled. If that update has a finish reason, the output is complete and the request does not run
        here. Without a successful transfer, fetch the longest cached prefix, and return None.
        """
        with self._new_loader(handle) as loader:
            if source:
                try:
                    with self._watcher.watch(source, handle.message.id) as transfer:
                        return await self._take_over(loader, transfer, source)
                except FrameError as error:
                    logger.warning(
                        "A KV transfer from %s failed: %s. The rest is computed here.", source, error
                    )
                    await loader.flush()
            if handle.request.max_hit_blocks:
                # Asking an unreachable source again would cost another timeout.
                lost = [source] if source and self._is_unreachable(source) else []
                await self._load_longest_prefix(loader, [*handle.message.avoid, *lost])
            loader.compute_rest()
        return None

    async def prefetch(self, handle: RequestHandle, source: str) -> None:
        """Copy a request's full blocks from the worker at `source` into the prefix cache.

        This first waits for the scheduler to give the request pages, and leaves it LOADING_KV, so it does not
        run. Copying stops without an error at the first block that cannot be fetched.
        """
        if blocks := len(handle.request.key_chain.keys):
            with self._new_loader(handle) as loader:
                await self._load(loader, ExternalPrefix(blocks, address=source))

    async def _take_over(self, loader: PageLoader, transfer: WatchedTransfer, source: str) -> SequenceUpdate:
        """Receive a request's KV from the worker at `source`, and return that worker's update.

        The request holds pages here only while it has pages there. Raise FrameError if the transfer fails.
        """
        request = loader.request
        while True:
            state = await transfer.until(lambda state: state.is_scheduled)
            if state.error:
                raise FrameError(state.error)
            request.cached_tokens = 0  # Blocks left by a failed transfer do not count as a prefix cache hit.
            if state.update.finish_reason:
                return state.update
            await loader.reserve()
            with self._node.tracing.span("transfer", {"daybreak.source": source}) as span:
                span.set_attribute("daybreak.blocks", len(request.key_chain.keys) - loader.blocks)
                update, start = None, time.monotonic()
                try:
                    if update := await self._receive(loader, transfer, source):
                        transfer.seconds_with_pages = time.monotonic() - start
                        return update
                finally:
                    if update is None:
                        mark_failed(span, "incomplete")
            loader.unload()  # The request that preempted this one there may need these pages here.

    async def _receive(
        self, loader: PageLoader, transfer: WatchedTransfer, source: str
    ) -> SequenceUpdate | None:
        """Fetch a request's blocks as the sender computes them, then its tail, and let the engine decode.

        Return the sender's update, or None if the sender has preempted the request. If the update has a
        finish reason, decoding does not start.
        """
        request, keys, seen = loader.request, loader.request.key_chain.keys, loader.blocks

        async def fetch(blocks: int, tail: Sequence[FrameHeader] = ()) -> bool:
            headers = [*(block_header(self._runner, key) for key in keys[loader.blocks : blocks]), *tail]
            if not headers:
                return True
            with transfer.renewing():
                others = await loader.commit(loader.fetch(source, headers, True, TRANSFER_SILENCE_SECONDS))
            return loader.blocks >= blocks and len(others) == len(tail)

        while True:
            state = await transfer.until(lambda state: not state.is_scheduled or state.blocks > seen)
            if transfer.is_final:
                break
            if not state.is_scheduled:
                return None
            # A miss here means that the request was preempted, which the next report will say.
            await fetch(seen := state.blocks)
        if state.error:
            raise FrameError(state.error)
        if not state.update.finish_reason:
            tail = tail_headers(self._runner, request, request.num_tokens, loader.handle.message.id)
            # The report's frames are the tail, after the blocks from this one on.
            first = len(keys) + len(tail) - len(state.frames) if state.frames else len(keys)
            if not await fetch(first, () if state.frames else tail) or len(state.update.token_ids) != 1:
                raise FrameError("that worker no longer has all of the request's KV")
            if state.frames:
                headers = [*(block_header(self._runner, key) for key in keys[first:]), *tail]
                frames = _parse_frames(headers, state.frames)
                self._fetcher.count(source, sum(len(payload) for _, payload in frames))
                # Blocks that were in the prefix cache here may be shared, and must not be written.
                await loader.commit(loader.write(frames[loader.blocks - first :]))
            loader.finish(state.update.token_ids[0])
        return state.update

    async def _load_longest_prefix(self, loader: PageLoader, avoid: list[str]) -> None:
        """Load the longest prefix that is cached elsewhere, from services whose address is not in `avoid`.

        A recurrent model can resume only from a checkpoint. If the one at the prefix's end does not arrive,
        an earlier one is looked for, because the blocks that did arrive are useless without.
        """
        request, find = loader.request, self._prefix_fetcher.find
        if not (prefix := await find(request, avoid, request.max_hit_blocks)):
            return
        if await self._load(loader, prefix) or not self._runner.num_slots:
            return
        await loader.flush()
        # The channel's state alone would not do: where ranks fetch, this process may never have connected.
        avoid += filter(self._is_unreachable, loader.failed_peers)
        if earlier := await find(request, avoid, min(loader.blocks, prefix.blocks - 1)):
            await self._load(loader, earlier)

    async def _load(self, loader: PageLoader, prefix: ExternalPrefix) -> bool:
        """Wait until the request has its pages, and fetch the KV blocks of `prefix` into them.

        Return whether the checkpoint of recurrent state at the end of `prefix` has arrived or was already
        cached. The result matters only in a recurrent model.
        """
        last_key = loader.request.key_chain.keys[prefix.blocks - 1]
        with self._prefix_fetcher.reading_ahead(loader.request, prefix) as reading:
            if not loader.has_pages:
                await loader.reserve()
            reading.cancel()
            start = time.monotonic()
            with self._node.tracing.span("fetch prefix", {"daybreak.blocks": prefix.blocks - loader.blocks}):
                has_arrived = bool(await loader.commit(self._prefix_fetcher.frames(loader, prefix)))
            self.prefix_wait.observe(time.monotonic() - start)
        if has_arrived:
            loader.commit_state_checkpoint(last_key)
        return has_arrived or self._kv_cache.has(FrameKind.STATE_CHECKPOINT, last_key)

    def _is_unreachable(self, address: str) -> bool:
        return self._node.channels.get(address).get_state() != grpc.ChannelConnectivity.READY


def _parse_frames(headers: Sequence[FrameHeader], encoded: Sequence[bytes]) -> list[Frame]:
    """Return the frames in `encoded`, or raise FrameError unless they are those of `headers`, and intact."""
    if len(encoded) != len(headers):
        raise FrameError("the report has other frames than expected")
    frames: list[Frame] = []
    for header, data in zip(headers, encoded, strict=True):
        header.check(data[:HEADER_BYTES], payload := memoryview(data)[HEADER_BYTES:])
        frames.append((header, payload))
    return frames
