"""Samples a token from one position's logits, on the host.

Each position is sampled alone. Its random number is a hash of the request's seed, the index of the choice
(among the `n` outputs) and the position. Given the same logits, a token therefore depends neither on the rest
of the batch nor on which worker samples it.
"""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from daybreak_core.sampling_params import LogitBias, SamplingParams
from daybreak_engine.backends.cpu import _native
from daybreak_engine.scheduler.step import Logprobs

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
