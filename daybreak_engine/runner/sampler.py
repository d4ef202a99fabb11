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
from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.sampling_inputs import (
    IN_PROMPT,
    IS_STOP_TOKEN,
    LOGPROBS_WIDTH,
    NO_TOKEN,
    NUM_INT_PARAMS,
    ONE_OUTPUT,
    TOP_LOGPROBS,
    TOP_TOKEN_IDS,
    RowParams,
    SamplingBatch,
    SamplingOptions,
    SamplingState,
)
from daybreak_engine.layers.basic import LmHead
from daybreak_engine.scheduler.step import Logprobs

# Prompt logprobs need the logits of every position. They are computed for this many positions at a time.
PROMPT_LOGPROB_POSITIONS = 64
# A lower temperature is greedy. It is float32's smallest normal number, which devices may round to 0.
MIN_TEMPERATURE = 2.0**-126

_PACKED_PARAMS = struct.Struct(f"={NUM_INT_PARAMS}i{len(RowParams._fields) - NUM_INT_PARAMS}f")


class SamplerOutput(NamedTuple):
    """Holds one step's results on the device, in buffers that the sampler's next step overwrites."""

    token_ids: Tensor  # int32 [positions]. NO_TOKEN where none was sampled: see `Backend.sample`.
    # [positions, LOGPROBS_WIDTH], for `read_logprobs`. Valid where the request asked for logprobs.
    logprobs: Tensor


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
        row_params = _row_params(params, prompt_length, self._head.vocab_size)
        options, state = SamplingOptions(row_params.options), self._state
        packed = np.frombuffer(bytearray(_PACKED_PARAMS.pack(*row_params)), np.int32)
        self._ops.staging.upload(packed, state.params[row])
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
        logits, shard = self._head.shard_logits(hidden), self._head.shard
        self._ops.sample(logits, batch, self._state, shard, out.token_ids)
        if batch.options & SamplingOptions.LOGPROBS:
            self._ops.logprobs(logits, out.token_ids, shard, out.logprobs)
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


def read_logprobs(values: NDArray[np.float32], token_id: int, num_alternatives: int) -> Logprobs:
    """Convert one position's logprobs, copied to the host, to those of `token_id` and its alternatives."""
    top_ids = [int(each) for each in values[TOP_TOKEN_IDS][:num_alternatives].tolist() if each != NO_TOKEN]
    top_logprobs = values[TOP_LOGPROBS][: len(top_ids)].tolist()
    return Logprobs(token_id, float(values[0]), tuple(top_ids), tuple(top_logprobs))


def _row_params(params: SamplingParams, prompt_length: int, vocab_size: int) -> RowParams[int, float]:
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


Logits = NDArray[np.float32]
Ids = NDArray[np.intp]

# For each value of a grammar bitmask's byte, the bias (0 or -inf) of its eight tokens.
_MASK_BIAS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def uniform(seed: int, choice: int, position: int) -> float:
    """Return the random number in [0, 1) with which to sample the token at `position`.

    The number is a hash of the three arguments. `choice` is the output's index among a request's `n` outputs.
    """
    digest = hashlib.blake2b(struct.pack("<QQQ", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(
    logits: Logits,
    tokens: NDArray[np.int32],
    prompt_length: int,
    params: SamplingParams,
    mask: NDArray[np.uint8] | None = None,
) -> int:
    """Sample the token that follows `tokens`, applying the penalties, temperature and filters of `params`.

    `tokens` is the prompt, of `prompt_length` tokens, and then the output so far. Temperature 0 picks the
    highest logit after the logit bias and penalties. `mask` is the grammar bitmask for this position, if any.
    Only tokens whose bit is set can be chosen.
    """
    scores = _apply_penalties(logits, tokens, prompt_length, params)
    if mask is not None:
        scores = scores + _MASK_BIAS.take(mask, axis=0).ravel()[: len(scores)]
    if params.temperature == 0:
        return int(scores.argmax())
    point = uniform(params.seed, params.choice, len(tokens))
    return _native.sample(scores, params.temperature, params.top_k, params.top_p, params.min_p, point)


def logprobs_of(logits: Logits, token: int, alternatives: int) -> Logprobs:
    """Return the log-probabilities of `token` and of the `alternatives` likeliest tokens, from raw logits."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = _top_indices(shifted, alternatives)
    return Logprobs(token, float(shifted[token]), tuple(best.tolist()), tuple(shifted[best].tolist()))


def _apply_penalties(
    logits: Logits, tokens: NDArray[np.int32], prompt_length: int, params: SamplingParams
) -> Logits:
    """Return the logits after the logit bias, the penalties, and the `min_tokens` ban on stop tokens."""
    output = tokens[prompt_length:]
    too_short = len(output) < params.min_tokens
    counts_matter = params.presence_penalty or params.frequency_penalty
    if not (params.logit_bias or params.repetition_penalty != 1 or counts_matter or too_short):
        return logits
    scores = logits.astype(np.float64)
    bias = LogitBias.of(params.logit_bias)
    scores[bias.token_ids] += bias.biases
    if params.repetition_penalty != 1:
        seen, penalty = scores[tokens], params.repetition_penalty
        with np.errstate(over="ignore"):
            scores[tokens] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-1e30, 1e30)
    if counts_matter:
        ids, counts = np.unique(output, return_counts=True)
        scores[ids] -= params.presence_penalty + params.frequency_penalty * counts
    if too_short and len(params.stop_token_ids) < len(scores):
        scores[list(params.stop_token_ids)] = -np.inf
    return scores.astype(np.float32)


def _top_indices(values: NDArray[np.floating], count: int) -> Ids:
    """Return the indices of the `count` highest values, highest first. Ties go to the lower index."""
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    contenders = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return contenders[np.argsort(-values[contenders], kind="stable")[:count]]
