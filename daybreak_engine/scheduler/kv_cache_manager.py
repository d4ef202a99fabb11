"""Gives sequences their pages and slots, starting each from the longest prefix that is cached."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from daybreak_engine.scheduler.page_pool import PagePool, SlotPool
from daybreak_engine.scheduler.request import Sequence, Stage, Tail
from daybreak_engine.scheduler.step import Runner
from kvstore.frame import Kind
from kvstore.keys import BLOCK_TOKENS

# Above this share of its pages, a worker asks for no new sequences, so that its replies can grow.
WATERMARK = 0.9
SNAPSHOT_STRIDE = 256 * BLOCK_TOKENS

CacheListener = Callable[[Kind, bytes, bool], None]


@dataclass(frozen=True)
class Match:
    blocks: int  # Where the sequence can start.
    known_blocks: int  # Further than `blocks` if the pages go on where no snapshot does.
    pages: list[int]  # They cover `blocks`. The last may have other blocks too.


class StateCache:
    """The runner's pools. `match`, `has`, `names` and the `read` methods may be called from any thread."""

    def __init__(self, runner: Runner, snapshot_stride: int, listener: CacheListener) -> None:
        self._runner = runner
        self._stride = snapshot_stride
        self._page_blocks = runner.page_tokens // BLOCK_TOKENS
        self.capacity = runner.num_pages * runner.page_tokens
        self.pages = PagePool(runner.num_pages, lambda key, has: listener(Kind.BLOCK, key, has))
        self.slots = SlotPool(runner.num_slots, lambda key, has: listener(Kind.SNAPSHOT, key, has))

    @property
    def blocks_held(self) -> int:
        return self.pages.held * self._page_blocks

    @property
    def is_full(self) -> bool:
        return self.pages.held > WATERMARK * self.pages.size

    def has(self, kind: Kind, key: bytes) -> bool:
        return self.slots.has(key) if kind is Kind.SNAPSHOT else self.pages.find(key) is not None

    def names(self) -> set[bytes]:
        return {*map(Kind.BLOCK.of, self.pages.keys()), *map(Kind.SNAPSHOT.of, self.slots.keys())}

    def match(self, sequence: Sequence) -> Match:
        keys = sequence.chain.keys
        limit = len(keys) if sequence.load else sequence.reusable_blocks
        pages: list[int] = []
        known = 0
        while known < limit and (page := self.pages.find(keys[known])) is not None:
            pages[known // self._page_blocks :] = [page]
            known += 1
        blocks = known
        if self.slots.size and not sequence.load:  # Recurrent state cannot be rewound.
            while blocks and not self.slots.has(keys[blocks - 1]):
                blocks -= 1
        return Match(blocks, known, pages[: -(-blocks // self._page_blocks)])

    def pages_needed(self, sequence: Sequence, match: Match) -> int:
        """By how much `attach` would lower `pages.available`."""
        shared = match.pages[: match.blocks // self._page_blocks]
        return self._pages_for(sequence.length) - sum(map(self.pages.is_held, shared))

    def attach(self, sequence: Sequence, match: Match) -> None:
        """Reserve room for all its tokens, and start it at the end of the match."""
        full_pages, loose_blocks = divmod(match.blocks, self._page_blocks)
        pages = match.pages[:full_pages]
        for page in pages:
            self.pages.hold(page)
        # Only full pages are shared. Loose blocks are read first, as their page may be the next to go.
        loose = [self._runner.read_block(match.pages[-1], i, BLOCK_TOKENS) for i in range(loose_blocks)]
        pages += [self.pages.allocate() for _ in range(self._pages_for(sequence.length) - full_pages)]
        sequence.pages = np.array(pages, dtype=np.int32)
        sequence.blocks = full_pages * self._page_blocks
        for data in loose:
            self.write_block(sequence, data)
        sequence.computed = 0 if sequence.load else match.blocks * BLOCK_TOKENS
        if self.slots.size:
            self._attach_slot(sequence)
            if match.known_blocks > match.blocks:
                sequence.branches.add(match.known_blocks * BLOCK_TOKENS)

    def _attach_slot(self, sequence: Sequence) -> None:
        if not sequence.computed:
            sequence.slot = self.slots.allocate()
            self._runner.clear_slot(sequence.slot)
            return
        snapshot = self.slots.use(sequence.chain.keys[sequence.blocks - 1])
        sequence.slot = self.slots.allocate()
        if sequence.slot != snapshot:  # The last slot to be had is the snapshot itself.
            self._runner.copy_slot(snapshot, sequence.slot)

    def is_short(self, sequence: Sequence) -> bool:
        return len(sequence.pages) * self._runner.page_tokens < sequence.length

    def grow(self, sequence: Sequence) -> None:
        sequence.pages = np.append(sequence.pages, np.int32(self.pages.allocate()))

    def detach(self, sequence: Sequence) -> None:
        # Last page first, so that a chain's end is evicted before its start.
        for page in sequence.pages[::-1].tolist():
            self.pages.release(page)
        for slot in (sequence.slot, sequence.slot_before_guesses):
            if slot is not None:
                self.slots.release(slot)
        sequence.pages, sequence.slot, sequence.slot_before_guesses = sequence.pages[:0], None, None
        sequence.computed = sequence.blocks = 0

    def chunk_limit(self, sequence: Sequence) -> int:
        """Where its next chunk must end at the latest: a snapshot can be taken only between chunks."""
        if not self.slots.size:
            return sequence.length
        stride_end = (sequence.computed // self._stride + 1) * self._stride
        stops = (sequence.length, stride_end, self._prompt_boundary(sequence), *sequence.branches)
        return min(stop for stop in stops if stop > sequence.computed)

    def make_room_for_guesses(self, sequence: Sequence, wanted: int) -> int:
        """Returns how many it may make. If any, `settle_guesses` must follow the step."""
        if self.slots.size:  # They stop at the block's end, where a snapshot may be due.
            wanted = min(wanted, -sequence.length % BLOCK_TOKENS) if self.slots.available else 0
        # A page that is taken for a guess must not cost anyone a preemption.
        if (
            len(sequence.pages) < self._pages_for(sequence.length + wanted)
            and self.pages.available > self.pages.held
        ):
            self.grow(sequence)
        wanted = min(wanted, len(sequence.pages) * self._runner.page_tokens - sequence.length)
        if wanted and sequence.slot is not None:
            sequence.slot_before_guesses = self.slots.allocate()
            self._runner.copy_slot(sequence.slot, sequence.slot_before_guesses)
        return wanted

    def settle_guesses(self, sequence: Sequence, kept: int, end: int) -> int:
        """Of the step's `end` tokens, `kept` belong to the sequence. Returns how many have state.

        Recurrent state cannot be rewound part of the way. It goes back to where the step began, and
        the next step computes the right guesses again.
        """
        if sequence.slot is None or sequence.slot_before_guesses is None:
            return kept
        spare, sequence.slot_before_guesses = sequence.slot_before_guesses, None
        if kept < end:
            sequence.slot, spare, kept = spare, sequence.slot, sequence.computed
        self.slots.release(spare)
        return kept

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Move the counter, and offer what is finished to later sequences."""
        sequence.computed = computed
        while sequence.blocks < computed // BLOCK_TOKENS:
            self._record_block(sequence)
        if sequence.slot is None or computed % BLOCK_TOKENS:
            return
        key = sequence.chain.keys[sequence.blocks - 1]
        if self.slots.has(key):
            return
        is_landmark = computed in (self._prompt_boundary(sequence), *sequence.branches)
        if is_reply := computed >= sequence.prompt_length:
            # Any boundary may be the reply's last, so the latest is kept.
            if sequence.reply_snapshot is not None:
                self.slots.drop(sequence.reply_snapshot)
            sequence.reply_snapshot = key
        elif computed % self._stride and not is_landmark:
            return
        if self.slots.available:
            slot = self.slots.allocate()
            self._runner.copy_slot(sequence.slot, slot)
            # One long prompt's strides would otherwise push out everyone's snapshots.
            self.slots.record(slot, key, goes_first=not (is_reply or is_landmark))

    def write_block(self, sequence: Sequence, data: bytes | memoryview) -> None:
        self._runner.write_block(*self._next_block(sequence), data)
        self._record_block(sequence)

    def write_snapshot(self, sequence: Sequence, key: bytes, data: bytes | memoryview) -> None:
        """A loading sequence gives up its slot, which is the only one that it can count on."""
        assert sequence.slot is not None
        if not self.slots.has(key):
            self._runner.write_slot(sequence.slot, data)
            self.slots.record(sequence.slot, key)
            sequence.slot = None

    def write_tail(self, sequence: Sequence, tail: Tail) -> None:
        assert sequence.blocks == sequence.length // BLOCK_TOKENS
        if tail.partial_block:
            self._runner.write_block(*self._next_block(sequence), tail.partial_block)
        if sequence.slot is not None:
            self._runner.write_slot(sequence.slot, tail.slot)
        self.advance(sequence, sequence.length)

    def read(self, kind: Kind, key: bytes) -> bytes | None:
        return self.read_snapshot(key) if kind is Kind.SNAPSHOT else self.read_block(key)

    def read_block(self, key: bytes) -> bytes | None:
        return self.pages.read(key, lambda page, block: self._runner.read_block(page, block, BLOCK_TOKENS))

    def read_snapshot(self, key: bytes) -> bytes | None:
        return self.slots.read(key, self._runner.read_slot)

    def read_tail(self, sequence: Sequence) -> Tail | None:
        """None unless the sequence stays parked throughout. Its stage changes before it lets go."""
        pages, slot, computed = sequence.pages, sequence.slot, sequence.computed
        if sequence.stage is not Stage.PARKED:
            return None
        page, within = divmod(computed, self._runner.page_tokens)
        block, tokens = divmod(within, BLOCK_TOKENS)
        tail = Tail(
            self._runner.read_block(int(pages[page]), block, tokens) if tokens else b"",
            b"" if slot is None else self._runner.read_slot(slot),
        )
        return tail if sequence.stage is Stage.PARKED else None

    def audit(self) -> None:
        """With no sequence left, every page and slot must be available."""
        lost_pages = self.pages.size - self.pages.available
        lost_slots = self.slots.size - self.slots.available
        if lost_pages or lost_slots or self.pages.held:
            raise RuntimeError(f"The idle engine has lost {lost_pages} pages and {lost_slots} slots.")

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._runner.page_tokens)

    def _next_block(self, sequence: Sequence) -> tuple[int, int]:
        page, block = divmod(sequence.blocks, self._page_blocks)
        return int(sequence.pages[page]), block

    def _record_block(self, sequence: Sequence) -> None:
        page, _ = self._next_block(sequence)
        self.pages.record(page, sequence.chain.keys[sequence.blocks])
        sequence.blocks += 1

    @staticmethod
    def _prompt_boundary(sequence: Sequence) -> int:
        """The furthest that the same prompt could hit."""
        return (sequence.prompt_length - 1) // BLOCK_TOKENS * BLOCK_TOKENS
