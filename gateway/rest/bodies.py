"""The JSON bodies of requests, and their translation for the core."""

import base64
import json
import re
from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from families.chat import Chat, ImagePart, Json, Message, ToolCall
from gateway.errors import quoted
from gateway.request import (
    MAX_TIMEOUT_SECONDS,
    MAX_TOP_LOGPROBS,
    RANGES,
    PromptSource,
    Request,
    Text,
    TokenIds,
    check_range,
)
from gateway.rest.nesting import check_nesting
from mesh.errors import RequestError

# Options that OpenAI, vLLM or llama.cpp honour and Daybreak does not, with the values that ask for nothing.
Unbuilt = dict[str, tuple[object, ...]]
UNBUILT_IN_CHATS: Unbuilt = {
    "functions": ([],),
    "documents": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "mm_processor_kwargs": ({},),
    "reasoning_effort": ("none",),
}
UNBUILT_IN_GENERATION: Unbuilt = {
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"), ()),
    "grammar": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "return_tokens_as_token_ids": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "cache_salt": (),
    "spaces_between_special_tokens": (True,),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "n_probs"), (0,)),
}


class Body(BaseModel):
    """Null counts as absent, unknown fields are ignored, and `unbuilt` ones are refused."""

    model_config = ConfigDict(strict=True)
    unbuilt: ClassVar[Unbuilt] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("Input should be an object")
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if name in cls.unbuilt and value not in cls.unbuilt[name]:
                raise RequestError(
                    f"Daybreak does not implement `{name}`. Leave it out.",
                    param=name,
                    code="unsupported_parameter",
                )
        return {name: value for name, value in given.items() if name in cls.model_fields}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        check_nesting(data)
        try:
            values = json.loads(data)  # Unlike pydantic's parser, this one takes half a surrogate pair.
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON ({error}). Send one JSON object.") from error
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in first["loc"])
            param = "".join(steps).removeprefix(".")
            subject = f"`{param}`" if param else "The body"
            reason = first["msg"].removeprefix("Value error, ")
            raise RequestError(f"{subject} is not valid. {reason}.", param=param or None) from error


class ImageUrl(Body):
    url: str
    detail: str = "auto"

    def to_part(self) -> ImagePart:
        header, comma, payload = self.url.partition(",")
        if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
            raise RequestError(
                "Daybreak does not fetch an `image_url` from http(s) or any other address. "
                "Send the image itself, as data:image/png;base64,...",
                param="messages",
            )
        try:
            # Clients wrap lines, escape or drop the padding, and use either alphabet.
            return ImagePart(base64.urlsafe_b64decode(unquote(payload) + "=="), self.detail)
        except ValueError as error:
            raise RequestError(
                "An `image_url` is not valid base64. Encode it again.", param="messages"
            ) from error


class ContentPart(Body):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    def to_part(self) -> str | ImagePart:
        if self.image_url is not None:
            return self.image_url.to_part()
        if self.type in ("text", "refusal"):
            return self.text or self.refusal
        raise RequestError(
            f"A content part of type {quoted(self.type)} cannot be read. Send `text` or `image_url`.",
            param="messages",
        )


class CalledFunction(Body):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _bare_object(cls, value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


class CalledTool(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    unbuilt: ClassVar[Unbuilt] = {"function_call": (), "audio": (), "tools": ([],)}

    role: str
    content: list[ContentPart] = []
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[CalledTool] = []
    reasoning_content: str = ""
    reasoning: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, value: object) -> object:
        parts = [value] if isinstance(value, str) else value
        if not isinstance(parts, list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"text": part} if isinstance(part, str) else part for part in parts]

    def to_message(self) -> Message:
        return Message(
            self.role,
            tuple(part.to_part() for part in self.content),
            self.name,
            self.tool_call_id,
            tuple(ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls),
            self.reasoning_content or self.reasoning,
        )


class StreamOptions(Body):
    unbuilt: ClassVar[Unbuilt] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    n: int = 1
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    priority: int = 0
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    resumable: bool = False
    timeout: float | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _bare_stop(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @abstractmethod
    def to_request(self) -> Request: ...

    def _request(
        self, prompts: list[PromptSource], logprobs: int | None, prompt_logprobs: int | None
    ) -> Request:
        for key in self.logit_bias:
            if not re.fullmatch("-?[0-9]{1,18}", key):
                raise RequestError(
                    f"`logit_bias` has the key {quoted(key)}. Give token ids.", param="logit_bias"
                )
        if self.resumable and not self.stream:
            raise RequestError("`resumable` needs `stream`. Set that to true.", param="resumable")
        check_range("timeout", self.timeout, 0.001, MAX_TIMEOUT_SECONDS)
        check_range("max_completion_tokens", self.max_completion_tokens, *RANGES["max_tokens"])
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit is not None]
        return Request(
            prompts=prompts,
            model=self.model,
            max_tokens=min(limits, default=None),
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            seed=self.seed,
            n=self.n,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            priority=self.priority,
            resumable=self.resumable,
        )


class ChatBody(GenerationBody):
    unbuilt: ClassVar[Unbuilt] = {
        **UNBUILT_IN_GENERATION,
        **UNBUILT_IN_CHATS,
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("audio", "prediction", "web_search_options"), ()),
        **dict.fromkeys(("store", "echo", "add_special_tokens"), (False,)),
        "modalities": (["text"],),
        "tools": ([],),
        "verbosity": ("medium",),
        "add_generation_prompt": (True,),
    }

    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None

    def to_request(self) -> Request:
        check_range("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs`. Set that to true.", param="top_logprobs")
        chat = Chat(
            [message.to_message() for message in self.messages], thinking=_thinking(self.reasoning_effort)
        )
        return self._request([chat], self.top_logprobs if self.logprobs else None, None)


class CompletionBody(GenerationBody):
    unbuilt: ClassVar[Unbuilt] = {**UNBUILT_IN_GENERATION, "suffix": ("",), "prompt_embeds": ()}

    prompt: Any
    logprobs: int | None = None
    add_special_tokens: bool = True

    def to_request(self) -> Request:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = [self._source(prompt) for prompt in (self.prompt if several else [self.prompt])]
        return self._request(prompts, self.logprobs, self.logprobs if self.echo else None)

    def _source(self, prompt: object) -> PromptSource:
        if isinstance(prompt, str):
            return Text(prompt, self.add_special_tokens)
        if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
            return TokenIds(prompt)
        raise RequestError(
            "`prompt` is not valid. Give a string, a list of token ids, or a list of either.", param="prompt"
        )


class TokenizeBody(Body):
    unbuilt: ClassVar[Unbuilt] = {
        **UNBUILT_IN_CHATS,
        "tool_choice": ("auto",),
        "response_format": ({"type": "text"},),
        "return_token_strs": (False,),
    }

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    # As they came: the order of their keys reaches the model.
    tools: list[Json] = []
    reasoning_effort: str | None = None

    @field_validator("tools")
    @classmethod
    def _functions(cls, tools: list[Json]) -> list[Json]:
        for tool in tools:
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError('Each should look like {"type": "function", "function": {"name": ...}}')
        return tools

    def to_source(self) -> PromptSource:
        if self.prompt is not None and self.messages is None:
            if self.tools:
                raise RequestError("`tools` belong to a chat. Give `messages` with them.", param="tools")
            return Text(self.prompt, self.add_special_tokens is not False)
        if self.messages is None or self.prompt is not None:
            raise RequestError("Give exactly one of `prompt` and `messages`.", param="prompt")
        if self.add_special_tokens:
            raise RequestError(
                "A chat's special tokens come from its template. Leave `add_special_tokens` out.",
                param="add_special_tokens",
            )
        messages = [message.to_message() for message in self.messages]
        return Chat(
            messages, self.add_generation_prompt, tools=self.tools, thinking=_thinking(self.reasoning_effort)
        )


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int]


class DrainBody(Body):
    id: str


def _thinking(reasoning_effort: str | None) -> bool | None:
    return False if reasoning_effort == "none" else None
