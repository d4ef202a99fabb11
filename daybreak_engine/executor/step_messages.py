"""Encodes a step's scheduled requests and outputs as messages between a worker and its ranks."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import pairwise

import numpy as np

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.sampling_params import LogitBias, SamplingParams
from daybreak_engine.executor.rank_socket import Message
from daybreak_engine.scheduler.step import ImageEmbeddings, Logprobs, RunnerOutput, ScheduledRequest

MIN_MICROBATCH_TOKENS = 64


def split_into_microbatches(scheduled: ScheduledRequest, stages: int) -> list[ScheduledRequest]:
    """Split a long prefill chunk into at most `stages` parts, which follow each other down the pipeline.

    A chunk is not split into parts shorter than MIN_MICROBATCH_TOKENS, so a short one stays whole. Only the
    last part samples.
    """
    rows = scheduled.end - scheduled.start
    count = max(1, min(stages, rows // MIN_MICROBATCH_TOKENS))
    bounds = [scheduled.start + rows * microbatch // count for microbatch in range(count + 1)]
    *earlier, last = (replace(scheduled, start=start, end=end) for start, end in pairwise(bounds))
    return [*(replace(microbatch, sample=False, grammar_bitmask=None) for microbatch in earlier), last]


def merge_microbatches(microbatches: Sequence[RunnerOutput]) -> RunnerOutput:
    """Merge the outputs of one request's microbatches into the output of its whole chunk."""
    return replace(
        microbatches[-1],
        prompt_logprobs=[entry for microbatch in microbatches for entry in microbatch.prompt_logprobs],
    )


def write_scheduled_request(scheduled: ScheduledRequest, *, embeds: bool, samples: bool) -> Message:
    """Encode a scheduled request for one rank, leaving out the data that this rank does not need.

    Set `embeds` for a rank of the first pipeline stage, which needs the image embeddings. Set `samples` for
    the rank that samples, which needs the logit bias, the stop tokens, and earlier tokens for the penalties.
    """
    params, first = scheduled.sampling, scheduled.start
    if samples and scheduled.sample and (params.presence_penalty or params.frequency_penalty):
        first = min(first, scheduled.prompt_length)
    if samples and scheduled.sample and params.repetition_penalty != 1:
        first = 0
    images = []
    for image in scheduled.images:  # Every stage is told of the images, so that all capture the same steps.
        inside = slice(*np.searchsorted(image.positions, [scheduled.start, scheduled.end]))
        images.append([image.positions[inside], image.rows[inside, : None if embeds else 0]])
    # Only the sampling rank reads these. It bans stop tokens only until the output has `min_tokens`.
    bias = LogitBias.of(params.logit_bias) if samples and scheduled.sample and params.logit_bias else None
    bans_stop_tokens = (
        samples and scheduled.sample and scheduled.start - scheduled.prompt_length < params.min_tokens
    )
    sampling = {
        "logit_bias": bias and [bias.token_ids, bias.biases],
        "stop_token_ids": list(params.stop_token_ids) if bans_stop_tokens else [],
    }
    return vars(scheduled) | {
        "tokens": [first, scheduled.tokens[first : scheduled.end + 1]],
        "sampling": vars(params) | sampling,
        "images": images,
        # Only a flag. The bitmask follows in a message of its own.
        "grammar_bitmask": samples and scheduled.grammar_bitmask is not None,
    }


def read_scheduled_request(message: Message) -> ScheduledRequest:
    """Decode a `ScheduledRequest` that the worker encoded with `write_scheduled_request`.

    Earlier token ids that the worker left out become 0. A grammar bitmask arrives later in its own message,
    so `Rank._listen` has already put a future for it in `message`.
    """
    (first, known), params = message["tokens"], message["sampling"]
    tokens = np.zeros(first + len(known), np.int32)
    tokens[first:] = known
    params |= {
        "logit_bias": LogitBias(*params["logit_bias"]) if params["logit_bias"] else {},
        "stop_token_ids": frozenset(params["stop_token_ids"]),
    }
    images = [ImageEmbeddings(*image) for image in message["images"]]
    message |= {"tokens": tokens, "sampling": SamplingParams(**params), "images": images}
    message["grids"] = [ImageGrid(*config) for config in message["grids"]]
    message["grammar_bitmask"] = message["grammar_bitmask"] or None
    return ScheduledRequest(**message)


def write_result(result: RunnerOutput) -> Message:
    return {
        "tokens": list(result.tokens),
        "logprobs": list(map(astuple, result.logprobs)),
        "prompt_logprobs": list(map(astuple, result.prompt_logprobs)),
    }


def read_result(message: Message) -> RunnerOutput:
    logprobs = (
        [Logprobs(token, value, tuple(ids), tuple(values)) for token, value, ids, values in message[name]]
        for name in ("logprobs", "prompt_logprobs")
    )
    return RunnerOutput(message["tokens"], *logprobs)
