"""Defines the interface between the scheduler, which has no tensors, and the model runner."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.runner_kv import RunnerKV

# [positions, vocabulary / 8]: a bit for each token that the grammar allows at a position, lowest bit first.
GrammarBitmask = NDArray[np.uint8]


@dataclass(frozen=True)
class Logprobs:
    """Holds the log-probabilities of one token and of the likeliest tokens at its position.

    They come from the raw logits, before temperature, penalties or a grammar.
    """

    token_id: int
    logprob: float
    top_token_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()


@dataclass(frozen=True)
class ImageEmbeddings:
    """Holds the embeddings that replace one image's placeholder tokens."""

    positions: NDArray[np.int64]  # The placeholders' ascending positions in the prompt.
    rows: NDArray[np.float32]  # [len(positions), hidden size]


@dataclass(frozen=True)
class ScheduledRequest:
    """Describes one request's part of a step: compute the token positions in `range(start, end)`.

    That range is a prefill chunk, or one decode token followed by any draft tokens.
    """

    tokens: NDArray[np.int32]  # All of the request's tokens so far, then the draft tokens.
    prompt_length: int
    start: int
    end: int
    pages: NDArray[np.int32]  # The request's page table, which covers at least `end` tokens.
    # The slot with the recurrent state after `start` tokens. None if the model has no such state.
    slot: int | None
    sampling: SamplingParams
    sample: bool  # Whether to sample the token at position `end`.
    # Whether to return the logprob of each prompt token that these positions predict.
    needs_prompt_logprobs: bool = False
    images: Sequence[ImageEmbeddings] = ()
    # The grids of all the request's images, on which M-RoPE positions depend.
    grids: Sequence[ImageGrid] = ()
    # How many of the last tokens are drafts. The runner samples at their positions too, and stops at the
    # first draft that differs from its sample.
    num_draft_tokens: int = 0
    # One row for each position to sample, computed while the forward pass runs. Sampling stops where the rows
    # end.
    grammar_bitmask: Future[GrammarBitmask] | None = None


@dataclass(frozen=True)
class RunnerOutput:
    """Holds the tokens and logprobs that the runner produced for one `ScheduledRequest`."""

    # The accepted draft tokens, then one more token. Empty if sampling was not asked for, or failed.
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()  # The first entry is for position `start + 1`.


@dataclass(frozen=True)
class RunnerUsage:
    """Reports a runner's peak memory, and the tokens routed to each expert so far.

    With several ranks, the memory figures are those of the largest process and the fullest device.
    `device_bytes` is None on the CPU.
    """

    memory_bytes: int = 0
    device_bytes: int | None = None
    # The indices of the MoE layers.
    layers: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    # [MoE layers, experts]
    expert_tokens: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 0), np.int64))


class RunnerLost(SetupError):
    """Signals that a rank of the runner has died or stopped answering, so the worker must exit.

    Any other error in a step fails just the requests of that step.
    """


class Runner(Protocol):
    """Executes steps of a model and owns its KV cache memory.

    `ModelRunner` implements this on one device, and `ReplicaRunner` on several ranks.

    Only the engine thread calls a runner, except for `usage` and as `RunnerKV` documents.
    """

    fingerprint: bytes  # Runners with equal fingerprints may exchange blocks and state checkpoints.
    device: str
    backend: str
    page_tokens: int  # A multiple of BLOCK_TOKENS.
    num_pages: int
    # The number of state slots: 0 if the model has no recurrent state, and otherwise at least 2.
    num_slots: int
    block_bytes: int
    state_checkpoint_bytes: int
    kv: RunnerKV

    @property
    def fallbacks(self) -> Sequence[str]:
        """The names of the operators that fall back to the reference backend."""

    ranks: int
    depth: int  # How many steps may be in flight: the number of pipeline stages.

    @property
    def communication_seconds(self) -> float:
        """The total seconds spent waiting in collectives, averaged over the ranks."""

    def usage(self) -> RunnerUsage:
        """Return the peak memory use and the number of tokens routed to each MoE expert.

        With several ranks, the figures may be a second old.
        """

    def start(self, scheduled_requests: Sequence[ScheduledRequest]) -> Callable[[], list[RunnerOutput]]:
        """Start a step, and return a function that waits for it and returns one output for each request.

        A step has at most `max_num_seqs` requests and `max_num_batched_tokens` tokens. Steps and KV cache
        writes, such as `kv.copy_slot`, take effect in the order in which they were called.
        """
