"""Parses the request bodies of chat completions, completions, /tokenize and /detokenize."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from daybreak_core.errors import RequestError
from gateway.api.http.body import Body, UnsupportedOptions, documented_as
from gateway.api.http.options import GenerationBody, MaxTokens, Stops, described_as
from gateway.api.http.unsupported import (
    OPTIONS_OF_OTHER_APIS,
    PROMPT_FIELDS,
    REASONING_BUDGETS,
    REMEDIES,
    UNSUPPORTED_IN_CHATS,
)
from gateway.api.openai.completions.messages import ChatFields, ChatMessage
from gateway.api.openai.response_format import FormatFields, ResponseFormat
from gateway.requests.embedded_json import read_embedded_json
from gateway.requests.json_limits import JsonReader
from gateway.requests.limits import MAX_CHOICES, check_echoed_length, check_size, invalid_field, over_limit
from gateway.requests.request import (
    RANGES,
    GenerationRequest,
    PromptSource,
    TextPrompt,
    TokensPrompt,
    check_range,
)

Prompts = Annotated[list[str | list[int]], Field(max_length=MAX_CHOICES)]


class StreamOptions(Body):
    """Asks for token usage in a stream.

    `include_usage` adds a final chunk with the totals. `continuous_usage_stats` adds the counts so far to
    every chunk of output.
    """

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody, FormatFields):
    """Holds the request options that /v1/chat/completions and /v1/completions share.

    If both `max_tokens` and `max_completion_tokens` are given, the lower one applies. With neither, a reply
    may fill the rest of the context.
    """

    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    n: int = 1
    stop: Stops = []
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    resumable: bool = False

    def _build_request(self, **api_fields: Any) -> GenerationRequest:
        if self.resumable and not self.stream:
            raise RequestError("`resumable` needs `stream`. Set that to true.", param="resumable")
        check_range("max_completion_tokens", self.max_completion_tokens, *RANGES["max_tokens"])
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit is not None]
        return super()._build_request(
            max_tokens=min(limits, default=None),
            n=self.n,
            stop=self.stop,
            resumable=self.resumable,
            output_format=self._output_format(),
            **api_fields,
        )


class ChatBody(ChoicesBody, ChatFields):
    """Asks for the assistant's next message in a chat."""

    unsupported: ClassVar[UnsupportedOptions] = {
        **UNSUPPORTED_IN_CHATS,
        **dict.fromkeys(("audio", "prediction", "web_search_options", "moderation"), ()),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
    remedies: ClassVar[dict[str, str]] = {
        **REMEDIES,
        **dict.fromkeys(("reasoning", "thinking"), "Give `reasoning_effort`."),
        **dict.fromkeys(REASONING_BUDGETS, "Give `thinking_token_budget`."),
    }
    names: ClassVar[dict[str, str]] = {"max_reasoning_tokens": "thinking_token_budget"}

    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0
    thinking_token_budget: int | None = None
    include_reasoning: bool = True

    def to_request(self) -> GenerationRequest:
        check_range("top_logprobs", self.top_logprobs, *RANGES["logprobs"])
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs`. Set that to true.", param="top_logprobs")
        return self._build_request(
            prompts=[self._chat(self.messages)],
            logprobs=self.top_logprobs if self.logprobs else None,
            max_reasoning_tokens=self.thinking_token_budget,
        )


class CompletionBody(ChoicesBody):
    """Asks for the continuation of one or more prompts, each of which is a text or a list of token ids."""

    unsupported: ClassVar[UnsupportedOptions] = {"suffix": ("",), "prompt_embeds": ()}

    prompt: Annotated[Any, documented_as(str | list[int] | Prompts)]
    logprobs: Annotated[int | None, described_as("logprobs")] = None
    echo: bool = False
    add_special_tokens: bool = True

    def to_request(self) -> GenerationRequest:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        if several and len(self.prompt) > MAX_CHOICES:
            raise invalid_field("prompt", over_limit(list, MAX_CHOICES))
        prompts = [self._source(prompt) for prompt in (self.prompt if several else [self.prompt])]
        if self.echo and self.n <= MAX_CHOICES:  # A larger `n` fails its own range check later.
            check_echoed_length(
                self.n * sum(len(each.text) for each in prompts if isinstance(each, TextPrompt))
            )
        return self._build_request(
            prompts=prompts,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
            echo=self.echo,
        )

    def _source(self, prompt: object) -> PromptSource:
        check_size("prompt", prompt)
        if isinstance(prompt, str):
            return TextPrompt(prompt, self.add_special_tokens)
        if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
            return TokensPrompt(prompt)
        raise RequestError(
            "`prompt` is not valid. Give a string, a list of token ids, or a list of either.", param="prompt"
        )


class TokenizeBody(ChatFields):
    """Asks for the token ids of a text or a chat. Give exactly one of `prompt` and `messages`."""

    unsupported: ClassVar[UnsupportedOptions] = {
        **UNSUPPORTED_IN_CHATS,
        **PROMPT_FIELDS,
        **{
            name: OPTIONS_OF_OTHER_APIS[name]
            for name in ("system", "instructions", "input", "reasoning", "thinking")
        },
        "functions": ([],),
        "suffix": ("",),
        "return_token_strs": (False,),
    }
    remedies: ClassVar[dict[str, str]] = {
        **ChatBody.remedies,
        **dict.fromkeys(
            ("system", "instructions"), "Give it as the first of `messages`, with the role system."
        ),
    }
    other_names: ClassVar[dict[str, str]] = {"chat_template_args": "chat_template_kwargs"}

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    def to_request(self) -> GenerationRequest:
        """Return a request whose only prompt is the text or chat to tokenize."""
        output_format = self.response_format.to_format("response_format")
        request = GenerationRequest(prompts=[self._source()], model=self.model, output_format=output_format)
        return read_embedded_json(request, JsonReader())

    def _source(self) -> PromptSource:
        if self.prompt is not None and self.messages is None:
            if self.tools:
                raise RequestError("`tools` belong to a chat. Give `messages` with them.", param="tools")
            return TextPrompt(self.prompt, self.add_special_tokens is not False)
        if self.messages is None or self.prompt is not None:
            raise RequestError("Give exactly one of `prompt` and `messages`.", param="prompt")
        if self.add_special_tokens:
            raise RequestError(
                "A chat's special tokens come from its template. Leave `add_special_tokens` out.",
                param="add_special_tokens",
            )
        return self._chat(self.messages)


class DetokenizeBody(Body):
    """Asks for the text of a list of token ids."""

    model: str | None = None
    tokens: list[int]
