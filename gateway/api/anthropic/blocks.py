"""The messages of a request, and their blocks of content."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from daybreak_core.chat.messages import ImagePart, Json, Message, ToolCall
from gateway.api.http.body import Body, Unbuilt, text_or_list
from gateway.api.http.options import MEDIA_FIELDS
from gateway.requests.image_urls import image_part

_MEDIA_REMEDIES = dict.fromkeys(MEDIA_FIELDS, "Put each image in `content`, as an `image` block.")


class TextBlock(Body):
    unbuilt: ClassVar[Unbuilt] = MEDIA_FIELDS
    remedies: ClassVar[dict[str, str]] = _MEDIA_REMEDIES
    text_fields: ClassVar[tuple[str, ...]] = ("text",)

    type: Literal["text"]
    text: str = ""

    def to_part(self) -> str:
        return self.text


class Base64Source(Body):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def to_part(self) -> ImagePart:
        return image_part(self.source.url, "auto")


class TextSource(Body):
    type: Literal["text"]
    data: str


class DocumentBlock(Body):
    """Of plain text."""

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def to_part(self) -> str:
        return "\n\n".join(filter(None, (self.title, self.context, self.source.data)))


Shown = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]


class ThinkingBlock(Body):
    """Its signature is not checked. A redacted one has nothing that the model could read."""

    text_fields: ClassVar[tuple[str, ...]] = ("thinking",)
    text_is_optional: ClassVar[bool] = True

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def to_message(self, role: str) -> Message:
        return Message(role, (), reasoning=self.thinking)


class ToolUseBlock(Body):
    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("arguments", "args", "parameters"), "input")

    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: Json = Field(default_factory=dict)

    def to_message(self, role: str) -> Message:
        call = ToolCall(self.name, json.dumps(self.input, ensure_ascii=False), self.id)
        return Message(role, (), tool_calls=(call,))


class ToolResultBlock(Body):
    unbuilt: ClassVar[Unbuilt] = MEDIA_FIELDS
    remedies: ClassVar[dict[str, str]] = _MEDIA_REMEDIES
    text_fields: ClassVar[tuple[str, ...]] = ("content",)
    text_is_optional: ClassVar[bool] = True

    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Annotated[Sequence[str | Shown], text_or_list(Shown)] = ()
    is_error: bool = False

    def to_message(self, role: str) -> Message:
        parts = _on_lines([each if isinstance(each, str) else each.to_part() for each in self.content])
        return Message("tool", ("Error: ", *parts) if self.is_error else parts, tool_call_id=self.tool_use_id)


Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class Turn(Body):
    unbuilt: ClassVar[Unbuilt] = {**MEDIA_FIELDS, "tool_calls": ([],)}
    remedies: ClassVar[dict[str, str]] = {
        **_MEDIA_REMEDIES,
        "tool_calls": "Give each call as a `tool_use` block.",
    }
    text_fields: ClassVar[tuple[str, ...]] = ("content",)

    role: Literal["user", "assistant", "system"]
    content: Annotated[Sequence[str | Block], text_or_list(Block)] = ()

    def to_messages(self) -> Iterator[Message]:
        """Neighbouring texts and images are one message, and any other block is its own."""
        parts: list[str | ImagePart] = []
        for block in self.content:
            if isinstance(block, str | TextBlock | ImageBlock | DocumentBlock):
                parts.append(block if isinstance(block, str) else block.to_part())
                continue
            if parts:
                yield Message(self.role, _on_lines(parts))
                parts = []
            yield block.to_message(self.role)
        if parts or not self.content:
            yield Message(self.role, _on_lines(parts))


def _on_lines(parts: list[str | ImagePart]) -> tuple[str | ImagePart, ...]:
    """In this API a block is a unit, so neighbouring texts must not run together."""
    return tuple(
        f"\n{part}" if isinstance(before, str) and isinstance(part, str) else part
        for before, part in zip([None, *parts], parts, strict=False)
    )
