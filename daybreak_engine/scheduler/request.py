"""Defines a request as the engine sees it: its inputs, its status and progress, and its output per step.

An engine request generates one output. An API request for `n` outputs (choices) becomes `n` engine requests.
Between services, an engine request travels as a `Sequence` message.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.ngram_proposer import NgramIndex
from daybreak_engine.scheduler.step import PLACEHOLDER, Logprobs
from daybreak_engine.scheduler.structured_output import GrammarMatcher
from kvstore.keys import BLOCK_TOKENS, ImageSpan, KeyChain

FinishReason = Literal["stop", "length"]

INITIAL_DRAFT_LENGTH = 2


@dataclass(eq=False)
class ImageInput:
    """Holds one image of a prompt: where its placeholder tokens are, and its embeddings once fetched."""

    span: ImageSpan
    positions: NDArray[np.int64]  # The ascending positions of its placeholder tokens in the prompt.
    # The embeddings, one row per placeholder. They are needed only if a placeholder has to be computed.
    rows: NDArray[np.float32] | None = None
    # The rows and columns of tiles or patches, as the family's image layout counts them. The digest
    # determines the grid, so block keys need not cover it.
    grid: tuple[int, ...] = ()


@dataclass(frozen=True)
class EngineCoreRequest:
    """Holds the immutable inputs of a request, from which `EngineCore.prepare` builds a `Request`."""

    # The prompt, then any output tokens that another worker has already generated.
    token_ids: Sequence[int] | NDArray[np.int32]
    sampling: SamplingParams
    prompt_length: int | None = None  # None means that all of `token_ids` are the prompt.
    images: Sequence[ImageInput] = ()
    tenant: str = ""
    tenant_weight: float = 1  # The tenant's weight in the scheduler's fair ordering.
    priority: int = 0  # A lower value is scheduled first.
    # Stop after sampling one token and keep the KV cache, for transfer to another engine.
    hold_for_transfer: bool = False
    grammar_matcher: GrammarMatcher | None = None
    cache_salt: bytes = b""
    # The prompt's block keys, if they were computed once for all the choices that share the prompt.
    prompt_keys: KeyChain | None = None


class RequestStatus(Enum):
    """Tells which scheduler queue a request is in, and whether it holds KV cache pages."""

    NEW = auto()
    WAITING = auto()  # Queued for admission, or preempted. Holds no pages.
    LOADING_KV = auto()  # Holds pages and a state slot, which a KV transfer or a fetch is filling.
    RUNNING = auto()
    HELD_FOR_TRANSFER = auto()  # Holds its pages, unchanged, until another worker has pulled them.
    FINISHED = auto()


class Request:
    """Tracks one request inside the engine: its tokens, its KV cache pages and its progress.

    Progress is one counter. The first `num_computed_tokens` tokens have their KV in `pages` and, in a model
    with recurrent layers, their recurrent state in `slot`. A prefix cache hit, a prefill chunk, a KV transfer
    and a preemption all just move that counter. It covers finished steps only. Steps in flight compute the
    next `num_in_flight_tokens` tokens, and may sample a token that `tokens` does not have yet.

    Once a request has been added, only the engine's thread may change it.
    """

    def __init__(self, core_request: EngineCoreRequest, fingerprint: bytes) -> None:
        # The choices of an API request may share this array. It has no spare room, so appending the first
        # token makes a private copy.
        self._buffer = np.asarray(core_request.token_ids, dtype=np.int32)
        self.num_tokens = len(self._buffer)
        self.prompt_length = (
            self.num_tokens if core_request.prompt_length is None else core_request.prompt_length
        )
        # The position after the tokens that the request arrived with. A KV transfer supplies the token there,
        # and otherwise this engine samples it.
        self.first_new_position = self.num_tokens
        self.sampling = core_request.sampling
        # The request ends with this many tokens. The engine lowers it to the model's context length.
        self.max_length = self.prompt_length + self.sampling.max_tokens
        self.grammar_matcher = core_request.grammar_matcher
        self.images = core_request.images
        self.grids = [ImageGrid(int(image.positions[0]), image.grid) for image in core_request.images]
        self.tenant, self.tenant_weight = core_request.tenant, core_request.tenant_weight
        self.priority = core_request.priority  # The scheduler makes it more urgent if the request starves.
        self.hold_for_transfer = core_request.hold_for_transfer
        if core_request.prompt_keys:
            self.key_chain = core_request.prompt_keys.fork()
        else:
            spans = (image.span for image in core_request.images)
            self.key_chain = KeyChain(fingerprint, core_request.tenant, spans, core_request.cache_salt)
        self.key_chain.extend(self.tokens)

        self.status = RequestStatus.NEW
        # The place in the scheduler's queues: (priority, index of arrival), so first come, first served.
        self.sort_key = self.priority, 0
        self.last_scheduled_step = 0  # The scheduler's step count when the request last ran, or arrived.
        self.loads_kv = False  # Whether its next admission leads to LOADING_KV instead of RUNNING.
        self.num_computed_tokens = 0
        self.num_in_flight_tokens = 0
        # The full blocks in `pages`. During a KV load, they run ahead of `num_computed_tokens`.
        self.num_full_blocks = 0
        self.pages: list[int] = []
        self.slot: int | None = None
        self.row = 0  # Its row in the runner's persistent batch, while it is RUNNING.
        self.num_sent_pages = 0  # The pages in that row's page table. 0 until the runner knows of the row.
        # Token positions, on block boundaries, where the prefix that other requests share with this one ends.
        self.branch_points: set[int] = set()
        # The key of the state checkpoint at the output's latest block boundary, which replaces the one
        # before.
        self.output_state_checkpoint: bytes | None = None
        # Slots that get a copy of the state when a step in flight ends, by the position at which it ends.
        self.pending_state_checkpoints: dict[int, int] = {}
        # The positions whose prompt logprobs are still to be reported. Position p predicts token p + 1.
        self.pending_prompt_logprobs = range(
            0 if self.sampling.prompt_logprobs is None else self.prompt_length - 1
        )
        # The prompt tokens that hit the prefix cache, set when the request first runs.
        self.cached_tokens: int | None = None
        # The scheduler's step count when the request last stopped running. Its results from the steps up to
        # that one are discarded.
        self.last_discarded_step = 0
        self.ngram_index = NgramIndex()
        self.draft_length = INITIAL_DRAFT_LENGTH
        # A copy of the recurrent state, kept for one step in case draft tokens are rejected.
        self.slot_before_drafts: int | None = None

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._buffer[: self.num_tokens]

    @property
    def next_position(self) -> int:
        """The position at which the request's next step starts, after any steps in flight."""
        return self.num_computed_tokens + self.num_in_flight_tokens

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.prompt_length

    @property
    def max_hit_blocks(self) -> int:
        """The most blocks that the request may take from the prefix cache.

        A hit must leave out the positions whose logits are needed: the last token, and any position whose
        prompt logprob has not been reported yet.
        """
        pending = self.pending_prompt_logprobs
        return (pending.start if pending else self.num_tokens - 1) // BLOCK_TOKENS

    def missing_images(self) -> list[ImageInput]:
        """Return the images whose embeddings must be fetched before the request can be scheduled.

        Images that lie wholly within the computed tokens are not needed. Until the request is RUNNING, the
        length of its prefix hit is unknown, so the list is empty.
        """
        if self.status is not RequestStatus.RUNNING:
            return []
        return [i for i in self.images if i.rows is None and i.positions[-1] >= self.num_computed_tokens]

    def append(self, token: int) -> None:
        """Append an output token, and hash the last block if the token fills it."""
        length = self.num_tokens
        if length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.empty(length // 4 + 256, np.int32)])
        self._buffer[length] = token
        self.num_tokens = length = length + 1
        if length % BLOCK_TOKENS == 0:
            self.key_chain.extend(self.tokens)

    def input_token(self, position: int) -> int:
        """Return the token at `position`, or PLACEHOLDER if a step in flight is still sampling it."""
        return self._buffer.item(position) if position < self.num_tokens else PLACEHOLDER


@dataclass(slots=True)
class EngineCoreOutput:
    """Reports what one step produced for one request: new tokens, logprobs, and whether it ended."""

    request: Request
    offset: int  # How many output tokens came before `token_ids`.
    num_computed_tokens: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: Sequence[Logprobs] = ()
    prompt_logprobs_offset: int = 0
    finish_reason: FinishReason | None = None
    # The request is now HELD_FOR_TRANSFER, and its one token is the last from this engine.
    held_for_transfer: bool = False
    error: Exception | None = None  # The step failed, and the request has been aborted.


@dataclass(slots=True)
class StepOutput:
    """Reports what one step produced. A request appears at most once, in `requests` or in `others`.

    Most requests of a step just gain a token, so those are two parallel lists, and cost no object each.
    """

    # The requests that gained exactly one token and go on. It has no logprobs, and is not at the request's
    # `first_new_position`. After a KV transfer, the first token that this engine samples may thus be here.
    requests: list[Request] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # All else: prefill chunks, first tokens, accepted drafts, logprobs, holds, finishes and errors.
    others: list[EngineCoreOutput] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.requests) + len(self.others)

    def by_request(self) -> list[EngineCoreOutput]:
        """Return an `EngineCoreOutput` for every request. Call this before the engine's next step."""
        return [
            EngineCoreOutput(request, request.num_output_tokens - 1, request.num_computed_tokens, [token])
            for request, token in zip(self.requests, self.token_ids, strict=True)
        ] + self.others
