"""The boundary between scheduling, which has no tensors, and the runner, which has no policy."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import SamplingParams

# [positions, vocabulary / 8]: a bit for each token that may be drawn there, lowest first.
Masks = NDArray[np.uint8]


@dataclass(frozen=True)
class Logprobs:
    """The model's own distribution at one position."""

    token_id: int
    logprob: float
    top_token_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()


@dataclass(frozen=True)
class ImageEmbeddings:
    positions: NDArray[np.int64]  # Ascending, from the start of the sequence.
    rows: NDArray[np.float32]  # [len(positions), hidden size]


@dataclass(frozen=True)
class Chunk:
    """One sequence's share of a step: compute positions `start` to `end`, which is excluded."""

    tokens: NDArray[np.int32]  # The whole sequence so far, then the guesses.
    prompt_length: int
    start: int
    end: int
    pages: NDArray[np.int32]  # Covers at least `end` tokens.
    slot: int | None  # Holds the state after `start` tokens. None if the model has no slots.
    sampling: SamplingParams
    sample: bool  # Draw the token at position `end`.
    score: bool = False  # Report the log-probability of each prompt token that these positions predict.
    images: Sequence[ImageEmbeddings] = ()
    grids: Sequence[ImageGrid] = ()  # Of all the sequence's images, since rotary positions may follow them.
    # The last this many tokens are guesses. Draw their positions too, and stop after a wrong one.
    guesses: int = 0
    # Computed while the step runs. Drawing stops where the rows end.
    masks: Future[Masks] | None = None


@dataclass(frozen=True)
class ChunkResult:
    tokens: Sequence[int] = ()  # The guesses that were right, and one token more.
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()  # From position `start + 1`.


@dataclass(frozen=True)
class Usage:
    """What a runner has used so far. Memory is the peak of its largest process, and on one device."""

    memory_bytes: int = 0
    device_bytes: int | None = None
    layers: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # Those with experts.
    expert_tokens: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 0), np.int64))  # By layer.


class RunnerLost(SetupError):
    """A part of the runner is gone, so its worker cannot go on. Any other error fails just one step."""


class Runner(Protocol):
    """A model and its state pools on one device. Only the engine thread calls it.

    A stored block is `kvstore.keys.BLOCK_TOKENS` tokens of every paged state, and a snapshot is one
    slot's content. Both are the same bytes on every back end.

    `read_block` and `read_slot` are the exception: any thread may call them, also during `run`, so
    that a transfer never waits for a step. They return a finished copy and use no shared scratch
    space. If the state was being overwritten meanwhile, the caller notices and discards the copy.
    """

    fingerprint: bytes  # Runners that agree on it may exchange blocks and snapshots.
    device: str
    backend: str
    page_tokens: int  # A multiple of the stored block's tokens.
    num_pages: int
    num_slots: int  # 0 if the model has no per-sequence state. Otherwise more than one.
    block_bytes: int
    snapshot_bytes: int

    @property
    def fallbacks(self) -> Sequence[str]: ...

    ranks: int
    depth: int  # How many steps may be in flight.

    @property
    def communication_seconds(self) -> float:
        """How long a rank has waited for others, on average."""

    def usage(self) -> Usage:
        """Any thread may call it. Of several ranks, it may be a second old."""

    def start(self, chunks: Sequence[Chunk]) -> Callable[[], list[ChunkResult]]:
        """At most `max_num_seqs` chunks, of `max_num_batched_tokens` tokens together.

        Calling the result waits for the step. Steps and writes take effect in the order of their calls.
        """

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        """The first `tokens` tokens of the page's `block`-th stored block; the size is in proportion."""

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        """The inverse of `read_block`."""

    def read_slot(self, slot: int) -> bytes: ...

    def write_slot(self, slot: int, data: bytes | memoryview) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...

    def clear_slot(self, slot: int) -> None: ...
