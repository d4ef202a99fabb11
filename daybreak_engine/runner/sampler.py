"""Keeps each running request's sampling state on the device, and samples a whole batch at a time.

A token's random noise is a hash of the request's seed, the index of the choice (among the `n` outputs), the
position and the token id. Given the same logits, a token therefore depends neither on the rest of the batch
nor on which worker samples it. `backends/sampling.py` defines the draw.
"""

import hashlib
import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_core.sampling_params import INT32_MAX, LogitBias, SamplingParams
from daybreak_engine.backends import Backend
from daybreak_engine.backends.sampling_inputs import (
    IN_PROMPT,
    IS_STOP_TOKEN,
    LOGPROBS_WIDTH,
    ONE_OUTPUT,
    RowParams,
    SamplingBatch,
    SamplingOptions,
    SamplingState,
)
from daybreak_engine.layers.basic import LmHead

# Prompt logprobs need the logits of every position. They are computed for this many positions at a time.
PROMPT_LOGPROB_POSITIONS = 64
# A lower temperature is greedy. It is float32's smallest normal number, which devices may round to 0.
MIN_TEMPERATURE = 2.0**-126


class SamplerOutput(NamedTuple):
    """Holds one step's results on the device, in buffers that the sampler's next step overwrites."""

    token_ids: Tensor  # int32 [positions]. NO_TOKEN where none was sampled: see `Backend.sample`.
    logprobs: Tensor  # [positions, LOGPROBS_WIDTH]. Valid where the request asked for logprobs.


class Sampler:
    """Samples tokens from final hidden states, for requests that each hold one of `num_rows` rows.

    A step samples at most `max_positions` positions. With tensor parallelism, every rank of the last pipeline
    stage has a sampler, makes the same calls and gets the same results. No method waits for the device.
    """

    def __init__(self, ops: Backend, head: LmHead, num_rows: int, max_positions: int) -> None:
        self._ops, self._head = ops, head
        self._state = SamplingState.allocate(num_rows + 1, len(head.shard.token_ids), ops.device)
        self._token_ids = torch.zeros(max_positions, dtype=torch.int32, device=ops.device)
        self._logprobs = torch.zeros(max_positions, LOGPROBS_WIDTH, device=ops.device)
        # A greedy row with no state, for the positions that pad a batch. They must all be equal.
        self.padding_row = num_rows
        self.set_row(self.padding_row, SamplingParams(0), np.empty(0, np.int32), 0)

    @property
    def nbytes(self) -> int:
        """The most memory that the rows take. On the host, only penalties and logit biases touch it."""
        return self._state.params.nbytes + self._state.bias.nbytes + self._state.token_counts.nbytes

    def set_row(
        self, row: int, params: SamplingParams, tokens: NDArray[np.int32], prompt_length: int
    ) -> SamplingOptions:
        """Give `row` to a request, and return the options that the request uses.

        `tokens` is the prompt, of `prompt_length` tokens, and then any output so far. It may be empty unless
        `params.has_penalties`. From here on, `sample` counts the tokens that it returns. So if one is
        discarded and the request goes on, set the row again.
        """
        values = row_params(params, prompt_length, self._head.vocab_size)
        options, state = SamplingOptions(values.options), self._state
        self._ops.staging.upload(values.pack(), state.params[row])
        if options & SamplingOptions.BIAS:
            bias = LogitBias.of(params.logit_bias)
            self._fill(state.bias[row], bias.token_ids, bias.biases.astype(np.float32))
        if options & SamplingOptions.PENALTIES:
            self._fill(state.token_counts[row], *_token_counts(params, tokens, prompt_length))
        return options

    def variant(self, options: int) -> SamplingOptions:
        """Round the union of a batch's options up to one of the few values that get a graph each."""
        return next(variant for variant in self._ops.sampling_variants if variant & options == options)

    def sample(self, hidden: Tensor, batch: SamplingBatch) -> SamplerOutput:
        """Run the LM head on `hidden`, [positions, hidden size], and sample each position's token.

        A graph may capture this call, with the forward pass or alone. The result's tensors are then those
        that each replay fills.
        """
        out = SamplerOutput(self._token_ids[: len(hidden)], self._logprobs[: len(hidden)])
        self._head.sample(hidden, batch, self._state, out.token_ids, out.logprobs)
        return out

    def prompt_logprobs(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """Return a new [positions, LOGPROBS_WIDTH] tensor with the logprobs of the int32 `token_ids`.

        `hidden` has the final hidden state of the position before each token.
        """
        out = torch.empty(len(hidden), LOGPROBS_WIDTH, device=self._ops.device)
        for first in range(0, len(hidden), PROMPT_LOGPROB_POSITIONS):
            part = slice(first, first + PROMPT_LOGPROB_POSITIONS)
            logits = self._head.shard_logits(hidden[part])
            self._ops.logprobs(logits, token_ids[part], self._head.shard, out[part])
        return out

    def _fill(self, row: Tensor, token_ids: NDArray[np.int32], values: NDArray[Any]) -> None:
        """Set a row over this rank's shard of the vocabulary to `values` at `token_ids`, and 0 elsewhere."""
        columns = token_ids.astype(np.int64) - self._head.shard.token_ids.start
        is_local = (columns >= 0) & (columns < len(row))
        upload = self._ops.staging.upload
        row.zero_().scatter_(0, upload(columns[is_local]), upload(values[is_local]))


def row_params(params: SamplingParams, prompt_length: int, vocab_size: int) -> RowParams[int, float]:
    """Convert a request's parameters to its row's, leaving out every option that can have no effect."""
    is_random = params.temperature >= MIN_TEMPERATURE and params.top_k != 1
    has_top_k = is_random and 0 < params.top_k < vocab_size
    has_min_p = is_random and params.min_p > 0
    # If every token is a stop token, none is banned.
    bans_stops = 0 < len(params.stop_token_ids) < vocab_size
    min_length = min(prompt_length + params.min_tokens, INT32_MAX) if bans_stops else 0
    uses = {
        SamplingOptions.RANDOM: is_random,
        SamplingOptions.TOP_K: has_top_k,
        SamplingOptions.TOP_P: is_random and params.top_p < 1,
        SamplingOptions.MIN_P: has_min_p,
        SamplingOptions.BIAS: len(params.logit_bias) > 0,
        SamplingOptions.PENALTIES: params.has_penalties or (bans_stops and params.min_tokens > 0),
        SamplingOptions.LOGPROBS: params.logprobs is not None,
    }
    digest = hashlib.blake2b(struct.pack("<QQ", params.seed % 2**64, params.choice), digest_size=8).digest()
    seed_low, seed_high = struct.unpack("<ii", digest)
    return RowParams(
        sum(option for option, is_used in uses.items() if is_used),
        seed_low,
        seed_high,
        params.top_k if has_top_k else INT32_MAX,
        min_length,
        params.temperature if is_random else 0.0,
        params.top_p,
        -params.temperature * math.log(params.min_p) if has_min_p else math.inf,
        params.repetition_penalty,
        params.presence_penalty,
        params.frequency_penalty,
    )


def _token_counts(
    params: SamplingParams, tokens: NDArray[np.int32], prompt_length: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the token ids whose entries in `SamplingState.token_counts` are not 0, and those entries."""
    prompt = np.unique(tokens[: prompt_length if params.repetition_penalty != 1 else 0])
    parts = prompt, np.fromiter(params.stop_token_ids, np.int32), tokens[prompt_length:]
    token_ids, indices = np.unique(np.concatenate(parts), return_inverse=True)
    amounts = np.repeat([IN_PROMPT, IS_STOP_TOKEN, ONE_OUTPUT], [len(part) for part in parts])
    return token_ids, np.bincount(indices, amounts).astype(np.int32)
