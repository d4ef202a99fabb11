"""Defines the JSON replies of the Messages API. A stream's events carry the same objects."""

from typing import Literal

from typing_extensions import TypedDict

from daybreak_core.chat.messages import Json
from gateway.api.openai.schemas import ErrorDetail

StopReason = Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]


class TextContent(TypedDict):
    """Holds text that the model wrote for the user."""

    type: Literal["text"]
    text: str


class ThinkingContent(TypedDict):
    """Holds the model's reasoning. `signature` is a placeholder, which is never verified."""

    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(TypedDict):
    """Describes one tool call of the model, with its arguments as an object."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


OutputContent = ThinkingContent | TextContent | ToolUseContent


class ThinkingTokens(TypedDict):
    """Counts the output tokens that were spent on reasoning."""

    thinking_tokens: int


class MessageUsage(TypedDict):
    """Counts the tokens of a request and its reply.

    The prompt's length is the sum of `input_tokens` and `cache_read_input_tokens`, which counts the tokens
    found in the prefix cache. `cache_creation_input_tokens` is always 0.
    """

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageFields(TypedDict):
    """Holds the fields of a message that are known before anything is generated."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    seed: int


class StopFields(TypedDict):
    """Says why a message ended and, if a stop sequence ended it, which one."""

    stop_reason: StopReason
    stop_sequence: str | None


class AnthropicMessage(MessageFields, StopFields):
    """Holds the JSON response to a /v1/messages request that is not streamed."""

    content: list[OutputContent]
    usage: MessageUsage


class TokenCount(TypedDict):
    """Gives the number of tokens in a request's prompt."""

    input_tokens: int


class AnthropicErrorReply(TypedDict):
    """Reports a failed request in Anthropic's format."""

    type: Literal["error"]
    error: ErrorDetail
