"""Converts the messages of sequence.proto to the engine's requests, and the engine's updates to messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from daybreak.v1 import sequence_pb2
from daybreak.v1.inference_pb2 import TokenLogprobs
from daybreak_core.architectures.description import Architecture
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import LogitBias, SamplingParams
from daybreak_engine.scheduler.request import EngineCoreOutput, EngineCoreRequest, ImageInput
from daybreak_engine.scheduler.step import Logprobs
from kvstore.keys import ImageSpan, KeyChain

# The scalar fields of `SamplingParams`, which `Sampling` has under the same names. The two collections come
# from the constraints. An optional field that is unset keeps its default of None.
_PLAIN_FIELDS = tuple(each.name for each in fields(SamplingParams) if each.type in (int, float, bool))
_OPTIONAL_FIELDS: tuple[Any, ...] = tuple(
    each.name for each in fields(SamplingParams) if each.default is None
)
_NO_LOGIT_BIAS = LogitBias.of({})


@dataclass(frozen=True)
class SharedPrompt:
    """Holds the tokens and KV block hashes of a prompt, once for all `n` outputs of an API request."""

    tokens: NDArray[np.int32]
    keys: KeyChain


@dataclass(frozen=True)
class WorkerConstraints:
    """Holds the sampling settings that can be large: logit bias, stop token ids and compiled grammar.

    The `n` outputs of an API request may share one instance.
    """

    logit_bias: LogitBias
    stop_token_ids: frozenset[int]
    # The compiled grammar, if the constraints are shared and have one. Each choice gets a copy of the
    # matcher.
    matcher: LLMatcher | None = None


def read_prompt(
    message: sequence_pb2.Sequence, architecture: Architecture, fingerprint: bytes
) -> SharedPrompt:
    """Validate the tokens of a prompt that `n` outputs share, and compute its KV block hashes.

    `fingerprint` identifies the model, and is part of every hash.
    """
    tokens = _read_token_ids(message.token_ids, architecture)
    spans = (ImageSpan(span.digest, span.offset, span.length) for span in message.images)
    keys = KeyChain(fingerprint, message.tenant, spans, message.cache_salt)
    keys.extend(tokens)
    return SharedPrompt(tokens, keys)


def read_constraints(message: sequence_pb2.Sampling, architecture: Architecture) -> WorkerConstraints:
    """Validate and convert a message's logit bias and stop token ids. The grammar is compiled elsewhere."""
    logit_bias = LogitBias.of(message.logit_bias) if message.logit_bias else _NO_LOGIT_BIAS
    _check_token_ids(logit_bias.token_ids, architecture)
    return WorkerConstraints(
        logit_bias, frozenset(_read_token_ids(message.stop_token_ids, architecture).tolist())
    )


def read_request(
    message: sequence_pb2.Sequence,
    architecture: Architecture,
    shared_prompt: SharedPrompt | None,
    constraints: WorkerConstraints,
    *,
    hold_for_transfer: bool,
) -> EngineCoreRequest:
    """Convert a `Sequence` message to an engine request. Raises RequestError if it is invalid.

    `shared_prompt` is the prompt that the message refers to by id, if any, and the message's own tokens
    follow it. The logit bias and stop tokens come from `constraints`, not from the message. The result has no
    grammar matcher yet. With `hold_for_transfer`, the engine keeps the request's KV cache and stops it after
    one token, for a decode worker to continue.
    """
    tokens = _read_token_ids(message.token_ids, architecture)
    if shared_prompt:
        tokens = np.concatenate([shared_prompt.tokens, tokens]) if len(tokens) else shared_prompt.tokens
    if not 0 < message.prompt_length <= len(tokens):
        raise RequestError(f"prompt_length must be from 1 to the number of token_ids, {len(tokens)}.")
    prompt = tokens[: message.prompt_length]
    return EngineCoreRequest(
        token_ids=tokens,
        sampling=_read_sampling(message.sampling, constraints),
        prompt_length=message.prompt_length,
        images=[_read_image(span, prompt, architecture.image_token_id) for span in message.images],
        tenant=message.tenant,
        tenant_weight=message.tenant_weight or 1,
        priority=message.priority,
        hold_for_transfer=hold_for_transfer,
        cache_salt=message.cache_salt,
        prompt_keys=shared_prompt.keys if shared_prompt else None,
    )


def reply_token_ids(message: sequence_pb2.Sequence) -> Sequence[int]:
    """Return the output tokens that a `Sequence` message already contains.

    There are some only if generation is being resumed, for example after a failover or a migration.
    """
    return message.token_ids[0 if message.shared_prompt else message.prompt_length :]


def write_for_prefetch(message: sequence_pb2.Sequence, tokens: NDArray[np.int32]) -> sequence_pb2.Sequence:
    """Build the `Sequence` message that tells another worker which KV blocks to copy before a migration.

    `message` is the request as it first arrived, and `tokens` are its prompt and output so far. The result
    spells out all the tokens, because the other worker cannot resolve a prompt that `message` names by id.
    """
    return sequence_pb2.Sequence(
        id=message.id,
        tenant=message.tenant,
        cache_salt=message.cache_salt,
        token_ids=tokens.tolist(),
        prompt_length=message.prompt_length,
        images=message.images,
        priority=message.priority,
        tenant_weight=message.tenant_weight,
    )


def _read_token_ids(token_ids: Sequence[int], architecture: Architecture) -> NDArray[np.int32]:
    # A slice copies a repeated field in one call, which is several times faster than iterating over it.
    array = np.array(token_ids[:], np.int32)
    _check_token_ids(array, architecture)
    return array


def _check_token_ids(token_ids: NDArray[np.int32], architecture: Architecture) -> None:
    """Reject token ids outside the vocabulary, as the gateway does, because kernels use them as indices."""
    # As an unsigned number, a negative id is too large as well.
    if len(token_ids) and token_ids.view(np.uint32).max() >= architecture.vocab_size:
        raise RequestError(f"Token ids must be from 0 to {architecture.vocab_size - 1}.")


def _read_image(
    span: sequence_pb2.ImageSpan, prompt: NDArray[np.int32], placeholder: int | None
) -> ImageInput:
    """Build the `ImageInput` for the part of `prompt` that one image covers, given by `span`.

    The result lists the positions in that part that hold the image token id, `placeholder`. Raise
    RequestError if there are none, or if `span` does not lie within the prompt.
    """
    start, end = span.offset, span.offset + span.length
    positions = start + np.flatnonzero(prompt[start:end] == placeholder)
    if not 0 <= start < end <= len(prompt) or not len(positions):
        raise RequestError(f"The prompt has no image placeholders from position {start} to {end}.")
    return ImageInput(ImageSpan(span.digest, span.offset, span.length), positions, grid=tuple(span.grid))


def _read_sampling(message: sequence_pb2.Sampling, constraints: WorkerConstraints) -> SamplingParams:
    values = {name: getattr(message, name) for name in _PLAIN_FIELDS}
    values |= {name: getattr(message, name) for name in _OPTIONAL_FIELDS if message.HasField(name)}
    return SamplingParams(
        **values, logit_bias=constraints.logit_bias, stop_token_ids=constraints.stop_token_ids
    )


def write_update(output: EngineCoreOutput) -> sequence_pb2.SequenceUpdate:
    """Convert one step's output for a request to a `SequenceUpdate` message."""
    message = sequence_pb2.SequenceUpdate(
        offset=output.offset,
        token_ids=output.token_ids,
        finish_reason=output.finish_reason or "",
        num_computed_tokens=output.num_computed_tokens,
    )
    if output.logprobs:
        message.logprobs.extend(_write_logprobs(output.logprobs))
    if output.prompt_logprobs:
        message.prompt_logprobs_offset = output.prompt_logprobs_offset
        message.prompt_logprobs.extend(_write_logprobs(output.prompt_logprobs))
    if output.offset == 0 and (output.token_ids or output.finish_reason):
        message.cached_tokens = output.request.cached_tokens or 0
    return message


def _write_logprobs(entries: Iterable[Logprobs]) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(
            token_id=entry.token_id,
            logprob=entry.logprob,
            top_token_ids=entry.top_token_ids,
            top_logprobs=entry.top_logprobs,
        )
        for entry in entries
    ]
