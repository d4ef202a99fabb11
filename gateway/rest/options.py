"""The options that every API's generating route takes."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from families.chat import EFFORTS, Json, Message
from gateway.errors import quoted
from gateway.request import MAX_TIMEOUT_SECONDS, Request, check_range
from gateway.rest.body import Body, Unbuilt, documented_as
from mesh.errors import RequestError

MAX_SESSION_LENGTH = 1024
UNBUILT_IN_CHATS: Unbuilt = {"documents": ([],), "chat_template": (), "mm_processor_kwargs": ({},)}
UNBUILT_IN_GENERATION: Unbuilt = {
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
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "n_probs"), (0,)),
}
# What some of the four APIs take. The others refuse it, since to ignore it would give another reply.
OF_OTHER_APIS: Unbuilt = {
    **dict.fromkeys(("prompt", "messages", "input", "instructions", "system"), ("", [])),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"), ()),
    **dict.fromkeys(("reasoning_effort", "thinking_token_budget", "output_format"), ()),
    **dict.fromkeys(("structured_outputs", "output_config", "text", "reasoning", "thinking"), ({},)),
    **dict.fromkeys(("tools", "stop", "stop_sequences", "include"), ([],)),
    **dict.fromkeys(("resumable", "return_token_ids", "logprobs", "echo", "store"), (False,)),
    **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning", "parallel_tool_calls"), (True,)),
    "chat_template_kwargs": ({},),
    "grammar": ("",),
    "n": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
}
Stops = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
]
Effort = Annotated[str | None, documented_as(Literal[*EFFORTS])]
Detail = Annotated[str, documented_as(Literal["auto", "high", "original", "low"])]


class GenerationBody(Body):
    # Where this API's name for a field is not the core's, for errors.
    names: ClassVar[dict[str, str]] = {}
    clamps: ClassVar[bool] = False  # See Order.

    model: str | None = None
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
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    priority: int = 0
    stream: bool = False
    timeout: float | None = None
    prompt_cache_key: str | None = None
    user: Annotated[Any, documented_as(str)] = None
    metadata: Json = {}

    @property
    def session(self) -> str:
        """What tells that requests are likely to share a prefix."""
        return str(self.prompt_cache_key or self.user or self.metadata.get("user_id") or "")[
            :MAX_SESSION_LENGTH
        ]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        known = {**UNBUILT_IN_GENERATION, **OF_OTHER_APIS, **cls.unbuilt}
        cls.unbuilt = {name: neutral for name, neutral in known.items() if name not in cls.model_fields}

    @abstractmethod
    def to_request(self) -> Request: ...

    def _request(self, **own: Any) -> Request:
        for key in self.logit_bias:
            if not re.fullmatch("-?[0-9]{1,18}", key):
                raise RequestError(
                    f"`logit_bias` has the key {quoted(key)}. Give token ids.", param="logit_bias"
                )
        check_range("timeout", self.timeout, 0.001, MAX_TIMEOUT_SECONDS)
        return Request(
            model=self.model,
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
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            **own,
        )


def only_tools_of(*kinds: str | None) -> BeforeValidator:
    def check(tool: object) -> object:
        if isinstance(tool, dict) and tool.get("type") not in kinds:
            raise ValueError(
                f"Daybreak has no tools of the type {quoted(tool.get('type'))}. Turn it off in the client, "
                f"or give it as a tool of the type {kinds[0]}"
            )
        return tool

    return BeforeValidator(check)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool as chat completions have it, which is the core's shape."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: each for key, each in function.items() if each is not None}}


def in_turns(messages: Iterable[Message]) -> list[Message]:
    """Joins the assistant's neighbouring messages, since its thinking, text and calls are one turn."""
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            parts = tuple(part for message in run for part in message.parts)
            calls = tuple(call for message in run for call in message.tool_calls)
            run = [Message(role, parts, tool_calls=calls, reasoning="".join(each.reasoning for each in run))]
        turns += run
    return turns
