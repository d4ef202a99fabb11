"""Parses the request body of the Messages API, and converts it to a chat request."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from daybreak_core.chat.messages import Chat, Json, Message
from daybreak_core.errors import RequestError
from gateway.api.anthropic.blocks import InputMessage, TextBlock
from gateway.api.http.body import Body, UnsupportedOptions, text_or_list
from gateway.api.http.options import (
    Effort,
    GenerationBody,
    MaxTokens,
    Stops,
    function_tool,
    merge_assistant_messages,
    only_tool_types,
)
from gateway.api.http.unsupported import REMEDIES, UNSUPPORTED_IN_CHATS, other_names_of_options
from gateway.api.openai.response_format import FormatHolder, ResponseFormat
from gateway.requests.request import GenerationRequest

# Claude Code begins `system` with a block that has this prefix. The block differs in each request and would
# defeat prefix caching, so it is dropped.
BILLING_HEADER = "x-anthropic-billing-header:"


class CustomTool(Body):
    """Defines a tool that the model may call. `input_schema` is the JSON schema of its arguments."""

    unsupported: ClassVar[UnsupportedOptions] = {"defer_loading": (False,), "input_examples": ([],)}
    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("parameters", "inputSchema"), "input_schema")

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class MessageToolChoice(Body):
    """Says whether the model may or must call tools. With the type `tool`, it must call the tool `name`."""

    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    """Turns reasoning on or off, limits its tokens, and says whether the reply shows it.

    The type `adaptive` leaves the decision to the request's other options, or else to the model's default.
    """

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputConfig(FormatHolder):
    """Sets the reasoning effort, and the format for structured output."""

    effort: Effort = None
    format: ResponseFormat | None = None


class MessageBody(GenerationBody):
    """Holds a /v1/messages request, which asks for the assistant's next message.

    If the conversation ends with an assistant message, the model continues that message. A `max_tokens` that
    is absent, or too large for the context, stands for the rest of the context.
    """

    unsupported: ClassVar[UnsupportedOptions] = {
        **UNSUPPORTED_IN_CHATS,
        **dict.fromkeys(("container", "compaction", "thread"), ()),
        "mcp_servers": ([],),
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
    }
    remedies: ClassVar[dict[str, str]] = {
        **REMEDIES,
        "response_format": "Give `output_config.format`.",
        "stop": "Give `stop_sequences`.",
        "enable_thinking": "Give `thinking`.",
    }
    # This API requires `max_tokens`, so its clients send a large one whatever the model.
    clamp_max_tokens: ClassVar[bool] = True
    names: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "max_reasoning_tokens": "thinking.budget_tokens",
        "reasoning_effort": "output_config.effort",
    }
    other_names: ClassVar[dict[str, str]] = other_names_of_options(names)

    messages: list[InputMessage]
    system: Annotated[Sequence[str | TextBlock], text_or_list(TextBlock)] = ()
    max_tokens: MaxTokens = None
    stop_sequences: Stops = []
    tools: list[Annotated[CustomTool, only_tool_types("custom", None)]] = []
    tool_choice: MessageToolChoice = MessageToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # Anthropic's older name for `output_config.format`.
    chat_template_kwargs: Json = {}

    def to_request(self) -> GenerationRequest:
        asked = self.output_config.format or self.output_format
        if self.output_format not in (None, asked):
            raise RequestError(
                "`output_config.format` and `output_format` both set the reply's format. Give one.",
                param="output_format",
            )
        param = "output_config.format" if self.output_config.format else "output_format"
        return self._build_request(
            prompts=[self._chat()],
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            output_format=asked.to_format(param) if asked else None,
            max_reasoning_tokens=self.thinking.budget_tokens,
        )

    def _chat(self) -> Chat:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError(
                "`tool_choice` has a `name` exactly if its type is tool. Correct it.", param="tool_choice"
            )
        texts = (block if isinstance(block, str) else block.text for block in self.system)
        system = "\n\n".join(text for text in texts if not _is_billing_header(text))
        turns = merge_assistant_messages(message for turn in self.messages for message in turn.to_messages())
        if turns and turns[-1].tool_calls:
            raise RequestError("`messages` ends with a `tool_use`. Add its `tool_result`.", param="messages")
        return Chat(
            [Message("system", (system,)), *turns] if system and turns else turns,
            continue_final_message=bool(turns) and turns[-1].role == "assistant",
            tools=[function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=None if choice.name is None else [choice.name],
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.name is None,
            enable_reasoning={"enabled": True, "disabled": False}.get(self.thinking.type),
            reasoning_effort=self.output_config.effort,
            template_kwargs=self.chat_template_kwargs,
        )


def _is_billing_header(text: str) -> bool:
    return text.startswith(BILLING_HEADER) and "\n" not in text.rstrip()
