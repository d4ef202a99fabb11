"""Allocates KV cache pages and state slots to requests, and implements prefix caching.

A block is 32 tokens of KV, the unit of hashing and transfer. A page is the backend's unit of allocation: one
block on the CPU, and four on an Ascend NPU. A full block enters the prefix cache as soon as it is computed,
whether it belongs to a prompt or an output, and stays until its page is reused. Requests share only full
pages. Where a hit ends inside a page, those blocks are copied.

A prefix cache hit never includes a request's last token, whose logits are needed. A request that still needs
prompt logprobs computes those positions even if they are cached.

In a model with recurrent layers, each running request also has a state slot, which holds its recurrent state.
That state cannot be rewound, so a hit ends at the deepest cached block that also has a state checkpoint: a
copy of a slot, taken on a block boundary. Prefill chunks are cut so that checkpoints can be taken at these
places:

- The last block boundary before the prompt's end, in case the same prompt is sent again.
- The output's latest block boundary, for the next turn of a chat. It replaces the output's previous
  checkpoint.
- The end of the prefix that a prompt shares with cached blocks or with a waiting request, such as a common
  system prompt.
- Every STATE_CHECKPOINT_STRIDE tokens, for a long prompt that changes in the middle.

Running requests and checkpoints share one pool of slots. A request that needs a slot evicts the least
recently used checkpoint, but the checkpoints taken every STATE_CHECKPOINT_STRIDE tokens are evicted before
the others. A checkpoint is skipped if every slot is in use by a request.
"""

from collections.abc import Callable
from dataclasses import dataclass

from daybreak_engine.scheduler.page_pool import PagePool, SlotPool
from daybreak_engine.scheduler.request import Request
from daybreak_engine.scheduler.step import Runner
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS

# When requests hold more than this fraction of the pages, the worker tells gateways that it is full. The rest
# is left for running outputs to grow into.
WATERMARK = 0.9
STATE_CHECKPOINT_STRIDE = 256 * BLOCK_TOKENS

CacheListener = Callable[[FrameKind, bytes, bool], None]


@dataclass(frozen=True)
class PrefixMatch:
    """Describes a request's longest hit in the prefix cache."""

    blocks: int  # The length of the usable hit, from which the request can start.
    # The cached blocks. More than `blocks` if no state checkpoint follows the last of them.
    known_blocks: int
    pages: list[int]  # The pages that hold the first `blocks` blocks. The last may hold later blocks too.


class KVCacheManager:
    """Tracks which requests use which of the runner's pages and state slots, and what is cached in them.

    It belongs to the engine's thread, but any thread may call `match`, `has` and `names`.
    `listener(kind, key, present)` is called whenever a block or state checkpoint enters or leaves
    the cache. `capacity` is the size of the KV cache in tokens.
    """

    def __init__(self, runner: Runner, state_checkpoint_stride: int, listener: CacheListener) -> None:
        self._runner = runner
        self._stride = state_checkpoint_stride
        self._page_blocks = runner.page_tokens // BLOCK_TOKENS
        self.capacity = runner.num_pages * runner.page_tokens
        self.pages = PagePool(runner.num_pages, lambda key, has: listener(FrameKind.BLOCK, key, has))
        self.slots = SlotPool(
            runner.num_slots, lambda key, has: listener(FrameKind.STATE_CHECKPOINT, key, has)
        )

    @property
    def blocks_held(self) -> int:
        """The number of 32-token blocks that fit in the pages allocated to requests."""
        return self.pages.held * self._page_blocks

    @property
    def is_full(self) -> bool:
        """Whether more than 90% (WATERMARK) of the KV pages are allocated to requests.

        The worker reports this to gateways.
        """
        return self.pages.held > WATERMARK * self.pages.size

    def has(self, kind: FrameKind, key: bytes) -> bool:
        """Return whether the KV block or recurrent state checkpoint with the block hash `key` is cached."""
        return self.slots.has(key) if kind is FrameKind.STATE_CHECKPOINT else self.pages.find(key) is not None

    def names(self) -> set[bytes]:
        """Return the name of every cached KV block and recurrent state checkpoint.

        A name is the entry's kind followed by its block hash. The worker publishes the names in Redis, so
        that other workers can find what is cached here.
        """
        return {
            *map(FrameKind.BLOCK.of, self.pages.keys()),
            *map(FrameKind.STATE_CHECKPOINT.of, self.slots.keys()),
        }

    def match(self, request: Request) -> PrefixMatch:
        """Find the request's longest prefix in the cache, without allocating anything.

        Normally the hit leaves out the last token and, in a recurrent model, ends at a checkpoint of the
        recurrent state. Neither limit applies if `request.loads_kv` is set, because the rest of that
        request's state will come from elsewhere.
        """
        keys = request.key_chain.keys
        limit = len(keys) if request.loads_kv else request.max_hit_blocks
        pages: list[int] = []
        known = 0
        while known < limit and (page := self.pages.find(keys[known])) is not None:
            pages[known // self._page_blocks :] = [page]
            known += 1
        blocks = known
        if self.slots.size and not request.loads_kv:  # Recurrent state cannot be rewound.
            while blocks and not self.slots.has(keys[blocks - 1]):
                blocks -= 1
        return PrefixMatch(blocks, known, pages[: -(-blocks // self._page_blocks)])

    def num_pages_needed(self, request: Request, match: PrefixMatch) -> int:
        """Return how many free or evictable pages it takes to admit the request with the cache hit `match`.

        Full pages of the hit that other requests are already using cost nothing.
        """
        shared = match.pages[: match.blocks // self._page_blocks]
        return self._pages_for(request.num_tokens) - sum(map(self.pages.is_held, shared))

    def allocate(self, request: Request, match: PrefixMatch) -> None:
        """Allocate KV pages for all of a request's tokens, reusing the cached prefix `match`.

        In a recurrent model, the request also gets a slot for its recurrent state. Its `num_computed_tokens`
        starts at the end of the cached prefix, or at 0 if its KV will be loaded from elsewhere (`loads_kv`).

        The caller must have checked that enough pages, and a slot if needed, are available. Cached blocks and
        state checkpoints may be evicted to make room.
        """
        full_pages, partial_page_blocks = divmod(match.blocks, self._page_blocks)
        pages = match.pages[:full_pages]
        for page in pages:
            self.pages.hold(page)
        pages += [self.pages.allocate() for _ in range(self._pages_for(request.num_tokens) - full_pages)]
        request.pages = pages
        request.num_full_blocks = full_pages * self._page_blocks
        # Only full pages are shared, so the page in which the hit ends is copied. Even if the allocation has
        # evicted that page, nothing writes to it before the copy.
        if partial_page_blocks and pages[full_pages] != match.pages[-1]:
            self._runner.kv.copy_page(match.pages[-1], pages[full_pages])
        for _ in range(partial_page_blocks):
            self.record_block(request)
        request.num_computed_tokens = 0 if request.loads_kv else match.blocks * BLOCK_TOKENS
        if self.slots.size:
            self._allocate_slot(request)
            if match.known_blocks > match.blocks:
                request.branch_points.add(match.known_blocks * BLOCK_TOKENS)

    def _allocate_slot(self, request: Request) -> None:
        """Allocate and initialize the slot that holds a request's recurrent state.

        After a prefix cache hit, the slot starts as a copy of the checkpoint at the end of the hit. Otherwise
        it starts as zeros.
        """
        if not request.num_computed_tokens:
            request.slot = self.slots.allocate()
            self._runner.kv.clear_slot(request.slot)
            return
        state_checkpoint = self.slots.use(request.key_chain.keys[request.num_full_blocks - 1])
        request.slot = self.slots.allocate()
        if request.slot != state_checkpoint:  # They are equal if the allocation evicted this very checkpoint.
            self._runner.kv.copy_slot(state_checkpoint, request.slot)

    def lacking_pages(self, requests: list[Request]) -> list[Request]:
        """Return those of `requests` whose next step would start beyond their last page."""
        size = self._runner.page_tokens
        return [r for r in requests if r.num_computed_tokens + r.num_in_flight_tokens >= len(r.pages) * size]

    def append_page(self, request: Request) -> None:
        request.pages.append(self.pages.allocate())

    def free(self, request: Request) -> None:
        """Release a request's pages and state slots, and reset its `num_computed_tokens` to 0.

        The request keeps its tokens, and its full blocks stay in the prefix cache. A step in flight may still
        write to what is released, but the runner orders the next owner's writes after that step.
        """
        # Release the last page first, so that the end of a prefix is evicted before its start.
        for page in reversed(request.pages):
            self.pages.release(page)
        for slot in (request.slot, request.slot_before_drafts, *request.pending_state_checkpoints.values()):
            if slot is not None:
                self.slots.release(slot)
        request.pages, request.slot, request.slot_before_drafts = [], None, None
        request.pending_state_checkpoints.clear()
        request.num_computed_tokens = request.num_full_blocks = 0

    def max_chunk_end(self, request: Request) -> int:
        """Return the furthest token position at which the request's next prefill chunk may end.

        That is normally the end of the request's tokens. In a recurrent model the chunk ends earlier if the
        recurrent state should be checkpointed on the way, because a checkpoint can be taken only between
        chunks.
        """
        if not self.slots.size:
            return request.num_tokens
        start = request.next_position
        stride_end = (start // self._stride + 1) * self._stride
        stops = (request.num_tokens, stride_end, self._prompt_boundary(request), *request.branch_points)
        return min(stop for stop in stops if stop > start)

    def allocate_for_drafts(self, request: Request, wanted: int) -> int:
        """Reserve KV space for up to `wanted` drafts after the request's next token, and return how many fit.

        No request is preempted to make room. In a recurrent model, drafts stop at the end of the current
        block, and the recurrent state is saved in a second slot. If the result is not 0, the caller must call
        `roll_back_rejected_drafts` after the step.
        """
        first = request.next_position + 1
        if self.slots.size:  # Drafts stop at the block's end, where a state checkpoint may be due.
            wanted = min(wanted, -first % BLOCK_TOKENS) if self.slots.available else 0
        # Take a page for drafts only while most pages are free, so that it never causes a preemption.
        if len(request.pages) < self._pages_for(first + wanted) and self.pages.available > self.pages.held:
            self.append_page(request)
        wanted = min(wanted, len(request.pages) * self._runner.page_tokens - first)
        if wanted and request.slot is not None:
            request.slot_before_drafts = self.slots.allocate()
            self._runner.kv.copy_slot(request.slot, request.slot_before_drafts)
        return wanted

    def roll_back_rejected_drafts(self, request: Request, kept: int, end: int) -> int:
        """Undo rejected draft tokens, and return what the caller should set `num_computed_tokens` to.

        The step computed up to position `end`, and the first `kept` tokens are valid. Normally the result is
        `kept`, and later steps overwrite the rejected tokens' KV. But recurrent state cannot be rewound token
        by token, so after a rejection a recurrent model restores its state from before the step, and the next
        step recomputes the accepted tokens.
        """
        if request.slot is None or request.slot_before_drafts is None:
            return kept
        spare, request.slot_before_drafts = request.slot_before_drafts, None
        if kept < end:
            request.slot, spare, kept = spare, request.slot, request.num_computed_tokens
        self.slots.release(spare)
        return kept

    def checkpoint_before_next_step(self, request: Request) -> None:
        """Copy the request's recurrent state as its steps in flight will leave it, if a checkpoint is due.

        Call this before starting another step for the request, which will overwrite that state. The copy
        enters the prefix cache in `mark_computed`, when the steps before it have ended.
        """
        position = request.next_position
        if request.num_in_flight_tokens and (slot := self._copy_state(request, position)) is not None:
            request.pending_state_checkpoints[position] = slot

    def mark_computed(self, request: Request, num_computed_tokens: int) -> None:
        """Set the request's `num_computed_tokens`, and add its new full blocks to the prefix cache.

        Also cache a checkpoint of its recurrent state, if one is due at this position and a slot is
        available. A checkpoint in the output evicts the request's previous one in the output.
        """
        request.num_computed_tokens = num_computed_tokens
        while request.num_full_blocks < num_computed_tokens // BLOCK_TOKENS:
            self.record_block(request)
        if request.num_in_flight_tokens:
            slot = request.pending_state_checkpoints.pop(num_computed_tokens, None)
        else:
            slot = self._copy_state(request, num_computed_tokens)
        if slot is None:
            return
        key = request.key_chain.keys[request.num_full_blocks - 1]
        if self.slots.has(key):  # Another request has cached it since the copy was started.
            self.slots.release(slot)
            return
        if is_output := num_computed_tokens >= request.prompt_length:
            request.output_state_checkpoint = key
        # Stride checkpoints are evicted first, or one long prompt would push out all the others.
        is_stride = not (is_output or self._is_reuse_point(request, num_computed_tokens))
        self.slots.record(slot, key, goes_first=is_stride)

    def _copy_state(self, request: Request, position: int) -> int | None:
        """Copy the request's recurrent state after `position` tokens to a new slot, and return that slot.

        Return None if no checkpoint is due there, if it is already cached, or if no slot is available.
        """
        if request.slot is None or position % BLOCK_TOKENS:
            return None
        if self.slots.has(request.key_chain.keys[position // BLOCK_TOKENS - 1]):
            return None
        if position >= request.prompt_length:
            # Any boundary may turn out to be the output's last, so keep the latest.
            if request.output_state_checkpoint is not None:
                self.slots.drop(request.output_state_checkpoint)
        elif position % self._stride and not self._is_reuse_point(request, position):
            return None
        if not self.slots.available:
            return None
        slot = self.slots.allocate()
        self._runner.kv.copy_slot(request.slot, slot)
        return slot

    def _is_reuse_point(self, request: Request, position: int) -> bool:
        return position == self._prompt_boundary(request) or position in request.branch_points

    def check_no_leaks(self) -> None:
        """Raise RuntimeError unless every page and slot is available. Call it when no request is left.

        The check is skipped while a KV transfer may still write to an aborted request's pages.
        """
        if self.pages.pins:
            return
        lost_pages = self.pages.size - self.pages.available
        lost_slots = self.slots.size - self.slots.available
        if lost_pages or lost_slots or self.pages.held:
            raise RuntimeError(f"The idle engine has lost {lost_pages} pages and {lost_slots} slots.")

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._runner.page_tokens)

    def next_block(self, request: Request) -> tuple[int, int]:
        """Return the page of the request's first unfilled block, and the block's index in that page."""
        page, block = divmod(request.num_full_blocks, self._page_blocks)
        return request.pages[page], block

    def record_block(self, request: Request) -> None:
        """Add the request's next block, which must be full, to the prefix cache."""
        page, _ = self.next_block(request)
        self.pages.record(page, request.key_chain.keys[request.num_full_blocks])
        request.num_full_blocks += 1

    @staticmethod
    def _prompt_boundary(request: Request) -> int:
        """Return the last block boundary, in tokens, that lies before the end of the request's prompt.

        If the same prompt is sent again, its prefix cache hit can reach this far.
        """
        return (request.prompt_length - 1) // BLOCK_TOKENS * BLOCK_TOKENS
