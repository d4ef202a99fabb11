"""A chat, and the formats that turn one into tokens."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

from daybreak_core.chat.parsers.formats import CallFormat, ThinkingFormat

ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Json = dict[str, Any]
# Called with each text before it is tokenized. It raises if the prompt is too long, or no longer wanted.
TextCheck = Callable[[str], object]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class ImagePart:
    data: bytes = field(repr=False)
    detail: str = "auto"
    # Where the gateway fetches `data`, which is empty until then.
    url: str = ""


@dataclass(frozen=True)
class ToolCall:
    name: str
    # Meant to be a JSON object. Models also write broken ones, which clients then send back.
    arguments: str
    id: str | None = None

    def parsed_arguments(self) -> Json | None:
        try:
            value = json.loads(self.arguments) if self.arguments.strip() else {}
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | ImagePart, ...]
    name: str | None = None
    # Of a tool's result: the call that it answers.
    tool_call_id: str | None = None
    # Of an assistant's turn.
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""

    def texts(self) -> Iterator[str]:
        yield from (part for part in self.parts if isinstance(part, str))
        yield from (text for call in self.tool_calls for text in (call.name, call.arguments))
        yield from (self.reasoning, self.name or "")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool = True
    _: KW_ONLY
    # The last message is the assistant's, and the reply goes on from its text.
    continue_final_message: bool = False
    # In OpenAI's shape.
    tools: Sequence[Json] = ()
    tool_choice: ToolChoice = "auto"
    # The names that may be called. None allows every tool.
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    # None leaves it to `effort`, and then to the model.
    thinking: bool | None = None
    effort: str | None = None
    template_kwargs: Json = field(default_factory=dict)
    # A JSON schema, or "json_object" for any object. A format may tell the model of it.
    response_format: Json | Literal["json_object"] | None = None
    # When the request was first received, in Unix seconds. A template's `strftime_now` shows it, in UTC.
    created: int = field(default_factory=lambda: int(time.time()), compare=False)

    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class EncodedChat:
    # With one image token for each image.
    token_ids: list[int]
    # In the order of those tokens, since a format may move messages.
    images: list[ImagePart]


class ChatFormat(Protocol):
    # How the model's replies mark these, if that is known.
    calls: CallFormat | None
    thinking: ThinkingFormat | None

    def encode(self, chat: Chat, check_text: TextCheck | None = None) -> EncodedChat:
        """Control tokens come from the format alone: their spellings in a chat stay plain text."""

    def frame_image(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        """An image's tokens, with whatever the format says of an image of this width and height."""
