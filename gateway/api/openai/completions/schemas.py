"""Defines the JSON replies of chat completions, completions, /tokenize and /detokenize."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

FinishReason = Literal["stop", "length", "tool_calls"]


class PromptTokensDetails(TypedDict):
    """Counts the prompt tokens that were found in the prefix cache."""

    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    """Counts the generated tokens that were spent on reasoning."""

    reasoning_tokens: int


class CompletionUsage(TypedDict):
    """Counts the tokens of a whole request. Generated tokens are summed over its choices."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class CommonFields(TypedDict):
    """Holds the fields, such as `id` and `model`, that whole replies and streamed chunks both have."""

    id: str
    created: int
    model: str
    # The name of the model's revision.
    system_fingerprint: str
    seed: int


class ChoiceFields(TypedDict):
    """Holds the fields that every choice has. `token_ids` is present only with `return_token_ids`."""

    index: int
    token_ids: NotRequired[list[int]]


# Chat completions.


class TopLogprob(TypedDict):
    """Gives a token's text, log-probability and bytes."""

    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TopLogprob):
    """Gives a generated token's log-probability, and the most likely tokens at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    """Lists the log-probabilities of a chat choice's tokens."""

    content: list[ChatTokenLogprob]


class FunctionCall(TypedDict):
    """Names a function that the model calls, with its arguments as JSON text."""

    name: str
    arguments: str


class ChatToolCall(TypedDict):
    """Describes one complete tool call of the model."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict):
    """Holds the model's message. `reasoning` and `reasoning_content` have the same text."""

    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatToolCall]]


class ChatChoice(ChoiceFields):
    """Holds one of the `n` outputs of a chat completion."""

    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(CommonFields):
    """Holds the JSON response to a /v1/chat/completions request that is not streamed."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


# Completions.


class CompletionLogprobs(TypedDict):
    """Gives log-probabilities as parallel lists. An echoed prompt's first token has none, and gets null."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ChoiceFields):
    """Holds one output of a completion. Each prompt has `n` consecutive choices."""

    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason


class Completion(CommonFields):
    """Holds the JSON response to a /v1/completions request that is not streamed."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


# Streams of either kind.


class FunctionCallChunk(TypedDict):
    """Holds the next piece of a function call's arguments. Only the first piece has `name`."""

    name: NotRequired[str]
    arguments: str


class ToolCallChunk(TypedDict):
    """Holds the next piece of the tool call at `index`. Only the first piece has `id` and `type`."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCallChunk


class MessageChunk(TypedDict, total=False):
    """Holds the `delta` of a streamed chat chunk: the role, or new text, reasoning or tool-call pieces."""

    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[ToolCallChunk]


class ChatChunkChoice(ChoiceFields):
    """Holds one entry of `choices` in a streamed chat completion chunk."""

    delta: MessageChunk
    logprobs: NotRequired[ChatLogprobs]
    finish_reason: str | None


class CompletionChunkChoice(ChoiceFields):
    """Holds one entry of `choices` in a streamed completion chunk."""

    text: str
    logprobs: NotRequired[CompletionLogprobs]
    finish_reason: str | None


ChunkChoice = ChatChunkChoice | CompletionChunkChoice


class StreamChunk(CommonFields):
    """Holds one chunk of a streamed completion or chat completion. It covers at most one choice."""

    object: str
    choices: list[ChunkChoice]


class UsageChunk(StreamChunk):
    """Holds a streamed chunk that also reports token usage.

    With `include_usage`, the stream ends with such a chunk, whose `choices` is empty.
    """

    usage: CompletionUsage


# The tokenizer routes.


class TokenizeReply(TypedDict):
    """Gives the token ids of a prompt or a chat, their number, and the model's context length."""

    count: int
    max_model_len: int
    tokens: list[int]


class DetokenizeReply(TypedDict):
    """Gives the text of a list of token ids."""

    prompt: str
