"""Parses the messages, tools and template options of a chat, for chat completions and /tokenize."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import field_validator

from daybreak_core.chat.messages import ROLES, Chat, ImagePart, Json, Message, ToolCall, ToolChoice
from daybreak_core.errors import RequestError
from gateway.api.http.body import (
    Body,
    UnsupportedOptions,
    documented_as,
    text_or_list,
    text_or_object,
    validated_as,
)
from gateway.api.http.options import Detail, Effort, only_tool_types
from gateway.api.http.unsupported import MEDIA_FIELDS
from gateway.errors import quoted
from gateway.requests.image_urls import image_part
from gateway.requests.limits import check_size


class ImageUrl(Body):
    """Gives an image as a data URL or an HTTP URL."""

    url: str
    detail: Detail = "auto"


class ContentPart(Body):
    """Holds one part of a message's content: a text or an image."""

    unsupported: ClassVar[UnsupportedOptions] = {
        name: none for name, none in MEDIA_FIELDS.items() if name != "image_url"
    }
    remedies: ClassVar[dict[str, str]] = dict.fromkeys(unsupported, "Give each image as an `image_url` part.")
    text_fields: ClassVar[tuple[str, ...]] = ("text", "refusal")

    type: Annotated[str, documented_as(Literal["text", "refusal", "image_url"])] = "text"
    text: str = ""
    refusal: str = ""
    image_url: Annotated[ImageUrl | None, text_or_object(ImageUrl, "url")] = None

    @classmethod
    def lacks_text(cls, values: dict[str, Any]) -> bool:
        """Return whether the raw content part `values` is a text part whose text is missing or misplaced.

        Returns False for an image, and for a part of an unknown type, which `to_parts` rejects later.
        """
        is_text = values.get("image_url") is None and values.get("type") in (None, "text", "refusal")
        return is_text and super().lacks_text(values)

    def to_parts(self) -> tuple[str | ImagePart, ...]:
        """Return the part's text or its image, or both if it has both."""
        text = self.text or self.refusal
        if self.image_url is not None:
            image = image_part(self.image_url.url, self.image_url.detail)
            return (text, image) if text else (image,)
        if self.type in ("text", "refusal"):
            return (text,)
        raise RequestError(
            f"A content part of type {quoted(self.type)} cannot be read. Send `text` or `image_url`.",
            param="messages",
        )


class CalledFunction(Body):
    """Names the function of an earlier tool call, with its arguments as JSON text or as an object."""

    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("parameters", "args", "input"), "arguments")

    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before", json_schema_input_type=str | Json)
    @classmethod
    def _object_as_text(cls, value: object) -> object:
        check_size("arguments", value)
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


class CalledTool(Body):
    """Describes a tool call that the assistant made earlier in the chat."""

    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("arguments", "args"), "function.arguments")

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    """Holds one message of a chat."""

    unsupported: ClassVar[UnsupportedOptions] = {
        **MEDIA_FIELDS,
        "function_call": (),
        "audio": (),
        "tools": ([],),
    }
    remedies: ClassVar[dict[str, str]] = dict.fromkeys(
        MEDIA_FIELDS, "Put each image in `content`, as an `image_url` part."
    )
    text_fields: ClassVar[tuple[str, ...]] = (
        "content",
        "tool_calls",
        "reasoning",
        "reasoning_content",
        "refusal",
    )

    role: Annotated[str, documented_as(Literal[*ROLES])]
    content: Annotated[Sequence[str | ContentPart], text_or_list(ContentPart)] = ()
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[CalledTool] | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    # Moonshot's and DeepSeek's names for `continue_final_message`.
    partial: bool = False
    prefix: bool = False

    def to_message(self) -> Message:
        parts: list[str | ImagePart] = []
        for part in self.content:
            parts += (part,) if isinstance(part, str) else part.to_parts()
        if self.refusal and self.refusal not in parts:
            parts.append(self.refusal)
        calls = self.tool_calls or ()
        return Message(
            self.role,
            tuple(parts),
            self.name,
            self.tool_call_id,
            tuple(ToolCall(call.function.name, call.function.arguments, call.id) for call in calls),
            self.reasoning_content or self.reasoning,
        )


class Function(Body):
    """Defines a function that the model may call. `parameters` is the JSON schema of its arguments."""

    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("input_schema", "inputSchema"), "parameters")

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    """Defines a tool that the model may call. Only functions are supported."""

    other_names: ClassVar[dict[str, str]] = dict.fromkeys(
        ("parameters", "input_schema", "inputSchema"), "function.parameters"
    )

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    """Limits the model to some of the request's tools. With the mode `required`, it must call one."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]


class ChatToolChoice(Body):
    """Says whether the model may or must call tools, and which.

    The type `function` needs the field `function`, and the type `allowed_tools` needs `allowed_tools`.
    """

    type: Literal["auto", "none", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def mode_and_names(self) -> tuple[ToolChoice, list[str] | None]:
        """Return the tool choice mode (auto, none or required) and the names of the tools that may be called.

        The names are None if the choice names no tools, so that the mode applies to all of them. Raises
        RequestError if the field that `type` needs is missing.
        """
        match self.type, self.function, self.allowed_tools:
            case "auto" | "none" | "required" as mode, _, _:
                return mode, None
            case "function", Function(name=name), _:
                return "required", [name]
            case "allowed_tools", _, AllowedTools(mode=mode, tools=tools):
                return mode, [tool.function.name for tool in tools]
        raise RequestError(f"`tool_choice` lacks its `{self.type}`. Give one.", param="tool_choice")


class ChatFields(Body):
    """Holds the fields other than `messages` that affect how a chat is rendered into a prompt."""

    # The tools stay as raw JSON, because the order of their keys shows in the prompt.
    tools: list[Annotated[Json, validated_as(Tool), only_tool_types("function", None)]] = []
    tool_choice: Annotated[ChatToolChoice, text_or_object(ChatToolChoice, "type", ToolChoice)] = (
        ChatToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    reasoning_effort: Effort = None
    enable_thinking: bool | None = None
    think: bool | None = None  # Ollama's name for `enable_thinking`.
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def _chat(self, messages: list[ChatMessage]) -> Chat:
        mode, names = self.tool_choice.mode_and_names()
        # Only the last message's flag counts. Clients leave it set on earlier messages, which are complete.
        is_continued = bool(messages) and (messages[-1].partial or messages[-1].prefix)
        return Chat(
            [message.to_message() for message in messages],
            self.add_generation_prompt,
            continue_final_message=self.continue_final_message or is_continued,
            tools=self.tools,
            tool_choice=mode,
            allowed_tools=names,
            parallel_tool_calls=self.parallel_tool_calls and self.tool_choice.type != "function",
            enable_reasoning=self.think if self.enable_thinking is None else self.enable_thinking,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
        )
