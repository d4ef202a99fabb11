"""Keeps the books of KV that enters the KV cache from elsewhere. No KV passes through the engine's thread.

A load goes like this. The scheduler admits the request as LOADING_KV, and the request's empty pages and its
slot are pinned. Other threads or processes write to them. Once a batch has been written and verified, it is
committed, which adds it to the prefix cache. The pins outlast even an abort of the request, and are dropped
only when nothing can write any more.
"""

from dataclasses import dataclass, field

from daybreak_engine.scheduler.kv_cache_manager import KVCacheManager
from daybreak_engine.scheduler.request import Request, RequestStatus
from daybreak_engine.scheduler.scheduler import Scheduler
from daybreak_engine.scheduler.step import Runner
from kvstore.keys import BLOCK_TOKENS


@dataclass(eq=False)
class KVLoad:
    """Describes the memory that one admission of a request has reserved for KV from elsewhere.

    The engine's thread fills in the fields at that admission, and `fence` last.
    """

    request: Request
    pages: list[int] = field(default_factory=list)  # The request's page table.
    slot: int | None = None
    cached_blocks: int = 0  # The blocks that came from the prefix cache, and must not be written.
    fence: int | None = None  # The ticket that writes must wait for (see `runner_kv`).


class KVTransfers:
    """Reserves pages for KV loads, and commits what has arrived. It belongs to the engine's thread."""

    def __init__(self, runner: Runner, cache: KVCacheManager, scheduler: Scheduler) -> None:
        self._kv, self._cache, self._scheduler = runner.kv, cache, scheduler
        self._page_blocks = runner.page_tokens // BLOCK_TOKENS
        self._queued: dict[Request, KVLoad] = {}

    def begin(self, load: KVLoad) -> None:
        """Put the load's request in the scheduler's waiting queue. The caller must call `unpin` in the end.

        On admission the request gets its pages but does not run. It is LOADING_KV until `finish`, `unload`,
        `end` or an abort.
        """
        self._queued[load.request], load.request.loads_kv = load, True
        self._scheduler.add(load.request)

    def on_admit(self, request: Request) -> None:
        if load := self._queued.pop(request, None):
            load.pages, load.slot, load.cached_blocks = (
                list(request.pages),
                request.slot,
                request.num_full_blocks,
            )
            self._cache.pages.pin(self._written_pages(load))
            if load.slot is not None:
                self._cache.slots.pin(load.slot)
            load.fence = self._kv.fence()

    def unpin(self, load: KVLoad) -> None:
        """Let the load's pages and slot be reused once its request has freed them. All writes have ended."""
        if load.fence is None:
            del self._queued[load.request]
            return
        self._cache.pages.unpin(self._written_pages(load))
        if load.slot is not None:
            self._cache.slots.unpin(load.slot)
        self._scheduler.retry_admission()

    # The other methods do nothing unless the request is still LOADING_KV, because KV may arrive after an
    # abort.

    def commit_blocks(self, request: Request, blocks: int) -> None:
        """Add the request's blocks to the prefix cache, until it has `blocks` full ones."""
        if request.status is RequestStatus.LOADING_KV:
            while request.num_full_blocks < blocks:
                self._cache.record_block(request)
            self._scheduler.on_progress(request)

    def commit_state_checkpoint(self, load: KVLoad, key: bytes) -> None:
        """Cache the recurrent state in the load's slot as the checkpoint after the block with the hash `key`.

        No other slot is sure to be free, so the checkpoint takes over that slot, and the request is left
        without one. Nothing happens if that checkpoint is already cached.
        """
        request, slots = load.request, self._cache.slots
        if request.status is RequestStatus.LOADING_KV and load.slot is not None and not slots.has(key):
            slots.unpin(load.slot)
            slots.record(load.slot, key)
            load.slot = request.slot = None

    def finish(self, request: Request, token: int) -> None:
        """Complete a KV transfer, and start decoding from `token`, which the sending engine sampled.

        The KV of all the request's tokens must be in its pages, and the recurrent state in its slot. The
        request reports neither `token` nor prompt logprobs as output.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._cache.mark_computed(request, request.num_tokens)
            request.pending_prompt_logprobs = range(0)
            request.append(token)
            self._scheduler.set_status(request, RequestStatus.RUNNING)

    def unload(self, request: Request) -> None:
        """Free the request's pages, and reset it to NEW so that it can be added again.

        The blocks that it committed stay in the prefix cache.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._scheduler.set_status(request, RequestStatus.NEW)

    def end(self, request: Request) -> None:
        """Free the request's pages, and put it back in the waiting queue.

        The blocks that it committed are in the prefix cache, so it will start from its longest prefix hit
        like any other request.
        """
        if request.status is RequestStatus.LOADING_KV:
            self._scheduler.set_status(request, RequestStatus.WAITING)

    def _written_pages(self, load: KVLoad) -> list[int]:
        return load.pages[load.cached_blocks // self._page_blocks :]
