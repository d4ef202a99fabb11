"""Defines the results that the client returns, and builds them from gRPC responses."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from daybreak.requests import Message, ToolCall
from daybreak.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class TokenLogprobs:
    """Holds one token's log-probability, and those of the most likely tokens at its position."""

    token_id: int
    logprob: float
    # Log-probabilities by token id, most likely first.
    top: dict[int, float]


@dataclass(frozen=True)
class Usage:
    """Counts the tokens of a whole request.

    `completion_tokens` is summed over the choices and includes `reasoning_tokens`. `cached_tokens` is the
    number of prompt tokens that were found in the prefix cache.
    """

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Model:
    """Describes a served model. `max_model_len` is its context length, for prompt and reply together."""

    name: str
    max_model_len: int


@dataclass(frozen=True)
class Progress:
    """Reports how many of the prompt's tokens have been prefilled so far."""

    computed_tokens: int
    prompt_tokens: int


@dataclass(frozen=True)
class Choice:
    """Holds one of a request's `n` outputs."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    # One entry for each prompt token after the first, if `prompt_logprobs` was requested.
    prompt_logprobs: list[TokenLogprobs]
    # "stop", "length" or "tool_calls". In a stream, only a choice's last delta has it.
    finish_reason: str | None
    _: KW_ONLY
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # The stop string that ended the choice, if one did.
    stop_string: str | None = None

    @property
    def message(self) -> Message:
        """Return this choice as an assistant message, to append to the chat for the next turn."""
        return Message(
            role="assistant", content=self.text, reasoning=self.reasoning, tool_calls=self.tool_calls
        )


@dataclass(frozen=True)
class Delta(Choice):
    """Holds the text, tokens and tool-call pieces that one streamed response adds to a choice.

    A choice is one of the request's `n` outputs. `offset` is the number of tokens in the earlier deltas of
    the same choice. Only the last delta of a stream has `usage`.
    """

    offset: int
    request_id: str
    seed: int
    usage: Usage | None
    # Set only with `report_progress`, in deltas that have no text or tokens.
    progress: Progress | None = None
    # The revision of the model that generated this delta.
    revision: str = ""


@dataclass(frozen=True)
class Reply:
    """Holds the complete result of a request. Properties such as `text` are shortcuts to the first choice."""

    choices: list[Choice]
    request_id: str
    seed: int
    usage: Usage
    revision: str = ""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> Message:
        return self.choices[0].message


def read_delta(response: pb.GenerateResponse) -> Delta:
    """Convert one response of a `Generate` or `Resume` stream to a `Delta`."""
    usage = progress = None
    if response.HasField("usage"):
        counts = response.usage
        usage = Usage(
            counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens, counts.reasoning_tokens
        )
    if response.HasField("progress"):
        progress = Progress(response.progress.computed_tokens, response.progress.prompt_tokens)
    # Slicing a repeated field is several times faster than iterating over it, even if it is empty.
    return Delta(
        index=response.index,
        text=response.text,
        token_ids=response.token_ids[:],
        logprobs=[_read_logprobs(entry) for entry in response.logprobs[:]],
        prompt_logprobs=[_read_logprobs(entry) for entry in response.prompt_logprobs[:]],
        finish_reason=response.finish_reason or None,
        reasoning=response.reasoning,
        tool_calls=[
            ToolCall(call.id, call.name, call.arguments, call.index) for call in response.tool_calls[:]
        ],
        stop_string=response.stop_string or None,
        offset=response.offset,
        request_id=response.request_id,
        seed=response.seed,
        usage=usage,
        progress=progress,
        revision=response.revision,
    )


def join_deltas(deltas: Sequence[Delta]) -> Reply:
    """Combine all the deltas of a finished stream into one `Reply`."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        if delta.progress is None:
            by_choice.setdefault(delta.index, []).append(delta)
    choices = [
        Choice(
            index=index,
            text="".join(delta.text for delta in own),
            token_ids=[token_id for delta in own for token_id in delta.token_ids],
            logprobs=[entry for delta in own for entry in delta.logprobs],
            prompt_logprobs=own[0].prompt_logprobs,
            finish_reason=own[-1].finish_reason,
            reasoning="".join(delta.reasoning for delta in own),
            tool_calls=_join_calls([piece for delta in own for piece in delta.tool_calls]),
            stop_string=own[-1].stop_string,
        )
        for index, own in sorted(by_choice.items())
    ]
    last = deltas[-1]
    assert last.usage is not None
    return Reply(choices, last.request_id, last.seed, last.usage, last.revision)


def _join_calls(pieces: Sequence[ToolCall]) -> list[ToolCall]:
    """Combine the streamed pieces of a choice's tool calls into one complete call for each index."""
    return [
        replace(first, arguments="".join(piece.arguments for piece in pieces if piece.index == first.index))
        for first in pieces
        if first.id
    ]


def _read_logprobs(entry: pb.TokenLogprobs) -> TokenLogprobs:
    top = dict(zip(entry.top_token_ids, entry.top_logprobs, strict=True))
    return TokenLogprobs(entry.token_id, entry.logprob, top)
