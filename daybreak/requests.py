"""What a caller gives the client, and the request that it becomes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from daybreak.errors import InvalidRequestError
from daybreak.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Image:
    """The path of an image file, or its bytes. `detail` "low" makes it small."""

    source: str | os.PathLike[str] | bytes = field(repr=False)
    detail: Literal["auto", "high", "low"] = "auto"


class Message(TypedDict):
    role: str
    content: str | Sequence[str | Image] | None


class Options(TypedDict, total=False):
    """The fields of GenerateRequest. Unset sampling fields come from the model."""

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


def prompt_request(prompt: str | Sequence[int], options: Options) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return _request(options, prompt=_text(prompt))
    return _request(options, prompt_token_ids=prompt)


def chat_request(
    messages: str | Sequence[Message], images: Sequence[Image], options: Options
) -> pb.GenerateRequest:
    turns = [Message(role="user", content=messages)] if isinstance(messages, str) else list(messages)
    if not turns:
        raise InvalidRequestError("`messages` is empty. Give at least one message.")
    for turn in turns:
        if extra := [key for key, value in turn.items() if value and key not in Message.__annotations__]:
            raise InvalidRequestError(
                f"A message has `{extra[0]}`, which gRPC does not carry. Leave it out, or use REST."
            )
    turns[-1] = Message(role=turns[-1]["role"], content=[*images, *_parts(turns[-1])])
    return _request(
        options, messages=[pb.ChatMessage(role=m["role"], parts=map(_part, _parts(m))) for m in turns]
    )


def _request(options: Options, **prompt: Any) -> pb.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if unknown := fields.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option `{min(unknown)}`. See daybreak.Options.")
    if stop := options.get("stop"):
        fields["stop"] = [_text(text) for text in ([stop] if isinstance(stop, str) else stop)]
    request = pb.GenerateRequest()
    for name, value in (fields | prompt).items():  # One by one, since protobuf's errors name no field.
        try:
            request.MergeFrom(pb.GenerateRequest(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"`{name}` is not valid: {error}.") from error
    return request


def _parts(message: Message) -> Sequence[str | Image]:
    content = message["content"]
    return [content] if isinstance(content, str) else content or []


def _part(part: str | Image) -> pb.ContentPart:
    if isinstance(part, str):
        return pb.ContentPart(text=_text(part))
    if not isinstance(part, Image):
        raise TypeError(f"A message's parts are strings and daybreak.Image, not {type(part).__name__}.")
    data = part.source if isinstance(part.source, bytes) else Path(part.source).read_bytes()
    return pb.ContentPart(image=pb.Image(data=data, detail=part.detail))


def _text(text: str) -> str:
    """With U+FFFD for half a surrogate pair, which protobuf cannot carry."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
