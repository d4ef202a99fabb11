"""The options that every API's generating route takes."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, create_model

from daybreak_core.chat.messages import EFFORTS, Json, Message
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import PARAMETERS
from gateway.api.http.body import Body, Unbuilt, documented_as
from gateway.errors import quoted
from gateway.requests.embedded_json import read_embedded_json
from gateway.requests.json_limits import JsonReader
from gateway.requests.request import MAX_TIMEOUT_SECONDS, Request, check_range

MAX_SESSION_LENGTH = 1024
_TOKEN_ID = re.compile("-?[0-9]{1,18}")
UNBUILT_IN_CHATS: Unbuilt = {"documents": ([],), "chat_template": (), "mm_processor_kwargs": ({},)}
# Where other APIs take media: beside a message's content, or beside the prompt.
MEDIA_FIELDS: Unbuilt = dict.fromkeys(
    (
        "image", "images", "image_url", "image_urls", "image_data", "audio_data", "video", "videos",
        "video_data", "multi_modal_data", "experimental_attachments",
    ),
    ("", [], {}),
)  # fmt: skip
# Other servers' names for a prompt, or for a part of one.
PROMPT_FIELDS: Unbuilt = {
    **MEDIA_FIELDS,
    **dict.fromkeys(("system_prompt", "prompt_token_ids", "input_ids"), ("", [])),
}
THINKING_BUDGETS = ("thinking_budget", "thinking_budget_tokens", "reasoning_budget", "max_reasoning_tokens")
# Fields that change a reply on vLLM, SGLang, llama.cpp, Ollama, transformers or a hosted API.
UNBUILT_IN_GENERATION: Unbuilt = {
    **PROMPT_FIELDS,
    # Search and sampling.
    **dict.fromkeys(("best_of", "num_beams", "num_return_sequences", "n_cmpl"), (1,)),
    **dict.fromkeys(("length_penalty", "typical_p", "typ_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "force_words_ids"), ([], {})),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("bad_words", "bad_words_ids", "suppress_tokens", "logits_processors"), ([],)),
    **dict.fromkeys(("allowed_token_ids", "custom_logit_processor", "repetition_detection"), ()),
    "use_beam_search": (False,),
    # Where a reply ends.
    **dict.fromkeys(("n_predict", "num_predict"), (-1,)),
    **dict.fromkeys(("min_length", "n_indent"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("end_id", "forced_eos_token_id", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("stop_regex", "eos_token_id"), ([],)),
    # What a reply shows.
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_hidden_states"), (False,)),
    **dict.fromkeys(("prompt_logprobs", "logprob_token_ids"), ()),
    "n_probs": (0,),
    "separate_reasoning": (True,),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    # Structured output and thinking.
    **dict.fromkeys(("guided_whitespace_pattern", "structural_tag", "regex", "ebnf", "format"), ()),
    **dict.fromkeys(("guided_decoding", "response_schema"), ({},)),
    **dict.fromkeys(THINKING_BUDGETS, (-1,)),
    "grammar_lazy": (False,),
    "enable_search": (False,),
    # Adapters.
    **dict.fromkeys(("lora", "lora_path", "lora_request", "adapter_id"), ("", [])),
    # Objects that hold more options.
    **dict.fromkeys(("extra_body", "options", "sampling_params", "generation_config", "vllm_xargs"), ({},)),
    **dict.fromkeys(("nvext", "parameters", "custom_params"), ({},)),
}
REMEDIES = {
    **dict.fromkeys(
        ("extra_body", "options", "sampling_params", "parameters"), "Put its fields in the body itself."
    ),
    **dict.fromkeys(MEDIA_FIELDS, "Give each image as a part of a message's `content`."),
    **dict.fromkeys(("eos_token_id", "end_id"), "Give `stop_token_ids`."),
    "sequence_bias": "Give `logit_bias`.",
    **dict.fromkeys(("n_predict", "num_predict"), "Give `max_tokens`."),
    **dict.fromkeys(
        ("lora", "lora_path", "lora_request", "adapter_id"), "Serve a model with the adapter merged in."
    ),
    "repeat_penalty": "Give `repetition_penalty`.",
}
# What some of the four APIs take. The others refuse it, since to ignore it would give another reply.
OF_OTHER_APIS: Unbuilt = {
    **dict.fromkeys(("prompt", "messages", "input", "instructions", "system"), ("", [])),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"), ()),
    **dict.fromkeys(
        ("reasoning_effort", "thinking_token_budget", "output_format", "enable_thinking", "think"), ()
    ),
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


def other_names_of_options(names: Mapping[str, str]) -> dict[str, str]:
    """Return other servers' names for options, each with this API's. `names` renames the core's fields."""
    others = {
        **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
        **dict.fromkeys(("max_new_tokens", "max_length", "max_gen_len"), "max_tokens"),
        "min_new_tokens": "min_tokens",
        **dict.fromkeys(("stop_words", "stop_strings", "stopping_strings", "stop_sequence"), "stop"),
        "chat_template_args": "chat_template_kwargs",
    }
    return {other: names.get(field, field) for other, field in others.items()}


def described_as(parameter: str) -> Any:
    """Return an annotation that gives a field the description of the named sampling parameter."""
    return Field(description=PARAMETERS[parameter].description)


MaxTokens = Annotated[int | None, described_as("max_tokens")]
# The sampling parameters that are a plain JSON value of the same name in every API. The bodies declare the
# others: each API names the first three in its own way, and JSON has no integer keys or sets.
_COMMON_PARAMETERS = tuple(
    name
    for name in PARAMETERS
    if name not in ("max_tokens", "logprobs", "prompt_logprobs", "logit_bias", "stop_token_ids")
)


def _sampling_field(name: str) -> Any:
    """Return the annotation and default of a sampling parameter's field, as `create_model` takes them."""
    parameter = PARAMETERS[name]
    default = None if parameter.model_sets_default else parameter.request_default
    kind = parameter.type | None if default is None else parameter.type
    return Annotated[kind, described_as(name)], default


if TYPE_CHECKING:  # A type checker cannot follow a base class that is created at run time.
    SamplingFields = Body
else:
    SamplingFields = create_model(
        "SamplingFields", __base__=Body, **{name: _sampling_field(name) for name in _COMMON_PARAMETERS}
    )


class GenerationBody(SamplingFields):
    # Where this API's name for a field is not the core's, for errors.
    names: ClassVar[dict[str, str]] = {}
    clamps: ClassVar[bool] = False  # See Order.
    remedies: ClassVar[dict[str, str]] = REMEDIES
    other_names: ClassVar[dict[str, str]] = other_names_of_options(names)

    model: str | None = None
    do_sample: bool = True
    logit_bias: Annotated[dict[str, float], described_as("logit_bias")] = {}
    stop_token_ids: Annotated[list[int], described_as("stop_token_ids")] = []
    ignore_eos: bool = False
    priority: int = 0
    stream: bool = False
    timeout: float | None = None
    prompt_cache_key: str | None = None
    cache_salt: str = ""
    # Applications also send their users' numbers.
    user: Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)] = ""
    metadata: Json = {}

    @property
    def session(self) -> str:
        """What tells that requests are likely to share a prefix."""
        user_id = self.metadata.get("user_id")
        session = self.prompt_cache_key or self.user or (user_id if isinstance(user_id, str | int) else "")
        return str(session)[:MAX_SESSION_LENGTH]

    @classmethod
    def refused_options(cls) -> Unbuilt:
        """Return this API's `unbuilt`, and the options of other servers and APIs that it has no field for."""
        known = {**UNBUILT_IN_GENERATION, **OF_OTHER_APIS, **cls.unbuilt}
        return {name: neutral for name, neutral in known.items() if name not in cls.model_fields}

    def sampling_values(self) -> dict[str, Any]:
        """Return the values of the fields that come from `SamplingFields`, by name."""
        return {name: getattr(self, name) for name in _COMMON_PARAMETERS}

    @abstractmethod
    def to_request(self) -> Request: ...

    def _request(self, **own: Any) -> Request:
        for key in self.logit_bias:
            if not _TOKEN_ID.fullmatch(key):
                raise RequestError(
                    f"`logit_bias` has the key {quoted(key)}. Give token ids.", param="logit_bias"
                )
        check_range("timeout", self.timeout, 0.001, MAX_TIMEOUT_SECONDS)
        sampling = self.sampling_values()
        if not self.do_sample:
            sampling["temperature"] = 0
        request = Request(
            model=self.model,
            **sampling,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **own,
        )
        return read_embedded_json(request, JsonReader())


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
