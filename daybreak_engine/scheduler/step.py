"""Defines the interface between the scheduler, which has no tensors, and the model runner.

The runner keeps a persistent batch. Each running request has a row in it, with its page table, its sampling
parameters and its last sampled token. A step, `SchedulerOutput`, therefore carries only what has changed, and
its size does not depend on the requests' contexts. The same structs go to a local runner and to ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.runner_kv import RunnerKV

# [positions, vocabulary / 8]: a bit for each token that the grammar allows at a position, lowest bit first.
GrammarBitmask = NDArray[np.uint8]
Int32s = NDArray[np.int32]

# As an input token: the token that the previous step sampled for the row, which has not reached the host yet.
PLACEHOLDER = -1
NO_INTS: Int32s = np.empty(0, np.int32)
NO_PAGES: Int32s = NO_INTS.reshape(3, 0)


@dataclass(frozen=True)
class Logprobs:
    """Holds the log-probabilities of one token and of the likeliest tokens at its position.

    They come from the raw logits, before temperature, penalties or a grammar.
    """

    token_id: int
    logprob: float
    top_token_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()


class LogprobsColumns(Struct):
    """Holds the log-probabilities of several positions, each with its likeliest alternatives."""

    logprobs: NDArray[np.float32]  # [positions], of each position's own token
    top_token_ids: (
        Int32s  # [positions, alternatives], the likeliest first. Negative where no more are possible.
    )
    top_logprobs: NDArray[np.float32]  # [positions, alternatives]

    def entries(self, first: int, token_ids: Sequence[int], alternatives: int) -> list[Logprobs]:
        """Return the `Logprobs` of `token_ids`, which are the tokens of the positions from `first` on."""
        span = slice(first, first + len(token_ids))
        columns = self.logprobs[span], self.top_token_ids[span, :alternatives], self.top_logprobs[span]
        entries = []
        for token_id, logprob, ids, values in zip(token_ids, *(c.tolist() for c in columns), strict=True):
            top_ids = tuple(each for each in ids if each >= 0)
            entries.append(Logprobs(token_id, logprob, top_ids, tuple(values[: len(top_ids)])))
        return entries


class ImageEmbeddings(Struct):
    """Holds the embeddings that replace an image's placeholder tokens."""

    positions: NDArray[np.int64]  # The placeholders' ascending positions in the prompt.
    rows: NDArray[np.float32]  # [len(positions), hidden size]


def images_between(images: Sequence[ImageEmbeddings], start: int, end: int) -> list[ImageEmbeddings]:
    """Return the parts of `images` whose positions are in `range(start, end)`."""
    spans = [slice(*np.searchsorted(image.positions, [start, end])) for image in images]
    return [
        ImageEmbeddings(image.positions[span], image.rows[span])
        for image, span in zip(images, spans, strict=True)
        if span.stop > span.start
    ]


class NewRow(Struct):
    """Describes a request that takes a row of the persistent batch, until it ends or is preempted."""

    row: int
    sampling: SamplingParams
    prompt_length: int
    token_ids: Int32s = NO_INTS  # All the request's tokens so far if it has penalties, and otherwise none.
    grids: Sequence[ImageGrid] = ()  # Of all the request's images. M-RoPE positions depend on them.


class Chunk(Struct):
    """Describes a row's part of a step, if that is a prefill chunk or a token followed by draft tokens."""

    row: int
    slot: int  # The slot with the recurrent state after `start` tokens. 0 if the model has no such state.
    start: int  # The position of the first token.
    token_ids: Int32s  # The first may be a PLACEHOLDER.
    # How many of the last tokens have a token sampled after them: 0 in the middle of a prompt, and otherwise
    # 1 plus the number of draft tokens.
    num_samples: int = 0
    # The prompt tokens whose logprobs are wanted. The logits at position `first_scored` predict the first.
    scored_token_ids: Int32s = NO_INTS
    first_scored: int = 0
    images: Sequence[ImageEmbeddings] = ()  # Only the parts that lie in this chunk.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def draft_token_ids(self) -> list[int]:
        return self.token_ids[1 - self.num_samples :].tolist() if self.num_samples > 1 else []


class SchedulerOutput(Struct):
    """Describes one step: the changes to the persistent batch, and then the tokens to compute.

    The batch is the decoding rows followed by the chunks, and the step's samples are in the same order.
    """

    freed_rows: Sequence[int] = ()  # A freed row may be taken again in the same step.
    new_rows: Sequence[NewRow] = ()
    # [3, entries]: the new entries of the page tables, each a row, an index in that row's table, and a page.
    new_pages: Int32s = NO_PAGES
    # [4, rows]: the rows that compute one token and sample the next. Each has a row, a state slot, a position
    # and the token at that position, which may be a PLACEHOLDER.
    decoding: Int32s = NO_INTS.reshape(4, 0)
    chunks: Sequence[Chunk] = ()
    # The samples that a grammar restricts. If there are any, the step's sampling waits for `Runner.sample`.
    masked_samples: Sequence[int] = ()


class RunnerOutput(Struct):
    """Holds the results of one step, in columns."""

    # A token for each sample. It is negative after a rejected draft token, where the logits were not finite,
    # and where the bitmask allowed no token.
    token_ids: Int32s = NO_INTS
    logprobs: LogprobsColumns | None = None  # For each sample. None if no request of the step wants any.
    prompt_logprobs: LogprobsColumns | None = None  # For the `scored_token_ids` of each chunk in turn.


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

    @property
    def kv(self) -> RunnerKV:
        """The KV cache's memory."""

    @property
    def fallbacks(self) -> Sequence[str]:
        """The names of the operators that fall back to the reference backend."""

    ranks: int
    depth: int  # The number of pipeline stages.
    is_asynchronous: bool  # Whether steps run on an accelerator, and so leave the host free meanwhile.

    @property
    def communication_seconds(self) -> float:
        """The total seconds spent waiting in collectives, averaged over the ranks."""

    def usage(self) -> RunnerUsage:
        """Return the peak memory use and the number of tokens routed to each MoE expert.

        This downloads the counts, and so may wait for KV copies or for ranks, but never for a step.
        """

    def start(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        """Start a step, and return a function that waits for its end and returns its output.

        Earlier steps may still be in flight. A step has at most `max_num_seqs` rows and
        `max_num_batched_tokens` tokens. Steps and KV cache writes, such as `kv.copy_slot`, take effect in the
        order in which they were called.
        """

    def sample(self, bitmask: GrammarBitmask) -> None:
        """Start the sampling of the latest step, given a row of `bitmask` for each of its `masked_samples`.

        A step with such samples needs this call before it is waited for, and before the next step starts.
        """


def max_steps_in_flight(stages: int, has_accelerator: bool, async_scheduling: bool | None) -> int:
    """Return how many steps an engine keeps in flight. It runs a step ahead if they outnumber the `stages`.

    `async_scheduling=None` means only with an accelerator. A pipeline never runs ahead, because its first
    stage does not have the sampled tokens. Its steps for other requests overlap the host's work instead.
    """
    runs_ahead = has_accelerator if async_scheduling is None else async_scheduling
    return max(stages, 2 if runs_ahead else 1)
