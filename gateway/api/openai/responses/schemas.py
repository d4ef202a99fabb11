"""Defines the JSON reply of the Responses API. A stream's events carry the same objects."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from daybreak_core.chat.messages import Json


class OutputText(TypedDict):
    """Holds the text of a message. `annotations` and `logprobs` are always empty."""

    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: list[Json]


class ReasoningText(TypedDict):
    """Holds the text of the model's reasoning."""

    type: Literal["reasoning_text"]
    text: str


class ItemFields(TypedDict):
    """Holds the fields that every output item has."""

    id: str
    status: Literal["completed", "incomplete"]


class OutputMessage(ItemFields):
    """Holds text that the model wrote for the user."""

    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(ItemFields):
    """Holds the model's reasoning. `summary` is always empty."""

    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]


class FunctionName(TypedDict):
    """Names a function, and its namespace if it is in one."""

    namespace: NotRequired[str]
    name: str


class OutputCall(ItemFields, FunctionName):
    """Describes one function call of the model, with its arguments as JSON text."""

    type: Literal["function_call"]
    call_id: str
    arguments: str


OutputItem = OutputReasoning | OutputMessage | OutputCall


class InputTokensDetails(TypedDict):
    """Counts the input tokens that were found in the prefix cache. `cache_write_tokens` is always 0."""

    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    """Counts the output tokens that were spent on reasoning."""

    reasoning_tokens: int


class ResponseUsage(TypedDict):
    """Counts the tokens of a request and its response."""

    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    """Says why a response ended before the model had finished."""

    reason: Literal["max_output_tokens"]


class ResponseObject(TypedDict):
    """Holds a finished /v1/responses response. Fields such as `instructions` and `tools` echo the request."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    seed: int
    status: Literal["completed", "incomplete"]
    error: None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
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
