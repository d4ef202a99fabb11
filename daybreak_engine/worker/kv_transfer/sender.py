"""Implements the sending end of KV transfer: serve requests' KV and cached blocks to other services.

After prefill, a request keeps its KV pages and recurrent state for a limited time, called its lease, so that
the decode worker can pull them. The lease ends when `Pull` ends in any way other than a preemption, when the
request's own RPC is cancelled, or LEASE_SECONDS after the first token or the last message pulled. The blocks
stay cached afterwards, so a late decode worker can still fetch them as a prefix.

Blocks are read outside the engine thread, so a transfer never waits for a step.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from daybreak_core.mesh.rpc import abort
from daybreak_core.telemetry.metrics import duration_histogram
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.request import RequestStatus
from daybreak_engine.worker.engine_loop import RequestHandle
from daybreak_engine.worker.kv_transfer.peers import (
    FINGERPRINT_MISMATCH,
    PREEMPTED,
    FingerprintCheck,
    block_header,
    tail_headers,
)
from kvstore import wire
from kvstore.frame import Frame, FrameHeader
from kvstore.servicer import KVSourceServicer, Lease, RpcContext, read_until_miss
from kvstore.tiers import Tiers
from kvstore.transport import Transport

LEASE_SECONDS = 60.0
# How long `AwaitTransfer` waits for its `Prefill` call, which the gateway started at the same time. After
# that, decode computes the prompt itself.
ARRIVAL_TIMEOUT_SECONDS = 5.0


class PendingTransfer:
    """Tracks a request whose KV another worker is expected to pull."""

    def __init__(self, handle: RequestHandle) -> None:
        self.lease = Lease(LEASE_SECONDS)
        self.handle = handle
        self.progress = SequenceUpdate()  # All the request's updates so far, merged into one.
        self.updated_at = 0.0
        self.withdrawn = False

    @property
    def has_token(self) -> bool:
        """Whether the request has sampled its last token on this worker or finished, so its KV is final."""
        return bool(self.progress.token_ids or self.progress.finish_reason)

    def record(self, update: SequenceUpdate) -> None:
        """Merge an engine update into `self.progress`, and wake the RPCs that are waiting to send the KV.

        Once the request has sampled its token, this also starts the lease: the time limit within which the
        receiver must pull the KV.
        """
        logprobs_offset = self.progress.prompt_logprobs_offset or update.prompt_logprobs_offset
        self.progress.MergeFrom(update)
        self.progress.prompt_logprobs_offset = logprobs_offset
        self.updated_at = time.monotonic()
        if self.has_token:
            self.lease.renew()
        self.handle.notify()


class KVSender(KVSourceServicer):
    """Implements the gRPC service through which other services read this worker's KV.

    They can pull a request's KV after prefill or for a migration, or fetch cached blocks from the KV cache
    and its offload tiers (host memory and disk).

    `pools_are_memory` says that the KV cache is in this process's host memory, so the event loop can copy
    from it without a thread.
    """

    def __init__(
        self,
        engine: EngineCore,
        tiers: Tiers,
        transport: Transport,
        fingerprint_check: FingerprintCheck,
        pools_are_memory: bool,
    ) -> None:
        super().__init__(transport, self._read_any_tier, self._has_in_memory)
        # Measures from when the token is sampled and the receiver has pages, until all is sent. The earlier
        # part of a transfer overlaps with prefill.
        self.transfer_wait = duration_histogram()
        self._pools_are_memory = pools_are_memory
        self._tiers = tiers
        self._reader = engine.transfers
        self._kv_cache = engine.kv_cache_manager
        self._runner = engine.runner
        self._fingerprint_check = fingerprint_check
        self._transfers: dict[str, PendingTransfer] = {}
        self._arrival = asyncio.Event()

    @contextlib.contextmanager
    def hold_for_transfer(self, name: str, handle: RequestHandle) -> Iterator[PendingTransfer]:
        """Let another worker pull the request's KV under the id `name`, until the context exits.

        Raise RequestError if `name` is in use. It stays in use for ARRIVAL_TIMEOUT_SECONDS after the exit.
        """
        if name in self._transfers:
            raise RequestError(f"The KV transfer id {name!r} is in use. Give each attempt its own.")
        self._transfers[name] = transfer = PendingTransfer(handle)
        self._arrival.set()
        self._arrival = asyncio.Event()
        try:
            yield transfer
        finally:
            transfer.lease.end()
            transfer.withdrawn = True
            handle.notify()
            # Keep the entry for a while, so that a late peer learns the outcome instead of waiting for it.
            asyncio.get_running_loop().call_later(ARRIVAL_TIMEOUT_SECONDS, self._transfers.pop, name)

    async def AwaitTransfer(
        self, message: pb.AwaitTransferRequest, context: RpcContext
    ) -> pb.AwaitTransferResponse:
        """Respond once this worker has scheduled the request that `message` names.

        The receiving worker waits for the response before it allocates pages and calls `Pull`. The call fails
        with NOT_FOUND if the request does not arrive within ARRIVAL_TIMEOUT_SECONDS or is dropped, and with
        FAILED_PRECONDITION if the caller's model fingerprint differs.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ARRIVAL_TIMEOUT_SECONDS):
                while message.id not in self._transfers:
                    await self._arrival.wait()
        transfer = await self._find(message, context)
        request = transfer.handle.request
        await transfer.handle.until(
            lambda: request.status is RequestStatus.RUNNING or transfer.has_token or transfer.withdrawn
        )
        await self._check_live(transfer, context)
        return pb.AwaitTransferResponse()

    async def Pull(self, message: pb.PullRequest, context: RpcContext) -> None:
        """Stream a request's KV to the calling worker, then let this worker free the request's pages.

        If the request is preempted during the stream, the call fails with the status PREEMPTED, and the
        request stays available for another `Pull`.
        """
        transfer = await self._find(message, context)
        preempted = False
        try:
            preempted = not await self._stream_state(transfer, message, context)
        finally:
            if not preempted:
                transfer.lease.end()
        # The caller must free its pages, because the request that preempted this one may need them.
        if preempted:
            await abort(context, PREEMPTED, "the request was preempted")

    async def _stream_state(
        self, transfer: PendingTransfer, message: pb.PullRequest, context: RpcContext
    ) -> bool:
        """Stream a request's KV to the caller, and return False if the request is preempted before the end.

        Full blocks after the caller's `known_blocks` are sent as they are computed. Then come the partial
        block and the recurrent state, and last an update with the sampled token. If the request finishes on
        this worker, the remaining KV is skipped and only the update is sent.
        """
        request, sent, start = transfer.handle.request, max(message.known_blocks, 0), time.monotonic()

        def renew() -> None:
            if transfer.has_token:
                transfer.lease.renew()

        def has_update() -> bool:
            return (
                request.num_full_blocks > sent
                or request.status is RequestStatus.WAITING
                or transfer.has_token
                or transfer.withdrawn
            )

        while True:
            await transfer.handle.until(has_update)
            if transfer.progress.finish_reason:
                break
            await self._check_live(transfer, context)
            if request.status is RequestStatus.WAITING:
                return False
            is_last = transfer.has_token
            headers = [
                block_header(self._runner, key)
                for key in request.key_chain.keys[sent : request.num_full_blocks]
            ]
            sent += len(headers)
            # If a block has been evicted, the caller notices, because the next frame is not the expected one.
            frames = self._cached(headers, transfer if is_last else None)
            await self._send(frames, self._pools_are_memory, message.transport, context, renew)
            if is_last:
                break
        await context.write(wire.encode(pb.PullResponse(update=transfer.progress)))
        self.transfer_wait.observe(time.monotonic() - max(start, transfer.updated_at))
        return True

    def _has_in_memory(self, header: FrameHeader) -> bool:
        return (
            self._pools_are_memory
            if self._kv_cache.has(header.kind, header.key)
            else self._tiers.is_in_memory(header)
        )

    def _read_any_tier(self, header: FrameHeader, is_hit: bool) -> bytes | None:
        payload = self._reader.read(header.kind, header.key)
        return self._tiers.read(header, is_hit) if payload is None else payload

    def _cached(self, headers: Iterable[FrameHeader], tail_of: PendingTransfer | None) -> Iterator[Frame]:
        """Yield (header, payload) for each cached KV block in `headers`, stopping at the first miss.

        If `tail_of` is given, that request's partial block and recurrent state follow, even after a miss,
        provided that the request is still held for transfer.
        """
        yield from read_until_miss(headers, self._read_any_tier, is_hit=False)
        if tail_of and (tail := self._reader.read_tail(tail_of.handle.request)):
            partial_block, slot = tail_headers(
                self._runner, tail_of.handle.request, tail_of.progress.num_computed_tokens
            )
            yield partial_block, bytes(tail.partial_block)
            yield slot, bytes(tail.slot)

    async def _find(
        self, message: pb.AwaitTransferRequest | pb.PullRequest, context: RpcContext
    ) -> PendingTransfer:
        """Return the pending KV transfer with the id in `message`.

        Abort the RPC if there is no such transfer, or if the caller's model fingerprint differs from this
        worker's. A mismatch also ends the transfer's lease, which lets this worker free the request's pages.
        """
        transfer = self._transfers.get(message.id)
        if not self._fingerprint_check.allows(message.fingerprint, context.peer()):
            if transfer:
                transfer.lease.end()
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, FINGERPRINT_MISMATCH)
        if transfer is None:
            await abort(context, grpc.StatusCode.NOT_FOUND, "the request never came, or its lease has ended")
        return transfer

    @staticmethod
    async def _check_live(transfer: PendingTransfer, context: RpcContext) -> None:
        """Abort the RPC with NOT_FOUND if this worker has dropped the request before it finished."""
        if transfer.withdrawn and not transfer.progress.finish_reason:
            await abort(context, grpc.StatusCode.NOT_FOUND, "the request was dropped, or its lease has ended")
