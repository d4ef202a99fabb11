"""A step's chunks and results, as they travel between a worker and its ranks."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import pairwise

import numpy as np

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.sampling_params import LogitBias, SamplingParams
from daybreak_engine.distributed.rank_socket import Message
from daybreak_engine.scheduler.step import Chunk, ChunkResult, ImageEmbeddings, Logprobs

SHORTEST_PIECE = 64


def cut(chunk: Chunk, stages: int) -> list[Chunk]:
    """A long chunk in pieces that follow each other down a pipeline."""
    rows = chunk.end - chunk.start
    count = max(1, min(stages, rows // SHORTEST_PIECE))
    bounds = [chunk.start + rows * piece // count for piece in range(count + 1)]
    *earlier, last = (replace(chunk, start=start, end=end) for start, end in pairwise(bounds))
    return [*(replace(piece, sample=False, masks=None) for piece in earlier), last]


def joined(pieces: Sequence[ChunkResult]) -> ChunkResult:
    return replace(pieces[-1], prompt_logprobs=[entry for piece in pieces for entry in piece.prompt_logprobs])


def write_chunk(chunk: Chunk, *, embeds: bool, samples: bool) -> Message:
    """Only what the rank will read, so that a step's message does not grow with the context."""
    params, first = chunk.sampling, chunk.start
    if samples and chunk.sample and (params.presence_penalty or params.frequency_penalty):
        first = min(first, chunk.prompt_length)
    if samples and chunk.sample and params.repetition_penalty != 1:
        first = 0
    images = []
    for image in chunk.images:  # Every stage learns of them, so that all record the same steps.
        inside = slice(*np.searchsorted(image.positions, [chunk.start, chunk.end]))
        images.append([image.positions[inside], image.rows[inside, : None if embeds else 0]])
    # Only a rank that samples reads these. It masks stop tokens only until the reply has `min_tokens`.
    bias = LogitBias.of(params.logit_bias) if samples and chunk.sample and params.logit_bias else None
    masks_stops = samples and chunk.sample and chunk.start - chunk.prompt_length < params.min_tokens
    sampling = {
        "logit_bias": bias and [bias.token_ids, bias.biases],
        "stop_token_ids": list(params.stop_token_ids) if masks_stops else [],
    }
    return vars(chunk) | {
        "tokens": [first, chunk.tokens[first : chunk.end + 1]],
        "sampling": vars(params) | sampling,
        "images": images,
        "masks": samples and chunk.masks is not None,  # They follow in a message of their own.
    }


def read_chunk(message: Message) -> Chunk:
    """The rank has put a future in the place of masks that are to come."""
    (first, known), params = message["tokens"], message["sampling"]
    tokens = np.zeros(first + len(known), np.int32)
    tokens[first:] = known
    params |= {
        "logit_bias": LogitBias(*params["logit_bias"]) if params["logit_bias"] else {},
        "stop_token_ids": frozenset(params["stop_token_ids"]),
    }
    images = [ImageEmbeddings(*image) for image in message["images"]]
    message |= {"tokens": tokens, "sampling": SamplingParams(**params), "images": images}
    message["grids"] = [ImageGrid(*grid) for grid in message["grids"]]
    message["masks"] = message["masks"] or None
    return Chunk(**message)


def write_result(result: ChunkResult) -> Message:
    return {
        "tokens": list(result.tokens),
        "logprobs": list(map(astuple, result.logprobs)),
        "prompt_logprobs": list(map(astuple, result.prompt_logprobs)),
    }


def read_result(message: Message) -> ChunkResult:
    logprobs = (
        [Logprobs(token, value, tuple(ids), tuple(values)) for token, value, ids, values in message[name]]
        for name in ("logprobs", "prompt_logprobs")
    )
    return ChunkResult(message["tokens"], *logprobs)
