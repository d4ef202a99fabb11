"""Defines the inputs of the `sample` and `logprobs` operators, and the layout of their results.

A *row* holds one request's sampling state for as long as the request runs. A step samples a batch of
*positions*, each of which names its row. A request with draft tokens has several positions in one step.
"""

from dataclasses import dataclass, field
from enum import IntFlag
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_core.sampling_params import MAX_TOP_LOGPROBS
from daybreak_engine.distributed.collectives import GroupCoordinator

# Stands for a token id where there is none: no token could be sampled, or no draft token was proposed.
NO_TOKEN = -1

# The columns of a position's logprobs: its token's logprob, the logprobs of the likeliest tokens in
# descending order, and the ids of those tokens. float32 holds ids exactly, so one copy fetches everything.
TOP_LOGPROBS = slice(1, 1 + MAX_TOP_LOGPROBS)
TOP_TOKEN_IDS = slice(TOP_LOGPROBS.stop, TOP_LOGPROBS.stop + MAX_TOP_LOGPROBS)
LOGPROBS_WIDTH = TOP_TOKEN_IDS.stop

# An entry of `SamplingState.token_counts` is ONE_OUTPUT times the token's count in the output, plus flags.
IN_PROMPT, IS_STOP_TOKEN, ONE_OUTPUT = 1, 2, 4


class SamplingOptions(IntFlag):
    """Names the parts of sampling that a request uses, or that any request in a batch uses."""

    GREEDY = 0
    RANDOM = 1  # The temperature is above 0.
    TOP_K = 2
    TOP_P = 4
    MIN_P = 8
    BIAS = 16
    PENALTIES = 32  # Any of the three penalties, or `min_tokens`.
    LOGPROBS = 64
    FILTERS = TOP_K | TOP_P | MIN_P
    ALL = RANDOM | FILTERS | BIAS | PENALTIES | LOGPROBS


Int = TypeVar("Int")
Float = TypeVar("Float")


class RowParams(NamedTuple, Generic[Int, Float]):
    """Holds the columns of `SamplingState.params`: numbers for one row, or tensors for many.

    The first `NUM_INT_PARAMS` columns are int32, and the others hold the bits of a float32. An option that a
    request does not use has the value that changes nothing.
    """

    options: Int
    seed_low: Int  # With `seed_high`, a 64-bit hash of the request's seed and the index of its choice.
    seed_high: Int
    top_k: Int  # At least 1.
    min_length: Int  # Stop tokens are banned at positions before this one.
    temperature: Float
    top_p: Float
    min_p_gap: Float  # min-p keeps the scores within this distance of the highest: -temperature * log(min_p).
    repetition_penalty: Float
    presence_penalty: Float
    frequency_penalty: Float

    def pack(self) -> NDArray[np.int32]:
        """Return one request's numbers as a row of `SamplingState.params`."""
        floats = np.array(self[NUM_INT_PARAMS:], np.float32)
        return np.concatenate([np.array(self[:NUM_INT_PARAMS], np.int32), floats.view(np.int32)])


NUM_INT_PARAMS = 5


@dataclass(frozen=True)
class VocabShard:
    """Says which token ids a rank's columns of logits stand for, and which ranks hold the others."""

    token_ids: range
    group: GroupCoordinator = field(default_factory=GroupCoordinator)


@dataclass(frozen=True)
class SamplingState:
    """Holds every row's sampling state on the device, for one shard of the vocabulary.

    A row of `bias` or `token_counts` is valid only if the row's options have BIAS or PENALTIES. Otherwise it
    holds what an earlier request left there.
    """

    params: Tensor  # int32 [rows, len(RowParams)]
    bias: Tensor  # float32 [rows, shard width]
    token_counts: Tensor  # int32 [rows, shard width]

    @classmethod
    def allocate(cls, rows: int, width: int, device: torch.device) -> "SamplingState":
        """Allocate zeroed state. On the host, a row takes up memory only once a request has used it."""

        def zeros(columns: int) -> Tensor:
            if device.type == "cpu":
                return torch.from_numpy(np.zeros((rows, columns), np.int32))
            return torch.zeros(rows, columns, dtype=torch.int32, device=device)

        return cls(zeros(len(RowParams._fields)), zeros(width).view(torch.float32), zeros(width))

    def params_of(self, rows: Tensor) -> RowParams[Tensor, Tensor]:
        """Return the parameters of `rows`, each as a [len(rows), 1] tensor."""
        params = self.params[rows]
        ints, floats = params[:, :NUM_INT_PARAMS], params.view(torch.float32)[:, NUM_INT_PARAMS:]
        return RowParams(*ints.split(1, dim=1), *floats.split(1, dim=1))


@dataclass(frozen=True)
class SamplingBatch:
    """Describes the positions that one step samples. The tensors are on the device, and int32 [positions].

    A captured graph reads the tensors' new contents at each replay. It keeps `options`, and which tensors are
    None.
    """

    rows: Tensor  # A request's positions are adjacent, and in ascending order.
    positions: Tensor  # The index that the sampled token will have among its request's prompt and output.
    # At least the options of every row. The others are skipped, and naming more changes no token.
    options: SamplingOptions = SamplingOptions.ALL
    # The draft token that was proposed for each position, and that the request's next position follows.
    # NO_TOKEN at a request's last position. None if no request has several positions.
    draft_token_ids: Tensor | None = None
    # uint8 [bitmasks, ceil(vocabulary size / 8)]: a bit for each allowed token of the whole vocabulary,
    # lowest bit first. None if no request has a grammar.
    bitmasks: Tensor | None = None
    bitmask_indices: Tensor | None = None  # Each position's bitmask, or -1 if it has none.
