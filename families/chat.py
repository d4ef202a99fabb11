"""A chat's messages, and the formats that turn them into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class ImagePart:
    data: bytes = field(repr=False)
    detail: str = "auto"


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | ImagePart, ...]
    name: str | None = None
    tool_call_id: str | None = None


class ChatFormat(Protocol):
    def encode(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> list[int]:
        """The prompt, with one image token for each image.

        Control tokens come from the format alone: their spellings in a message stay plain text.
        """
