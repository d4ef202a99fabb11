"""The replies, for the OpenAPI document. They are built as plain dicts, which tests hold to these."""

from typing import Literal

from pydantic import BaseModel

from daybreak_core.chat.messages import Json


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


class AnthropicError(Error):
    type: Literal["error"]


class Health(BaseModel):
    status: Literal["alive", "ready"]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]


class Detokenized(BaseModel):
    prompt: str


class TokenCount(BaseModel):
    input_tokens: int


class Generated(BaseModel):
    id: str
    model: str
    seed: int


class CachedTokens(BaseModel):
    cached_tokens: int


class ReasoningTokens(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] = []


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(Generated):
    object: Literal["text_completion"]
    created: int
    system_fingerprint: str
    choices: list[CompletionChoice]
    usage: Usage


class Logprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class DrawnLogprob(Logprob):
    top_logprobs: list[Logprob]


class ChatLogprobs(BaseModel):
    content: list[DrawnLogprob]


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    created: int
    system_fingerprint: str
    choices: list[ChatChoice]
    usage: Usage


class OutputItem(BaseModel):
    id: str
    status: Literal["completed", "incomplete"]


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: list[Json]


class OutputMessage(OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(OutputItem):
    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]


class OutputCall(OutputItem, FunctionCall):
    type: Literal["function_call"]
    call_id: str
    namespace: str = ""


class InputTokens(CachedTokens):
    cache_write_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokens
    output_tokens_details: ReasoningTokens


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class Response(Generated):
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    error: None
    incomplete_details: IncompleteDetails | None
    output: list[OutputReasoning | OutputMessage | OutputCall]
    usage: ResponseUsage
    store: Literal[False]
    instructions: str | None
    max_output_tokens: int | None
    metadata: Json
    temperature: float | None
    top_p: float | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool


class TextContent(BaseModel):
    type: Literal["text"]
    text: str


class ThinkingContent(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingTokens(BaseModel):
    thinking_tokens: int


class MessageUsage(BaseModel):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Message(Generated):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[ThinkingContent | TextContent | ToolUseContent]
    stop_reason: Literal[
        "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
    ]
    stop_sequence: str | None
    usage: MessageUsage
