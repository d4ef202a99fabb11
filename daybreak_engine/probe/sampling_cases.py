"""Defines the test calls of the sampling operators. `cases` lists them with the others."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from daybreak_engine.backends.sampling_inputs import (
    LOGPROBS_WIDTH,
    NO_TOKEN,
    TOP_TOKEN_IDS,
    RowParams,
    SamplingBatch,
    SamplingOptions,
    SamplingState,
    VocabShard,
)
from daybreak_engine.probe.inputs import Inputs
from quant.schemes import Precision

VOCAB_SIZE = 2100  # More than one tile of any kernel, and no multiple of 8.

_PLAIN = RowParams(
    SamplingOptions.RANDOM, 0x1234ABCD, -0x7654321, 2**31 - 1, 0, 1.0, 1.0, math.inf, 1.0, 0.0, 0.0
)
_PENALIZED = _PLAIN._replace(
    min_length=99, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25
)
# At a high temperature, a filter that keeps too much is sure to change the token.
_ROWS = (
    _PLAIN,
    _PLAIN._replace(options=SamplingOptions.RANDOM | SamplingOptions.TOP_K, top_k=3, temperature=8.0),
    _PLAIN._replace(options=SamplingOptions.RANDOM | SamplingOptions.TOP_P, top_p=0.05, temperature=8.0),
    _PLAIN._replace(options=SamplingOptions.RANDOM | SamplingOptions.MIN_P, min_p_gap=1.0, temperature=8.0),
    _PENALIZED._replace(options=SamplingOptions.BIAS | SamplingOptions.PENALTIES, temperature=0.0),
    _PENALIZED._replace(options=SamplingOptions.ALL, top_k=40, top_p=0.8, min_p_gap=4.0),
)


def sample(make: Inputs, vocab_size: int = VOCAB_SIZE) -> Callable[[], Sequence[Tensor]]:
    """Build a call that returns the sampled tokens and the token counts.

    The small batch is plain sampling at several positions. The large one has a row for each option, and
    grammar bitmasks.
    """
    upload, is_plain = make.ops.staging.upload, make.rows < len(_ROWS)
    rows = np.zeros(make.rows, np.int32) if is_plain else np.arange(len(_ROWS), dtype=np.int32)[::-1]
    random, numbers = np.random.default_rng(0), np.arange(len(rows), dtype=np.int32)
    state = SamplingState(
        upload(np.stack([row.pack() for row in _ROWS])),
        make.distinct(len(_ROWS), vocab_size),
        upload(random.integers(16, size=(len(_ROWS), vocab_size), dtype=np.int32)),
    )
    if is_plain:
        batch = SamplingBatch(upload(rows), upload(numbers + 7), SamplingOptions.RANDOM)
    else:
        bitmasks = upload(random.integers(256, size=(2, -(-vocab_size // 8)), dtype=np.uint8))
        drafts, indices = upload(np.full_like(numbers, NO_TOKEN)), upload(numbers % 3 - 1)
        batch = SamplingBatch(
            upload(rows), upload(numbers + 7), SamplingOptions.ALL, drafts, bitmasks, indices
        )
    logits, out = make.distinct(len(rows), vocab_size) * 2, upload(numbers)

    def call() -> Sequence[Tensor]:
        make.ops.sample(logits, batch, state, VocabShard(range(vocab_size)), out)
        return out[:, None], state.token_counts

    return call


def logprobs(make: Inputs, vocab_size: int = VOCAB_SIZE) -> Callable[[], Sequence[Tensor]]:
    """Build a call that returns the logprobs, and apart from them the top token ids. Many logits tie."""
    rows = min(make.rows, len(_ROWS))
    logits, token_ids = make.normal(rows, vocab_size, scale=2), make.choices(1, rows, vocab_size)[0]
    out = torch.empty(rows, LOGPROBS_WIDTH, device=make.ops.device)

    def call() -> Sequence[Tensor]:
        make.ops.logprobs(logits, token_ids, VocabShard(range(vocab_size)), out)
        return out[:, : TOP_TOKEN_IDS.start], out[:, TOP_TOKEN_IDS]

    return call


def lm_head_sample(
    make: Inputs, hidden_size: int = 128, vocab_size: int = 320
) -> Callable[[], Sequence[Tensor]]:
    """Build a call that returns the tokens and their logprobs.

    The backend's logits may be rounded, so a large bias decides each position's token.
    """
    upload, rows = make.ops.staging.upload, np.arange(min(make.rows, len(_ROWS)), dtype=np.int32)
    options = SamplingOptions.RANDOM | SamplingOptions.BIAS | SamplingOptions.LOGPROBS
    bias = np.zeros((len(rows), vocab_size), np.float32)
    bias[rows, 1 + 61 * rows] = 100
    params = np.stack([_PLAIN._replace(options=options).pack()] * len(rows))
    state = SamplingState(upload(params), upload(bias), upload(np.zeros_like(bias, np.int32)))
    batch, shard = SamplingBatch(upload(rows), upload(rows), options), VocabShard(range(vocab_size))
    hidden, weight = (
        make.normal(len(rows), hidden_size),
        make.weight(1, vocab_size, hidden_size, Precision.HIGH),
    )
    token_ids, out = upload(rows), torch.empty(len(rows), LOGPROBS_WIDTH, device=make.ops.device)

    def call() -> Sequence[Tensor]:
        make.ops.lm_head_sample(hidden, weight, 2.0, batch, state, shard, token_ids, out)
        return token_ids[:, None], out[:, : TOP_TOKEN_IDS.start]

    return call
