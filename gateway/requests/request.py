"""Defines the parsed request that every API produces, checks its values, and fills in its defaults."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from daybreak.v1.sequence_pb2 import Sampling
from daybreak_core.architectures.generation import GenerationDefaults
from daybreak_core.chat.messages import Chat
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import INT32_MAX, PARAMETERS
from gateway.errors import quoted
from gateway.requests.limits import MAX_CHOICES, MAX_ECHOED_ENTRIES

MAX_TIMEOUT_SECONDS = 366 * 86_400

# The inclusive minimum and maximum of each numeric field of a request.
RANGES: dict[str, tuple[float, float]] = {
    **{name: each.valid_range for name, each in PARAMETERS.items() if each.valid_range},
    "max_reasoning_tokens": (0, INT32_MAX),
    "n": (1, MAX_CHOICES),
    "priority": (-INT32_MAX, INT32_MAX),
}

T = TypeVar("T")


@dataclass(frozen=True)
class TextPrompt:
    """Holds a prompt that is raw text, which is tokenized without a chat template."""

    text: str
    add_special_tokens: bool = True


@dataclass(frozen=True)
class TokensPrompt:
    """Holds a prompt that the client has already tokenized."""

    token_ids: Sequence[int]
    # The name of the client's field, for errors.
    param: str = "prompt"


PromptSource = Chat | TextPrompt | TokensPrompt
OutputKind = Literal["json_object", "json_schema", "regex", "choice", "grammar"]


@dataclass(frozen=True)
class OutputFormat:
    """Describes the structured output that a request asks for.

    `value` is None for `json_object`, a schema (a dict or bool) for `json_schema`, a list of strings for
    `choice`, and the source text for `regex` and `grammar`.
    """

    kind: OutputKind
    value: Any = None
    # The name of the client's field, for errors.
    param: str = "response_format"


def _with_sampling_fields(cls: type[T]) -> type[T]:
    """Add an optional field to the class `cls` for each sampling parameter that it does not declare.

    Apply this decorator before `dataclass`. The added fields default to None.
    """
    for name, parameter in PARAMETERS.items():
        if name not in cls.__annotations__:
            cls.__annotations__[name] = parameter.type | None
            setattr(cls, name, None)
    return cls


@dataclass(frozen=True, kw_only=True)
@_with_sampling_fields
class GenerationRequest:
    """Holds a parsed request, in the form that every REST and gRPC API converts to.

    Most fields have the names and meanings of `GenerateRequest` in inference.proto. Each prompt gets `n`
    choices. Every parameter in `daybreak_core.sampling_params` is a field, but only those that the gateway
    itself acts on are listed here, for the type checker. `max_tokens=None` means the rest of the context, and
    `seed=None` a random seed. `logprobs=None` asks for no log-probabilities, and 0 for those of the generated
    tokens alone.
    """

    prompts: Sequence[PromptSource]
    model: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False  # Whether each choice repeats its prompt. Only REST completions have it.
    priority: int = 0
    report_progress: bool = False
    resumable: bool = False
    output_format: OutputFormat | None = None
    max_reasoning_tokens: int | None = None
    cache_salt: str = ""


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Raise RequestError for the field `name` unless its value is None or from `low` to `high` inclusive."""
    if value is not None and not low <= value <= high:  # NaN fails too.
        raise RequestError(f"`{name}` is {quoted(value)}. Give a value from {low} to {high}.", param=name)


def check_token_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    """Raise RequestError for the field `name` if any token id is outside the vocabulary."""
    for extreme in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"`{name}` has the token id {quoted(extreme)}. Give ids from 0 to {vocab_size - 1}.",
                param=name,
            )


def check_request(request: GenerationRequest, vocab_size: int) -> None:
    """Check a request's numeric options and token ids, and raise RequestError if one is invalid.

    Checks numeric ranges, the ids in `stop_token_ids` and `logit_bias`, and the total number of outputs.
    Prompts and chats are checked later, when they are built.
    """
    for name, (low, high) in RANGES.items():
        value = getattr(request, name)
        if name == "logit_bias":
            for bias in value.values():
                check_range(name, bias, low, high)
        elif value is not None and not low <= value <= high:
            check_range(name, value, low, high)
    check_token_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    check_token_ids("logit_bias", request.logit_bias, vocab_size)
    if len(request.prompts) * request.n > MAX_CHOICES:
        raise RequestError(
            f"{len(request.prompts)} prompts with `n` = {request.n} make more than {MAX_CHOICES} choices. "
            "Split the request.",
            param="prompt",
        )


def check_echo_size(request: GenerationRequest, prompt_tokens: float) -> None:
    """Reject a request whose echoed prompts or prompt logprobs would make too large a reply.

    `prompt_tokens` is a lower bound on the number of tokens in all of its prompts together.
    """
    if not request.echo and request.prompt_logprobs is None:
        return
    if request.n * prompt_tokens * ((request.prompt_logprobs or 0) + 1) > MAX_ECHOED_ENTRIES:
        param, logprobs = ("echo", "logprobs") if request.echo else ("prompt_logprobs", "prompt_logprobs")
        raise RequestError(
            f"With `{param}`, `n` x the prompts' tokens x (`{logprobs}` + 1) may be at most "
            f"{MAX_ECHOED_ENTRIES:,}. Lower `n` or `{logprobs}`, or split the request.",
            param=param,
        )


def resolve_max_tokens(
    request: GenerationRequest, prompt_length: int, max_model_len: int, clamp_max_tokens: bool
) -> int:
    """Return the maximum number of tokens to generate after a prompt of `prompt_length` tokens.

    This is the request's `max_tokens`, or else the rest of the context. Raises RequestError if the prompt and
    the reply do not fit, unless `clamp_max_tokens` allows lowering `max_tokens` to make them fit. Also raises
    it if `min_tokens` exceeds the result.
    """
    room = max_model_len - prompt_length
    if clamp_max_tokens and (request.max_tokens or 0) > room:
        request = replace(request, max_tokens=None)
    wanted = max(request.min_tokens, 1) if request.max_tokens is None else request.max_tokens
    if wanted > room:
        field = "min_tokens" if request.max_tokens is None else "max_tokens"
        remedy = "Shorten the prompt" + (f" or ask for at most {room} with `{field}`." if room > 0 else ".")
        raise RequestError(
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"{prompt_length} and the reply needs {wanted} more. {remedy}",
            param="messages" if isinstance(request.prompts[0], Chat) else "prompt",
            code="context_length_exceeded",
        )
    limit = room if request.max_tokens is None else request.max_tokens
    check_range("min_tokens", request.min_tokens, 0, limit)
    return limit


def resolve_sampling(
    request: GenerationRequest, defaults: GenerationDefaults, stop_token_ids: Collection[int] | None = None
) -> Sampling:
    """Return a request's sampling parameters as a `Sampling` message, with every default filled in.

    A parameter that the request leaves out comes from the model's `defaults`, or else from the built-in
    default in `daybreak_core.sampling_params`. A missing seed is chosen at random, and `top_p=0` becomes
    `top_k=1`. The model's end-of-sequence tokens are added to the stop token ids, unless `ignore_eos` is set.
    The caller sets the `choice` index and `max_tokens` for each of the request's outputs. If given,
    `stop_token_ids` replace the request's.
    """
    values: dict[str, Any] = {}
    for name, parameter in PARAMETERS.items():
        given = getattr(request, name)
        values[name] = defaults.sampling.get(name, parameter.request_default) if given is None else given
    del values["max_tokens"]
    values["logit_bias"] = values["logit_bias"] or None  # Protobuf fills even an empty map in Python.
    values["top_k"] = max(values["top_k"], 0)
    if values["top_p"] == 0:  # The smallest possible set is the most likely token alone.
        values |= {"top_p": 1, "top_k": 1}
    if values["seed"] is None:
        # 53 bits survive a JSON parser that reads every number as a double.
        values["seed"] = secrets.randbits(53)
    eos_token_ids = frozenset() if request.ignore_eos else defaults.end_token_ids
    values["stop_token_ids"] = sorted(
        eos_token_ids.union(request.stop_token_ids if stop_token_ids is None else stop_token_ids)
    )
    return Sampling(**values)
