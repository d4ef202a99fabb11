"""Defines the inputs that the client accepts, and converts them to gRPC requests."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from daybreak.errors import InvalidRequestError
from daybreak.v1 import inference_pb2 as pb

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Image:
    """Represents an image in a chat.

    `source` is a file's path, a file's bytes, or an HTTP or data URL. With `detail="low"` the image is scaled
    down, so that it takes fewer tokens.
    """

    source: str | os.PathLike[str] | bytes = field(repr=False)
    detail: Literal["auto", "high", "low"] = "auto"


@dataclass(frozen=True)
class ToolCall:
    """Describes a tool call that the model made.

    In a streamed `Delta`, a `ToolCall` holds only the next piece of the call whose number is `index`. Only
    the first piece of each call has `id` and `name`.
    """

    id: str
    name: str
    # A JSON object, as text.
    arguments: str
    index: int = 0


class Message(TypedDict):
    """Represents one message of a chat. `role` is "system", "developer", "user", "assistant" or "tool"."""

    role: str
    content: NotRequired[str | Sequence[str | Image] | None]
    name: NotRequired[str]
    # In a tool message, the id of the call that it answers.
    tool_call_id: NotRequired[str]
    # The rest belong to assistant messages. A call may also be a dict in OpenAI's format.
    tool_calls: NotRequired[Sequence[ToolCall | Json]]
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]


class OutputFormat(TypedDict, total=False):
    """Asks for structured output, such as JSON that matches a schema. Set exactly one key of this dict."""

    json_object: bool
    json_schema: Json
    regex: str
    choice: Sequence[str]
    grammar: str


class Options(TypedDict, total=False):
    """Lists the keyword arguments that the client's generation and tokenization methods accept.

    They are the fields of `GenerateRequest`, which inference.proto documents. A sampling parameter that is
    left out or None gets the model's default, or else the server's. Without `max_tokens`, a reply may fill
    the rest of the context.
    """

    model: str
    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float | None
    logit_bias: Mapping[int, float]
    seed: int | None
    n: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    priority: int
    report_progress: bool
    resumable: bool
    cache_salt: str
    output_format: OutputFormat | None
    add_special_tokens: bool
    # Each tool has `name`, and may have `description`, `parameters` and `strict`. OpenAI's format works too.
    tools: Sequence[Json]
    tool_choice: Literal["auto", "none", "required"]
    allowed_tools: Sequence[str]
    parallel_tool_calls: bool
    reasoning_effort: str | None
    max_reasoning_tokens: int | None
    chat_template_kwargs: Json
    continue_final_message: bool


def prompt_request(prompt: str | Sequence[int], options: Options) -> pb.GenerateRequest:
    """Build the request that continues a text or a list of token ids."""
    if isinstance(prompt, str):
        return _request(options, prompt=_text(prompt))
    return _request(options, prompt_token_ids=prompt)


def chat_request(
    messages: str | Sequence[Message], images: Sequence[Image], options: Options
) -> pb.GenerateRequest:
    """Build the gRPC request for a chat.

    A string in place of `messages` stands for one user message. `images` are inserted at the start of the
    last message.
    """
    turns = [Message(role="user", content=messages)] if isinstance(messages, str) else list(messages)
    if not turns:
        raise InvalidRequestError("`messages` is empty. Give at least one message.")
    for index, turn in enumerate(turns):
        if not any(key in turn for key in ("content", "tool_calls", "reasoning", "reasoning_content")):
            raise InvalidRequestError(f"`messages[{index}].content` is missing. Give it under that name.")
    turns[-1] = turns[-1] | {"content": [*images, *_parts(turns[-1])]}
    return _request(options, messages=list(map(_message, turns)))


def tokenize_request(
    prompt: str | Sequence[Message], add_generation_prompt: bool, options: Options
) -> pb.TokenizeRequest:
    """Build the request that tokenizes a text or a chat."""
    request = (
        prompt_request(prompt, options) if isinstance(prompt, str) else chat_request(prompt, (), options)
    )
    return pb.TokenizeRequest(request=request, add_generation_prompt=add_generation_prompt)


def detokenize_request(token_ids: Sequence[int], model: str) -> pb.DetokenizeRequest:
    try:
        return pb.DetokenizeRequest(model=model, token_ids=token_ids)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"`token_ids` or `model` is not valid: {error}.") from error


def _request(options: Options, **prompt: Any) -> pb.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if unknown := fields.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option `{min(unknown)}`. See daybreak.Options.")
    request = pb.GenerateRequest()
    # Fields are set one at a time, because protobuf's errors do not name the field.
    for name, value in (fields | prompt).items():
        try:
            converted = _CONVERTERS[name](value) if name in _CONVERTERS and value is not None else value
            request.MergeFrom(pb.GenerateRequest(**{name: converted}))
        except (TypeError, ValueError, AttributeError) as error:
            raise InvalidRequestError(f"`{name}` is not valid: {error}.") from error
    return request


def _message(message: Message) -> pb.ChatMessage:
    if extra := [key for key, value in message.items() if value and key not in Message.__annotations__]:
        raise InvalidRequestError(f"A message has `{extra[0]}`, which is unknown. See daybreak.Message.")
    return pb.ChatMessage(
        role=message["role"],
        parts=map(_part, _parts(message)),
        name=_text(message.get("name") or ""),
        tool_call_id=_text(message.get("tool_call_id") or ""),
        tool_calls=map(_call, message.get("tool_calls") or ()),
        reasoning=_text(message.get("reasoning") or message.get("reasoning_content") or ""),
    )


def _call(call: ToolCall | Json) -> pb.ToolCall:
    fields = vars(call) if isinstance(call, ToolCall) else {**call, **call.get("function", {})}
    arguments = fields.get("arguments") or "{}"
    return pb.ToolCall(
        id=_text(fields.get("id") or ""),
        name=_text(fields.get("name") or ""),
        arguments=_text(arguments) if isinstance(arguments, str) else _json(arguments),
    )


def _tool(tool: Json) -> pb.Tool:
    function = tool.get("function", tool)
    parameters = function.get("parameters")
    return pb.Tool(
        name=function.get("name") or "",
        description=_text(function.get("description") or ""),
        parameters="" if parameters is None else _json(parameters),
        strict=function.get("strict"),
    )


def _output_format(given: Json) -> pb.OutputFormat:
    if len(given) != 1:
        raise ValueError(f"it needs exactly one of {', '.join(OutputFormat.__annotations__)}")
    ((kind, value),) = given.items()
    if kind == "choice":
        return pb.OutputFormat(choice=pb.TextChoice(texts=_texts(value)))
    if kind == "json_schema" and not isinstance(value, str):
        value = _json(value)
    return pb.OutputFormat(**{kind: value})


def _parts(message: Message) -> Sequence[str | Image]:
    content = message.get("content")
    return [content] if isinstance(content, str) else content or []


def _part(part: str | Image) -> pb.ContentPart:
    if isinstance(part, str):
        return pb.ContentPart(text=_text(part))
    if not isinstance(part, Image):
        raise TypeError(f"A message's parts are strings and daybreak.Image, not {type(part).__name__}.")
    if isinstance(part.source, str) and re.match("https?://|data:", part.source):
        return pb.ContentPart(image=pb.Image(url=part.source, detail=part.detail))
    data = part.source if isinstance(part.source, bytes) else Path(part.source).read_bytes()
    return pb.ContentPart(image=pb.Image(data=data, detail=part.detail))


def _text(text: str) -> str:
    """Replace each lone surrogate with U+FFFD, since a protobuf string must be valid UTF-8."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _texts(texts: str | Sequence[str]) -> list[str]:
    return [_text(text) for text in ([texts] if isinstance(texts, str) else texts)]


def _json(value: object) -> str:
    return _text(json.dumps(value, ensure_ascii=False))


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "stop": _texts,
    "allowed_tools": _texts,
    "tools": lambda tools: list(map(_tool, tools)),
    "output_format": _output_format,
    "chat_template_kwargs": _json,
}
