"""Parses the messages of a Messages API request, and converts their content blocks to chat messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from daybreak_core.chat.messages import ImagePart, Json, Message, ToolCall
from gateway.api.http.body import Body, UnsupportedOptions, text_or_list
from gateway.api.http.unsupported import MEDIA_FIELDS
from gateway.requests.image_urls import image_part

_MEDIA_REMEDIES = dict.fromkeys(MEDIA_FIELDS, "Put each image in `content`, as an `image` block.")


class TextBlock(Body):
    """Holds a block of text."""

    unsupported: ClassVar[UnsupportedOptions] = MEDIA_FIELDS
    remedies: ClassVar[dict[str, str]] = _MEDIA_REMEDIES
    text_fields: ClassVar[tuple[str, ...]] = ("text",)

    type: Literal["text"]
    text: str = ""

    def to_part(self) -> str:
        return self.text


class Base64Source(Body):
    """Gives an image as its file's bytes in base64. The format is read from the bytes."""

    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    """Gives an image by its URL."""

    type: Literal["url"]
    url: str


class ImageBlock(Body):
    """Holds an image."""

    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def to_part(self) -> ImagePart:
        return image_part(self.source.url, "auto")


class TextSource(Body):
    """Gives a document's content as plain text."""

    type: Literal["text"]
    data: str


class DocumentBlock(Body):
    """Holds a plain-text document. The model sees any title and context as paragraphs before the text."""

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def to_part(self) -> str:
        return "\n\n".join(filter(None, (self.title, self.context, self.source.data)))


PartBlock = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]


class ThinkingBlock(Body):
    """Holds the model's reasoning from an earlier reply.

    The signature is not verified. A `redacted_thinking` block has no readable text, so it adds nothing.
    """

    text_fields: ClassVar[tuple[str, ...]] = ("thinking",)
    text_is_optional: ClassVar[bool] = True

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def to_message(self, role: str) -> Message:
        return Message(role, (), reasoning=self.thinking)


class ToolUseBlock(Body):
    """Describes a tool call that the model made in an earlier reply."""

    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("arguments", "args", "parameters"), "input")

    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: Json = Field(default_factory=dict)

    def to_message(self, role: str) -> Message:
        call = ToolCall(self.name, json.dumps(self.input, ensure_ascii=False), self.id)
        return Message(role, (), tool_calls=(call,))


class ToolResultBlock(Body):
    """Holds the result of an earlier tool call. With `is_error`, the model sees "Error: " before it."""

    unsupported: ClassVar[UnsupportedOptions] = MEDIA_FIELDS
    remedies: ClassVar[dict[str, str]] = _MEDIA_REMEDIES
    text_fields: ClassVar[tuple[str, ...]] = ("content",)
    text_is_optional: ClassVar[bool] = True

    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Annotated[Sequence[str | PartBlock], text_or_list(PartBlock)] = ()
    is_error: bool = False

    def to_message(self, role: str) -> Message:
        parts = _separate_texts([each if isinstance(each, str) else each.to_part() for each in self.content])
        return Message("tool", ("Error: ", *parts) if self.is_error else parts, tool_call_id=self.tool_use_id)


ContentBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class InputMessage(Body):
    """Holds one message of the conversation, whose content is a string or a list of blocks."""

    unsupported: ClassVar[UnsupportedOptions] = {**MEDIA_FIELDS, "tool_calls": ([],)}
    remedies: ClassVar[dict[str, str]] = {
        **_MEDIA_REMEDIES,
        "tool_calls": "Give each call as a `tool_use` block.",
    }
    text_fields: ClassVar[tuple[str, ...]] = ("content",)

    role: Literal["user", "assistant", "system"]
    content: Annotated[Sequence[str | ContentBlock], text_or_list(ContentBlock)] = ()

    def to_messages(self) -> Iterator[Message]:
        """Convert this Anthropic message to one or more of the gateway's chat messages.

        Consecutive text, image and document blocks become one message. Every other block, such as a tool call
        or a tool result, becomes a message of its own.
        """
        parts: list[str | ImagePart] = []
        for block in self.content:
            if isinstance(block, str | TextBlock | ImageBlock | DocumentBlock):
                parts.append(block if isinstance(block, str) else block.to_part())
                continue
            if parts:
                yield Message(self.role, _separate_texts(parts))
                parts = []
            yield block.to_message(self.role)
        if parts or not self.content:
            yield Message(self.role, _separate_texts(parts))


def _separate_texts(parts: list[str | ImagePart]) -> tuple[str | ImagePart, ...]:
    """Put a line break between consecutive texts, since this API treats each block as a separate unit."""
    return tuple(
        f"\n{part}" if isinstance(before, str) and isinstance(part, str) else part
        for before, part in zip([None, *parts], parts, strict=False)
    )
