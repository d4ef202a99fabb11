"""Defines a chat, independent of any API, and the interface that turns a chat into prompt tokens."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

from daybreak_core.chat.parsers.formats import ReasoningFormat, ToolCallFormat

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Json = dict[str, Any]
# A callback that receives each text before it is tokenized. It raises an error if the prompt is too long or
# the request was cancelled.
TextCheck = Callable[[str], object]
ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class ImagePart:
    """Holds one image of a message, as the bytes of an image file."""

    data: bytes = field(repr=False)
    detail: str = "auto"
    # For an image given by URL. `data` is empty until the gateway has fetched it.
    url: str = ""


@dataclass(frozen=True)
class ToolCall:
    """Holds one tool call that an assistant message makes."""

    name: str
    # Should be a JSON object, but models also write invalid JSON, which clients then send back.
    arguments: str
    id: str | None = None

    def parsed_arguments(self) -> Json | None:
        """Return the arguments as a dict, or None if they are not a JSON object. Blank arguments give {}."""
        try:
            value = json.loads(self.arguments) if self.arguments.strip() else {}
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Message:
    """Holds one message of a chat. `parts` is its content: texts and images, in order."""

    role: str
    parts: tuple[str | ImagePart, ...]
    name: str | None = None
    # In a tool message: the id of the call that it answers.
    tool_call_id: str | None = None
    # These two are set only in an assistant message.
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""

    def texts(self) -> Iterator[str]:
        """Yield the message's texts: its content, its tool calls, its reasoning and its name."""
        yield from (part for part in self.parts if isinstance(part, str))
        yield from (text for call in self.tool_calls for text in (call.name, call.arguments))
        yield from (self.reasoning, self.name or "")


@dataclass(frozen=True)
class Chat:
    """Holds a chat request's messages and tools, with the options that control how they are rendered."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    _: KW_ONLY
    # If set, the last message is the assistant's, and the model continues its text.
    continue_final_message: bool = False
    # Tool definitions, in the format of OpenAI's Chat Completions API.
    tools: Sequence[Json] = ()
    tool_choice: ToolChoice = "auto"
    # The names of the tools that may be called. None allows every tool.
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    # None leaves the decision to `reasoning_effort`, and then to the model's default.
    enable_reasoning: bool | None = None
    reasoning_effort: str | None = None
    template_kwargs: Json = field(default_factory=dict)
    # A JSON schema, or "json_object" for any object. A chat format may describe it in the prompt.
    response_format: Json | Literal["json_object"] | None = None
    # When the request was first received, in Unix seconds. A template's `strftime_now` shows it, in UTC.
    created: int = field(default_factory=lambda: int(time.time()), compare=False)

    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class EncodedChat:
    """Holds a rendered chat prompt: its token ids, with one placeholder token per image, and its images."""

    # Each image is still a single placeholder token here.
    token_ids: list[int]
    # The images in the order of their placeholders, since a chat format may reorder messages.
    images: list[ImagePart]


class ChatFormat(Protocol):
    """Renders chats into one model's prompt tokens, and names the model's tool-call and reasoning formats."""

    # How the model marks tool calls and reasoning in its output. None if unknown.
    tool_call_format: ToolCallFormat | None
    reasoning_format: ReasoningFormat | None

    def encode(self, chat: Chat, check_text: TextCheck | None = None) -> EncodedChat:
        """Render a chat into a prompt and tokenize the prompt.

        A special-token string inside a message is tokenized as plain text, so a client cannot inject special
        tokens. The exception is that a chat template keeps reasoning tags, such as `<think>`, in an
        assistant's text. `check_text` is called with each text before it is tokenized, and may raise to
        reject the request.
        """

    def wrap_image_tokens(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        """Return one image's `token_ids`, surrounded by any image start and end tokens that the model needs.

        `size` is the image's width and height, which some formats write into the prompt.
        """
