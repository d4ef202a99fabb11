"""Defines `GenerationBody`, the request fields that all REST APIs share, and helpers to convert chats."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, create_model

from daybreak_core.chat.messages import REASONING_EFFORTS, Json, Message
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import PARAMETERS
from gateway.api.http.body import Body, UnsupportedOptions, documented_as
from gateway.api.http.unsupported import (
    OPTIONS_OF_OTHER_APIS,
    REMEDIES,
    UNSUPPORTED_IN_GENERATION,
    other_names_of_options,
)
from gateway.errors import quoted
from gateway.requests.embedded_json import read_embedded_json
from gateway.requests.json_limits import JsonReader
from gateway.requests.request import MAX_TIMEOUT_SECONDS, GenerationRequest, check_range

MAX_SESSION_LENGTH = 1024
_TOKEN_ID = re.compile("-?[0-9]{1,18}")
Stops = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
]
Effort = Annotated[str | None, documented_as(Literal[*REASONING_EFFORTS])]
Detail = Annotated[str, documented_as(Literal["auto", "high", "original", "low"])]


def described_as(parameter: str) -> Any:
    """Return a pydantic `Field` whose OpenAPI description is that of the sampling parameter `parameter`."""
    return Field(description=PARAMETERS[parameter].description)


MaxTokens = Annotated[int | None, described_as("max_tokens")]
# The sampling parameters that are a plain JSON value of the same name in every API. The bodies declare the
# others: each API names the first three in its own way, and JSON has no integer keys or sets.
_COMMON_PARAMETERS = tuple(
    name
    for name in PARAMETERS
    if name not in ("max_tokens", "logprobs", "prompt_logprobs", "logit_bias", "stop_token_ids")
)


def _sampling_field(name: str) -> Any:
    """Return the (type, default) pair that declares the sampling parameter `name` to `create_model`."""
    parameter = PARAMETERS[name]
    default = None if parameter.model_sets_default else parameter.request_default
    kind = parameter.type | None if default is None else parameter.type
    return Annotated[kind, described_as(name)], default


if TYPE_CHECKING:  # A type checker cannot follow a base class that is created at run time.
    SamplingFields = Body
else:
    SamplingFields = create_model(
        "SamplingFields", __base__=Body, **{name: _sampling_field(name) for name in _COMMON_PARAMETERS}
    )


class GenerationBody(SamplingFields):
    """Holds the options that every REST generation route accepts. Each API's request body extends it."""

    # Maps a request's field to this API's name for it, where the two differ. Errors use the API's name.
    names: ClassVar[dict[str, str]] = {}
    # Whether a `max_tokens` that exceeds the context is lowered to fit, instead of being rejected.
    clamp_max_tokens: ClassVar[bool] = False
    remedies: ClassVar[dict[str, str]] = REMEDIES
    other_names: ClassVar[dict[str, str]] = other_names_of_options(names)

    model: str | None = None
    do_sample: bool = True
    logit_bias: Annotated[dict[str, float], described_as("logit_bias")] = {}
    stop_token_ids: Annotated[list[int], described_as("stop_token_ids")] = []
    ignore_eos: bool = False
    priority: int = 0
    stream: bool = False
    timeout: float | None = None
    prompt_cache_key: str | None = None
    cache_salt: str = ""
    # Some applications send a numeric user id, which is converted to a string.
    user: Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)] = ""
    metadata: Json = {}

    @property
    def session(self) -> str:
        """Return the session id, with which routing tries to keep related requests on one worker.

        The id is `prompt_cache_key`, or else `user`, or else `metadata.user_id`. It is cut to
        MAX_SESSION_LENGTH characters, and is "" if none is set.
        """
        user_id = self.metadata.get("user_id")
        session = self.prompt_cache_key or self.user or (user_id if isinstance(user_id, str | int) else "")
        return str(session)[:MAX_SESSION_LENGTH]

    @classmethod
    def unsupported_options(cls) -> UnsupportedOptions:
        """Return the option names that this API rejects, each mapped to the no-op values that it accepts.

        The result combines `cls.unsupported` with the known options of other servers and APIs, and leaves out
        any name that this class has a field for.
        """
        known = {**UNSUPPORTED_IN_GENERATION, **OPTIONS_OF_OTHER_APIS, **cls.unsupported}
        return {name: neutral for name, neutral in known.items() if name not in cls.model_fields}

    def sampling_values(self) -> dict[str, Any]:
        """Return the sampling parameters that all REST APIs share, such as temperature, by name.

        The values are as the client gave them. None stands for one that the gateway fills in later, such as a
        model's default. `logit_bias` and `stop_token_ids` are not included.
        """
        return {name: getattr(self, name) for name in _COMMON_PARAMETERS}

    @abstractmethod
    def to_request(self) -> GenerationRequest:
        """Convert the body to the request that the gateway runs.

        Raises RequestError if fields conflict or cannot be read. Most value ranges are checked later.
        """

    def _build_request(self, **api_fields: Any) -> GenerationRequest:
        """Build a `GenerationRequest` from the options that all REST APIs share, plus `api_fields`.

        `api_fields` are the fields that each API converts in its own way, such as `prompts`.
        `do_sample=False` sets the temperature to 0. A schema that was sent as text is parsed. Raises
        RequestError for an invalid `logit_bias` key, `timeout` or schema.
        """
        for key in self.logit_bias:
            if not _TOKEN_ID.fullmatch(key):
                raise RequestError(
                    f"`logit_bias` has the key {quoted(key)}. Give token ids.", param="logit_bias"
                )
        check_range("timeout", self.timeout, 0.001, MAX_TIMEOUT_SECONDS)
        sampling = self.sampling_values()
        if not self.do_sample:
            sampling["temperature"] = 0
        request = GenerationRequest(
            model=self.model,
            **sampling,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **api_fields,
        )
        return read_embedded_json(request, JsonReader())


def only_tool_types(*kinds: str | None) -> BeforeValidator:
    """Return a pydantic annotation that rejects a tool whose `type` is not one of `kinds`.

    None among `kinds` allows a tool that has no `type`. The error message advises the client to use the type
    `kinds[0]`.
    """

    def check(tool: object) -> object:
        if isinstance(tool, dict) and tool.get("type") not in kinds:
            raise ValueError(
                f"Daybreak has no tools of the type {quoted(tool.get('type'))}. Turn it off in the client, "
                f"or give it as a tool of the type {kinds[0]}"
            )
        return tool

    return BeforeValidator(check)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Return a tool definition in the chat completions format, which the gateway uses for every API."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: each for key, each in function.items() if each is not None}}


def merge_assistant_messages(messages: Iterable[Message]) -> list[Message]:
    """Return `messages` with each run of consecutive assistant messages merged into one turn.

    The turn has the run's reasoning, content parts and tool calls, but no `name`.
    """
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            parts = tuple(part for message in run for part in message.parts)
            calls = tuple(call for message in run for call in message.tool_calls)
            run = [Message(role, parts, tool_calls=calls, reasoning="".join(each.reasoning for each in run))]
        turns += run
    return turns
