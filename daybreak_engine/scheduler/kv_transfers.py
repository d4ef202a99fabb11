"""Keeps the books of KV that enters or leaves the KV cache other than by a step."""

from daybreak_engine.scheduler.kv_cache_manager import KVCacheManager
from daybreak_engine.scheduler.request import KVTail, Request, RequestStatus
from daybreak_engine.scheduler.scheduler import Scheduler
from daybreak_engine.scheduler.step import Runner
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS


class KVTransfers:
    """Loads received KV into requests' pages, and reads cached KV for other services.

    Any thread may call the `read*` methods. The others belong to the engine's thread.
    """

    def __init__(self, runner: Runner, cache: KVCacheManager, scheduler: Scheduler) -> None:
        self._runner, self._cache, self._scheduler = runner, cache, scheduler

    # The next five methods do nothing unless the request is still LOADING_KV. State may arrive after an
    # abort, when the request's pages belong to another request.

    def load_block(self, request: Request, data: bytes | memoryview) -> None:
        """Write a KV block that was received from elsewhere into the request's next unfilled block.

        The block also enters the prefix cache. This does nothing unless the request is LOADING_KV.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._write_block(request, data)
            self._scheduler.on_progress(request)

    def load_state_checkpoint(self, request: Request, key: bytes, data: bytes | memoryview) -> None:
        """Add a received copy of a model's recurrent state to the prefix cache.

        `data` is the state at the end of the KV block whose hash is `key`. `request` is the request that is
        loading this prefix, and gives up its state slot to hold a new checkpoint. This does nothing unless
        the request is LOADING_KV.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._write_state_checkpoint(request, key, data)

    def finish_transfer(self, request: Request, tail: KVTail, token: int) -> None:
        """Complete a KV transfer, and start decoding from `token`, which the sending engine sampled.

        All full blocks must have been loaded. `tail` holds the last, partial KV block and any recurrent
        state. The request reports neither `token` nor prompt logprobs as output. This does nothing unless the
        request is LOADING_KV.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._write_tail(request, tail)
            request.pending_prompt_logprobs = range(0)
            request.append(token)
            request.first_sampled_position = request.num_tokens
            self._scheduler.set_status(request, RequestStatus.RUNNING)

    def unload(self, request: Request) -> None:
        """Cancel a request's KV load: free its pages, and reset it to NEW so that it can be added again.

        The blocks that it received stay in the prefix cache. This does nothing unless the request is
        LOADING_KV.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._scheduler.set_status(request, RequestStatus.NEW)

    def end_load(self, request: Request) -> None:
        """End a request's KV load, free its pages, and put it back in the waiting queue.

        The blocks that it received are in the prefix cache, so it will start from its longest prefix hit like
        any other request. This does nothing unless the request is LOADING_KV.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._scheduler.set_status(request, RequestStatus.WAITING)

    def _write_block(self, request: Request, data: bytes | memoryview) -> None:
        """Write `data` into the request's pages as its next full block, and add it to the prefix cache."""
        self._runner.kv.write_block(*self._cache.next_block(request), data)
        self._cache.record_block(request)

    def _write_state_checkpoint(self, request: Request, key: bytes, data: bytes | memoryview) -> None:
        """Add a received checkpoint of recurrent state to the prefix cache, under the block hash `key`.

        No other slot is sure to be free, so the checkpoint takes over the state slot of `request`, which is
        loading this prefix. The request is left without a slot. If that checkpoint is already cached, nothing
        happens.
        """
        assert request.slot is not None
        if not self._cache.slots.has(key):
            self._runner.kv.write_slot(request.slot, data)
            self._cache.slots.record(request.slot, key)
            request.slot = None

    def _write_tail(self, request: Request, tail: KVTail) -> None:
        """Write the end of a KV transfer into the request's cache, and mark all its tokens as computed.

        `tail` holds the last, partial KV block and any recurrent state.
        """
        assert request.num_full_blocks == request.num_tokens // BLOCK_TOKENS
        if tail.partial_block:
            self._runner.kv.write_block(*self._cache.next_block(request), tail.partial_block)
        if request.slot is not None:
            self._runner.kv.write_slot(request.slot, tail.slot)
        self._cache.mark_computed(request, request.num_tokens)

    def read(self, kind: FrameKind, key: bytes) -> bytes | None:
        """Return a copy of a cached block or state checkpoint, or None on a miss."""
        return self.read_state_checkpoint(key) if kind is FrameKind.STATE_CHECKPOINT else self.read_block(key)

    def read_block(self, key: bytes) -> bytes | None:
        return self._cache.pages.read(
            key, lambda page, block: self._runner.kv.read_block(page, block, BLOCK_TOKENS)
        )

    def read_state_checkpoint(self, key: bytes) -> bytes | None:
        return self._cache.slots.read(key, self._runner.kv.read_slot)

    def read_tail(self, request: Request) -> KVTail | None:
        """Return a copy of a request's last, partial KV block and its recurrent state, to end a KV transfer.

        Return None unless the request is HELD_FOR_TRANSFER both before and after the copy. No lock is needed,
        because a request's status changes before its pages are freed.
        """
        pages, slot, num_computed_tokens = request.pages, request.slot, request.num_computed_tokens
        if request.status is not RequestStatus.HELD_FOR_TRANSFER:
            return None
        page, within = divmod(num_computed_tokens, self._runner.page_tokens)
        block, tokens = divmod(within, BLOCK_TOKENS)
        tail = KVTail(
            self._runner.kv.read_block(int(pages[page]), block, tokens) if tokens else b"",
            b"" if slot is None else self._runner.kv.read_slot(slot),
        )
        return tail if request.status is RequestStatus.HELD_FOR_TRANSFER else None
