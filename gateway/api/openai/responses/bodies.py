"""Parses the request body of the Responses API, and converts its input items and tools to a chat."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from daybreak_core.chat.messages import Chat, ImagePart, Json, Message, ToolCall, ToolChoice
from daybreak_core.errors import RequestError
from gateway.api.http.body import Body, UnsupportedOptions, text_or_list, text_or_object, unsupported_error
from gateway.api.http.options import (
    Detail,
    Effort,
    GenerationBody,
    MaxTokens,
    Stops,
    function_tool,
    merge_assistant_messages,
    only_tool_types,
)
from gateway.api.http.unsupported import MEDIA_FIELDS, REMEDIES, UNSUPPORTED_IN_CHATS, other_names_of_options
from gateway.api.openai.response_format import FormatHolder, ResponseFormat
from gateway.requests.image_urls import image_part
from gateway.requests.limits import MAX_NAMESPACE_TEXT, MAX_TOOLS, invalid_field
from gateway.requests.request import GenerationRequest

STATELESS = "Responses are not kept: send the whole conversation as `input`, and set `store` to false."
_MEDIA_REMEDIES = dict.fromkeys(MEDIA_FIELDS, "Give each image as an `input_image` part.")


class InputText(Body):
    """Holds a text part of an input item."""

    unsupported: ClassVar[UnsupportedOptions] = MEDIA_FIELDS
    remedies: ClassVar[dict[str, str]] = _MEDIA_REMEDIES
    text_fields: ClassVar[tuple[str, ...]] = ("text", "refusal")

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""

    def to_part(self) -> str:
        return self.text or self.refusal


class InputImage(Body):
    """Holds an image part of an input item, as a data URL or an HTTP URL."""

    unsupported: ClassVar[UnsupportedOptions] = {"file_id": ()}
    remedies: ClassVar[dict[str, str]] = {"file_id": "Give `image_url`."}

    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"

    def to_part(self) -> ImagePart:
        return image_part(self.image_url, self.detail)


Part = Annotated[InputText | InputImage, Field(discriminator="type")]
Content = Annotated[Sequence[str | Part], text_or_list(Part)]


def _parts(content: Content) -> tuple[str | ImagePart, ...]:
    return tuple(part if isinstance(part, str) else part.to_part() for part in content)


class MessageItem(Body):
    """Holds one message of the conversation."""

    unsupported: ClassVar[UnsupportedOptions] = {
        **MEDIA_FIELDS,
        "partial": (False,),
        "prefix": (False,),
        "tool_calls": ([],),
    }
    remedies: ClassVar[dict[str, str]] = {
        **_MEDIA_REMEDIES,
        "tool_calls": "Give each call as a `function_call` item.",
    }
    text_fields: ClassVar[tuple[str, ...]] = ("content",)

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ()

    def to_message(self) -> Message:
        return Message(self.role, _parts(self.content))


class ReasoningItem(Body):
    """Holds the model's reasoning from an earlier response. `summary` is used if `content` is empty."""

    text_fields: ClassVar[tuple[str, ...]] = ("content",)
    text_is_optional: ClassVar[bool] = True

    type: Literal["reasoning"]
    content: list[InputText] = Field(default_factory=list)
    summary: list[InputText] = Field(default_factory=list)

    def to_message(self) -> Message:
        return Message("assistant", (), reasoning="".join(part.text for part in self.content or self.summary))


class CallItem(Body):
    """Describes a function call that the model made in an earlier response."""

    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("parameters", "args", "input"), "arguments")

    type: Literal["function_call"]
    call_id: str | None = None
    namespace: str | None = None
    name: str
    arguments: str = "{}"

    def to_message(self) -> Message:
        name = f"{self.namespace}.{self.name}" if self.namespace else self.name
        return Message("assistant", (), tool_calls=(ToolCall(name, self.arguments, self.call_id),))


class CallOutputItem(Body):
    """Holds the result of the function call `call_id`."""

    unsupported: ClassVar[UnsupportedOptions] = MEDIA_FIELDS
    remedies: ClassVar[dict[str, str]] = _MEDIA_REMEDIES
    text_fields: ClassVar[tuple[str, ...]] = ("output",)

    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content = ()

    def to_message(self) -> Message:
        return Message("tool", _parts(self.output), tool_call_id=self.call_id)


def _with_type(item: Any) -> Any:
    """Return a raw input item with a missing `type` set to "message".

    Raises RequestError for a reference to a stored item, which includes an item with an `id` but no `type` or
    `role`.
    """
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    if kind == "item_reference":
        raise unsupported_error(kind, STATELESS)
    return {**item, "type": kind}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionTool(Body):
    """Defines a function that the model may call. `parameters` is the JSON schema of its arguments."""

    unsupported: ClassVar[UnsupportedOptions] = {"defer_loading": (False,)}
    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("input_schema", "inputSchema"), "parameters")

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamespaceTool(Body):
    """Groups functions under a name. The model sees each function as NAMESPACE.NAME."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[FunctionTool]


Tool = Annotated[
    FunctionTool | NamespaceTool, Field(discriminator="type"), only_tool_types("function", "namespace")
]


def _check_function_count(tools: Any) -> Any:
    """Return the raw `tools` list, or raise ValueError if it defines more than MAX_TOOLS functions.

    Functions inside namespace tools count too. This check runs before pydantic validates each tool.
    """
    if isinstance(tools, list) and len(tools) <= MAX_TOOLS:
        members = (tool.get("tools") for tool in tools if isinstance(tool, dict))
        if sum(len(each) if isinstance(each, list) else 1 for each in members) > MAX_TOOLS:
            raise ValueError(
                f"It has too many functions. Give at most {MAX_TOOLS:,}, in all namespaces together"
            )
    return tools


class ResponseToolChoice(Body):
    """Says whether the model may or must call tools, and which.

    The type `function` needs `name`, and the type `allowed_tools` needs `tools`.
    """

    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = []

    def mode_and_names(self) -> tuple[ToolChoice, list[str] | None]:
        """Return the tool choice mode (auto, none or required) and the names of the tools that may be called.

        The names are None if the choice names no tools, so that the mode applies to all of them. Raises
        RequestError if the type is `function` and `name` is missing.
        """
        if self.type == "allowed_tools":
            return self.mode, [tool.name for tool in self.tools]
        if self.type != "function":
            return self.type, None
        if self.name is None:
            raise RequestError("`tool_choice` lacks its `name`. Give one.", param="tool_choice")
        return "required", [self.name]


class TextOptions(FormatHolder):
    """Sets the format of the response's text, for structured output."""

    unsupported: ClassVar[UnsupportedOptions] = {**FormatHolder.unsupported, "verbosity": ("medium",)}

    format: ResponseFormat = ResponseFormat(type="text")


class ReasoningOptions(Body):
    """Sets how much the model reasons before it answers."""

    effort: Effort = None


class ResponseBody(GenerationBody):
    """Asks for a response to a conversation. `store` is accepted, but nothing is stored."""

    unsupported: ClassVar[UnsupportedOptions] = {
        **UNSUPPORTED_IN_CHATS,
        **dict.fromkeys(("previous_response_id", "conversation", "moderation"), ()),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }
    remedies: ClassVar[dict[str, str]] = {
        **REMEDIES,
        **dict.fromkeys(("previous_response_id", "conversation", "background"), STATELESS),
        "messages": "Give `input`.",
        **dict.fromkeys(("max_tokens", "n_predict", "num_predict"), "Give `max_output_tokens`."),
        **dict.fromkeys(("reasoning_effort", "enable_thinking"), "Give `reasoning.effort`."),
        "response_format": "Give `text.format`.",
    }
    names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }
    other_names: ClassVar[dict[str, str]] = other_names_of_options(names)

    input: Annotated[Sequence[str | Item], text_or_list(Item)]
    instructions: str | None = None
    max_output_tokens: MaxTokens = None
    stop: Stops = []
    tools: Annotated[list[Tool], BeforeValidator(_check_function_count)] = []
    tool_choice: Annotated[ResponseToolChoice, text_or_object(ResponseToolChoice, "type", ToolChoice)] = (
        ResponseToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = {}
    include: list[str] = []
    store: bool = False

    def to_request(self) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported_error(
                "message.output_text.logprobs", "Ask /v1/chat/completions for `logprobs`."
            )
        instructions = [Message("system", (self.instructions,))] if self.instructions else []
        mode, names = self.tool_choice.mode_and_names()
        messages = (Message("user", (i,)) if isinstance(i, str) else i.to_message() for i in self.input)
        chat = Chat(
            instructions + merge_assistant_messages(messages),
            tools=list(self._functions()),
            tool_choice=mode,
            allowed_tools=names,
            parallel_tool_calls=self.parallel_tool_calls and self.tool_choice.type != "function",
            reasoning_effort=self.reasoning.effort,
            template_kwargs=self.chat_template_kwargs,
        )
        return self._build_request(
            prompts=[chat],
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            output_format=self.text.format.to_format("text.format"),
        )

    def _functions(self) -> Iterator[Json]:
        """Yield each of the request's functions as a tool definition in the chat completions format.

        A function inside a namespace tool is named NAMESPACE.NAME, and the namespace's description is put
        before its own. Raises RequestError if those repeated names and descriptions exceed MAX_NAMESPACE_TEXT
        characters in all.
        """
        namespaces = (tool for tool in self.tools if isinstance(tool, NamespaceTool))
        copied = sum((len(each.name) + len(each.description)) * len(each.tools) for each in namespaces)
        if copied > MAX_NAMESPACE_TEXT:
            raise invalid_field(
                "tools",
                "A namespace's `name` and `description` are repeated for each of its functions, and all "
                f"copies may have {MAX_NAMESPACE_TEXT:,} characters. Shorten them",
            )
        for tool in self.tools:
            if isinstance(tool, FunctionTool):
                yield function_tool(tool.name, tool.description, tool.parameters, tool.strict)
                continue
            for each in tool.tools:
                description = "\n".join(filter(None, (tool.description, each.description)))
                yield function_tool(f"{tool.name}.{each.name}", description, each.parameters, each.strict)
