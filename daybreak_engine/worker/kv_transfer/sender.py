"""Implements the sending end of KV transfer: report on held requests, and serve KV to other services.

After prefill, a request keeps its KV pages and recurrent state for a limited time, called its lease, so that
the decode worker can fetch them. The lease ends when that worker releases it or its `Watch` stream ends, when
the gateway cancels the request, or LEASE_SECONDS after the first token or the last renewal. The blocks stay
cached afterwards, so a late decode worker can still fetch them as a prefix.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from functools import partial

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from daybreak_core.tasks import discard
from daybreak_core.telemetry.metrics import duration_histogram
from daybreak_engine.kv_agent.agent import KVAgent
from daybreak_engine.kv_agent.group import AgentGroup
from daybreak_engine.kv_agent.servicer import KVCacheServicer
from daybreak_engine.scheduler.request import RequestStatus
from daybreak_engine.scheduler.step import Runner
from daybreak_engine.worker.engine_loop import RequestHandle
from daybreak_engine.worker.kv_transfer.directory import Directory
from daybreak_engine.worker.kv_transfer.peers import (
    FINGERPRINT_MISMATCH,
    FingerprintCheck,
    block_header,
    tail_headers,
)
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import BLOCK_TOKENS
from kvstore.servicer import Lease, RpcContext
from kvstore.tiers import Tiers
from kvstore.transport import Transport
from kvstore.wire import INLINE_BYTES

LEASE_SECONDS = 60.0
# How long a watched transfer may take to arrive from the gateway, which started both ends at the same time.
# After that, decode computes the prompt itself.
ARRIVAL_TIMEOUT_SECONDS = 5.0
# A `WatchResponse` takes no more transfers once its frames have this many bytes.
_REPORT_BYTES = 1 << 20
# A request that is itself loading a prefix will have to queue again.
_UNSCHEDULED = RequestStatus.NEW, RequestStatus.WAITING, RequestStatus.LOADING_KV


class _Watch:
    """Holds the state of one `Watch` call: the ids that it follows, and those with news for it."""

    def __init__(self) -> None:
        # The last (is_scheduled, blocks) that was reported for each id, until its final state has been sent.
        self.reported: dict[str, tuple[bool, int]] = {}
        self.changed: dict[str, None] = {}
        self.errors: dict[str, str] = {}
        self.wake = asyncio.Event()
        self.accepts_frames = False
        self.is_closed = False

    def note(self, name: str) -> None:
        if name in self.reported:
            self.changed[name] = None
            self.wake.set()

    def fail(self, name: str, error: str) -> None:
        if name in self.reported:
            self.errors[name] = error
            self.note(name)

    def close(self) -> None:
        self.is_closed = True
        self.wake.set()


class PendingTransfer:
    """Tracks a request whose KV another worker is expected to fetch."""

    def __init__(self, name: str, handle: RequestHandle, runner: Runner, directory: Directory) -> None:
        self.lease = Lease(LEASE_SECONDS)
        self.request = handle.request
        self.progress = SequenceUpdate()  # All the request's updates so far, merged into one.
        self.tail: list[FrameHeader] = []
        self.updated_at = 0.0
        self.withdrawn = False
        self._earlier_blocks = self.request.num_full_blocks
        self._name, self._handle, self._runner, self._directory = name, handle, runner, directory

    @property
    def has_token(self) -> bool:
        """Whether the request has sampled its last token on this worker or finished, so its KV is final."""
        return bool(self.progress.token_ids or self.progress.finish_reason)

    def new_block_keys(self, reported_blocks: int) -> list[bytes]:
        """Return the keys of the last full blocks, which the receiver is unlikely to have.

        It may have any block that was reported to it, was a prefix cache hit here, or preceded a migration.
        """
        first = max(reported_blocks, self.progress.cached_tokens // BLOCK_TOKENS, self._earlier_blocks)
        return self.request.key_chain.keys[first : self.progress.num_computed_tokens // BLOCK_TOKENS]

    def record(self, update: SequenceUpdate) -> None:
        """Merge an engine update into `self.progress`, and have it reported to the receiver.

        Once the request has sampled its token, this also lists its tail, and starts the lease: the time limit
        within which the receiver must fetch the KV.
        """
        logprobs_offset = self.progress.prompt_logprobs_offset or update.prompt_logprobs_offset
        self.progress.MergeFrom(update)
        self.progress.prompt_logprobs_offset = logprobs_offset
        self.updated_at = time.monotonic()
        if update.token_ids and not update.finish_reason:
            self.tail = tail_headers(
                self._runner, self.request, self.progress.num_computed_tokens, self._name
            )
            self._directory.add_tail(self.request, self.tail)
            self.lease.renew()
        self._handle.on_change()


class KVSender(KVCacheServicer):
    """Implements the gRPC service through which other services read this worker's KV.

    They can take over a request after prefill or in a migration, or fetch cached blocks from the KV cache
    and its offload tiers (host memory and disk).
    """

    def __init__(
        self,
        runner: Runner,
        agent: KVAgent | AgentGroup,
        directory: Directory,
        tiers: Tiers,
        transport: Transport,
        fingerprint_check: FingerprintCheck,
    ) -> None:
        sizes = {
            FrameKind.BLOCK: runner.block_bytes,
            FrameKind.STATE_CHECKPOINT: runner.state_checkpoint_bytes,
        }
        super().__init__(transport, agent, directory.locate, sizes, tiers)
        # Measures from when the token is sampled and the receiver has pages, until all has arrived. The
        # earlier part of a transfer overlaps with prefill.
        self.transfer_wait = duration_histogram()
        self._runner, self._directory, self._fingerprint_check = runner, directory, fingerprint_check
        self._transfers: dict[str, PendingTransfer] = {}
        self._watches: set[_Watch] = set()
        self._watch_of: dict[str, _Watch] = {}  # By the id of each transfer that is not yet released.
        self._arrival_timers: dict[str, asyncio.TimerHandle] = {}

    @contextlib.contextmanager
    def hold_for_transfer(self, name: str, handle: RequestHandle) -> Iterator[PendingTransfer]:
        """Let another worker take the request's KV under the id `name`, until the context exits.

        Raise RequestError if `name` is in use. It stays in use for ARRIVAL_TIMEOUT_SECONDS after the exit.
        """
        if name in self._transfers:
            raise RequestError(f"The KV transfer id {name!r} is in use. Give each attempt its own.")
        self._transfers[name] = transfer = PendingTransfer(name, handle, self._runner, self._directory)
        handle.on_change = partial(self._note, name)
        if timer := self._arrival_timers.pop(name, None):
            timer.cancel()
        try:
            yield transfer
        finally:
            transfer.lease.end()
            transfer.withdrawn = True
            self._directory.remove_tail(transfer.tail)
            self._note(name)
            # Keep the entry for a while, so that a late peer learns the outcome instead of waiting for it.
            asyncio.get_running_loop().call_later(ARRIVAL_TIMEOUT_SECONDS, self._transfers.pop, name)

    def close_watches(self) -> None:
        """End all `Watch` calls, which would otherwise delay the shutdown of a worker that has drained."""
        for watch in self._watches:
            watch.close()

    async def Watch(self, requests: object, context: RpcContext) -> None:
        """Report to one receiving worker on the transfers that it names, until the call ends.

        Changes that pile up while a message is being written go into one, with each transfer's latest state.
        """
        self._watches.add(watch := _Watch())
        reading = asyncio.create_task(self._read_requests(watch, context))
        reading.add_done_callback(lambda _: watch.close())
        try:
            while watch.changed or not watch.is_closed:
                if not watch.changed:
                    watch.wake.clear()
                    await watch.wake.wait()
                elif (response := await self._report(watch)).transfers:
                    await context.write(response)
        finally:
            discard(reading)
            self._watches.remove(watch)
            for name in [name for name, owner in self._watch_of.items() if owner is watch]:
                self._release(watch, name)

    async def _read_requests(self, watch: _Watch, context: RpcContext) -> None:
        while isinstance(request := await context.read(), pb.WatchRequest):
            watch.accepts_frames = request.accepts_frames
            is_alike = self._fingerprint_check.allows(request.fingerprint, context.peer())
            for name in request.ids:
                self._follow(watch, name)
                if not is_alike:
                    watch.fail(name, FINGERPRINT_MISMATCH)
            for ended in request.released:
                if ended.seconds_with_pages and (transfer := self._transfers.get(ended.id)):
                    since_token = time.monotonic() - transfer.updated_at
                    self.transfer_wait.observe(min(since_token, ended.seconds_with_pages))
                self._release(watch, ended.id)

    def _follow(self, watch: _Watch, name: str) -> None:
        """Start reporting the transfer `name` to `watch`. If it is reported already, only renew its lease."""
        transfer, earlier = self._transfers.get(name), self._watch_of.get(name)
        if transfer and transfer.has_token:
            transfer.lease.renew()
        if earlier is watch:
            return
        if earlier:
            earlier.fail(name, "another worker has asked for the request")
        self._watch_of[name], watch.reported[name] = watch, (False, 0)
        if transfer:
            watch.note(name)
        elif name not in self._arrival_timers:
            loop = asyncio.get_running_loop()
            self._arrival_timers[name] = loop.call_later(ARRIVAL_TIMEOUT_SECONDS, self._give_up, name)

    def _give_up(self, name: str) -> None:
        del self._arrival_timers[name]
        if watch := self._watch_of.get(name):
            watch.fail(name, "the request never came, or its lease has ended")

    def _release(self, watch: _Watch, name: str) -> None:
        if self._watch_of.get(name) is watch:
            del self._watch_of[name]
            if transfer := self._transfers.get(name):
                transfer.lease.end()
        for each in (watch.reported, watch.changed, watch.errors):
            each.pop(name, None)

    def _note(self, name: str) -> None:
        if watch := self._watch_of.get(name):
            watch.note(name)

    async def _report(self, watch: _Watch) -> pb.WatchResponse:
        """Take the transfers that have news for `watch`, and return their states."""
        response, size = pb.WatchResponse(), 0
        while watch.changed and size < _REPORT_BYTES:
            del watch.changed[name := next(iter(watch.changed))]
            transfer, error = self._transfers.get(name), watch.errors.pop(name, "")
            if error or transfer is None or (transfer.withdrawn and not transfer.progress.finish_reason):
                del watch.reported[name]
                response.transfers.add(
                    id=name, error=error or "the request was dropped, or its lease has ended"
                )
            elif transfer.has_token:
                _, blocks = watch.reported.pop(name)
                frames = await self._small_frames(transfer, blocks) if watch.accepts_frames else []
                response.transfers.add(id=name, is_scheduled=True, update=transfer.progress, frames=frames)
                size += sum(map(len, frames))
            # A held request's token is on its way from the engine, and one report then says everything.
            elif transfer.request.status is not RequestStatus.HELD_FOR_TRANSFER:
                request = transfer.request
                is_scheduled = request.status not in _UNSCHEDULED
                state = is_scheduled, request.num_full_blocks if is_scheduled else 0
                if state != watch.reported[name]:
                    watch.reported[name] = state
                    response.transfers.add(id=name, is_scheduled=is_scheduled, blocks=state[1])
        return response

    async def _small_frames(self, transfer: PendingTransfer, reported_blocks: int) -> list[bytes]:
        """Return a transfer's last frames if they can be read at once, and otherwise none.

        They are its tail, after its new blocks if those are small enough too.
        """
        if not isinstance(self._agent, KVAgent) or transfer.progress.finish_reason:
            return []
        keys = transfer.new_block_keys(reported_blocks)
        room = INLINE_BYTES - sum(header.size or 0 for header in transfer.tail)
        fitting = keys if len(keys) * self._runner.block_bytes <= room else []
        headers = [*(block_header(self._runner, key) for key in fitting), *transfer.tail]
        found = await self._locate([header.name for header in headers])
        after = max((cached.after for cached in found), default=0)
        if not self._agent.is_quick([cached.place for cached in found], after):
            return []
        if len(payloads := await self.read_cached(headers)) < len(headers):
            return []
        self.bytes_sent += sum(map(len, payloads))
        return [header.encode(data) + data for header, data in zip(headers, payloads, strict=True)]
