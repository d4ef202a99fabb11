"""A request, and all that one engine knows about its progress."""

from collections.abc import Sequence as Values
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.step import Chunk, Logprobs
from daybreak_engine.scheduler.structured_output import Guide
from kvstore.keys import BLOCK_TOKENS, ImageSpan, KeyChain

FinishReason = Literal["stop", "length"]

FIRST_GUESSES = 2


@dataclass(eq=False)
class Image:
    span: ImageSpan
    positions: NDArray[np.int64]  # Of its placeholders, ascending, from the start of the sequence.
    rows: NDArray[np.float32] | None = None  # Needed only if a placeholder has to be computed.
    grid: tuple[int, ...] = ()  # As the family's image layout counts it. The digest determines it.


@dataclass(frozen=True)
class Request:
    token_ids: Values[int] | NDArray[np.int32]  # The prompt, then any reply tokens drawn elsewhere.
    sampling: SamplingParams
    prompt_length: int | None = None  # None: all the tokens.
    images: Values[Image] = ()
    tenant: str = ""
    share: float = 1  # The tenant's weight.
    priority: int = 0  # Lower goes first.
    park: bool = False  # Stop after one token and keep the state, for another engine to take over.
    guide: Guide | None = None
    cache_salt: bytes = b""
    # The prompt's block keys, if they were computed once for all the choices that share the prompt.
    prompt_keys: KeyChain | None = None


class Stage(Enum):
    NEW = auto()
    WAITING = auto()  # Holds nothing.
    LOADING = auto()  # Holds pages and a slot, which are being filled from elsewhere.
    RUNNING = auto()
    PARKED = auto()  # Holds its state, which no longer changes.
    DONE = auto()


class Sequence:
    """Tokens and one counter: the first `computed` tokens have state in `pages` and `slot`.

    A prefix hit, a chunk, a hand-over and a preemption all just move that counter. Only the engine's
    thread changes a sequence once it has been added.
    """

    def __init__(self, request: Request, fingerprint: bytes) -> None:
        # Choices may share this array. It has no spare room, so the first new token moves to a copy.
        self._buffer = np.asarray(request.token_ids, dtype=np.int32)
        self.length = len(self._buffer)
        self.prompt_length = self.length if request.prompt_length is None else request.prompt_length
        self.sampling = request.sampling
        self.guide = request.guide
        self.images = request.images
        self.grids = [ImageGrid(int(image.positions[0]), image.grid) for image in request.images]
        self.tenant, self.share = request.tenant, request.share
        self.priority = request.priority  # The scheduler raises it if the sequence starves.
        self.park = request.park
        if request.prompt_keys:
            self.chain = request.prompt_keys.fork()
        else:
            spans = (image.span for image in request.images)
            self.chain = KeyChain(fingerprint, request.tenant, spans, request.cache_salt)
        self.chain.extend(self.tokens)

        self.stage = Stage.NEW
        self.arrival = 0
        self.last_step = 0  # The scheduler's count of steps when it last computed, or came.
        self.load = False  # Its next admission leads to LOADING.
        self.computed = 0
        self.blocks = 0  # Full blocks in its pages. They run ahead of `computed` while it loads.
        self.pages: NDArray[np.int32] = np.empty(0, dtype=np.int32)
        self.slot: int | None = None
        self.branches: set[int] = set()  # Block boundaries at which other sequences part from it.
        self.reply_snapshot: bytes | None = None  # Replaced at each boundary that the reply passes.
        # Prompt positions whose prediction is still to be reported.
        self.unscored = range(0 if self.sampling.prompt_logprobs is None else self.prompt_length - 1)
        self.cached_tokens: int | None = None  # Fixed when it first runs.
        self.in_flight: Chunk | None = None  # Its result counts only if the sequence keeps its stage.
        self.guess_allowance = FIRST_GUESSES
        self.slot_before_guesses: int | None = None  # Held for one step.

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._buffer[: self.length]

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def reply_length(self) -> int:
        return self.length - self.prompt_length

    @property
    def reusable_blocks(self) -> int:
        """The longest useful hit. The last token is computed for its logits, and so is any to be scored."""
        return (self.unscored.start if self.unscored else self.length - 1) // BLOCK_TOKENS

    def missing_images(self) -> list[Image]:
        """Those without which it cannot go on. While it loads, nobody knows which they will be."""
        if self.stage is not Stage.RUNNING:
            return []
        return [i for i in self.images if i.rows is None and i.positions[-1] >= self.computed]

    def followed_by(self, tokens: Values[int] | NDArray[np.int32]) -> NDArray[np.int32]:
        """A view of its tokens and these, which do not become part of it."""
        end = self.length + len(tokens)
        if end > len(self._buffer):
            self._buffer = np.concatenate([self.tokens, np.empty(end // 4 + 256, np.int32)])
        self._buffer[self.length : end] = tokens
        return self._buffer[:end]

    def append(self, token: int) -> None:
        self.followed_by([token])
        self.length += 1
        if self.length % BLOCK_TOKENS == 0:
            self.chain.extend(self.tokens)


@dataclass(slots=True)
class Update:
    """What a sequence gained in one step."""

    sequence: Sequence
    offset: int  # Reply tokens before `token_ids`.
    computed: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: Values[Logprobs] = ()
    prompt_logprobs_offset: int = 0
    finish_reason: FinishReason | None = None
    parked: bool = False  # Its one token is the last from this engine.
    error: Exception | None = None  # The step failed, and the sequence is gone.


@dataclass(frozen=True)
class Tail:
    """The state that full blocks leave out. Either part is empty if there is none."""

    partial_block: bytes | memoryview
    slot: bytes | memoryview
