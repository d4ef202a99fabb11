"""A request as both fronts hand it to the core, and the rules that it must meet."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from daybreak.v1.sequence_pb2 import Sampling
from daybreak_core.architectures.generation import GenerationDefaults
from daybreak_core.chat.messages import Chat
from daybreak_core.errors import RequestError
from gateway.errors import quoted
from gateway.requests.limits import MAX_CHOICES, MAX_ECHOED_ENTRIES

MAX_TOP_LOGPROBS = 20
MAX_TIMEOUT_SECONDS = 366 * 86_400
INT32_MAX = 2**31 - 1

RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, INT32_MAX),
    "min_tokens": (0, INT32_MAX),
    "max_reasoning_tokens": (0, INT32_MAX),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, INT32_MAX),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**63 - 1),
    "n": (1, MAX_CHOICES),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
    "priority": (-INT32_MAX, INT32_MAX),
}


@dataclass(frozen=True)
class Text:
    text: str
    framed: bool = True


@dataclass(frozen=True)
class TokenIds:
    token_ids: Sequence[int]
    # What the client called them.
    param: str = "prompt"


PromptSource = Chat | Text | TokenIds


@dataclass(frozen=True)
class OutputFormat:
    """What the reply's text must be.

    `value` is None for json_object, a schema (a dict or bool) for json_schema, strings for choice, and
    otherwise a text.
    """

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar"]
    value: Any = None
    # What the client called it.
    param: str = "response_format"


@dataclass(frozen=True, kw_only=True)
class Request:
    """GenerateRequest in inference.proto says what each field means. There are `n` choices a prompt."""

    prompts: Sequence[PromptSource]
    model: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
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
    if value is not None and not low <= value <= high:  # NaN fails too.
        raise RequestError(f"`{name}` is {quoted(value)}. Give a value from {low} to {high}.", param=name)


def check_token_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"`{name}` has the token id {quoted(extreme)}. Give ids from 0 to {vocab_size - 1}.",
                param=name,
            )


def check_request(request: Request, vocab_size: int) -> None:
    """All that can be checked before the prompts are tokenized."""
    for name, (low, high) in RANGES.items():
        check_range(name, getattr(request, name), low, high)
    check_token_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    check_token_ids("logit_bias", request.logit_bias, vocab_size)
    for bias in request.logit_bias.values():
        check_range("logit_bias", bias, -100, 100)
    if len(request.prompts) * request.n > MAX_CHOICES:
        raise RequestError(
            f"{len(request.prompts)} prompts with `n` = {request.n} make more than {MAX_CHOICES} choices. "
            "Split the request.",
            param="prompt",
        )


def check_echo_size(request: Request, prompt_tokens: float) -> None:
    """Refuse a reply that would repeat too much, given that all prompts have at least `prompt_tokens`."""
    if not request.echo and request.prompt_logprobs is None:
        return
    if request.n * prompt_tokens * ((request.prompt_logprobs or 0) + 1) > MAX_ECHOED_ENTRIES:
        param, logprobs = ("echo", "logprobs") if request.echo else ("prompt_logprobs", "prompt_logprobs")
        raise RequestError(
            f"With `{param}`, `n` x the prompts' tokens x (`{logprobs}` + 1) may be at most "
            f"{MAX_ECHOED_ENTRIES:,}. Lower `n` or `{logprobs}`, or split the request.",
            param=param,
        )


def reply_limit(request: Request, prompt_length: int, max_model_len: int, clamps: bool) -> int:
    """How many tokens the reply may have."""
    room = max_model_len - prompt_length
    if clamps and (request.max_tokens or 0) > room:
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


def fill_sampling(request: Request, defaults: GenerationDefaults) -> Sampling:
    """The settings that all choices share. Each adds its own `choice` and `max_tokens`."""

    def setting(name: str, neutral: float) -> float:
        given: float | None = getattr(request, name)
        return defaults.sampling.get(name, neutral) if given is None else given

    top_p, top_k = setting("top_p", 1), max(int(setting("top_k", 0)), 0)
    if top_p == 0:  # The smallest set of tokens that there is.
        top_p, top_k = 1, 1
    ends = frozenset() if request.ignore_eos else defaults.end_token_ids
    return Sampling(
        min_tokens=request.min_tokens,
        temperature=setting("temperature", 1),
        top_p=top_p,
        top_k=top_k,
        min_p=setting("min_p", 0),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=setting("repetition_penalty", 1),
        logit_bias=request.logit_bias,
        # 53 bits survive a JSON parser that reads every number as a double.
        seed=secrets.randbits(53) if request.seed is None else request.seed,
        stop_token_ids=sorted(ends.union(request.stop_token_ids)),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
    )
