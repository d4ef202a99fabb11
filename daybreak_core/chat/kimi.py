"""Implements the chat format of Kimi K3 and K3.1, which ship no chat template.

The prompt is a tree of XML-like elements, each written as `<|open|>tag key="value"<|sep|>`, a body, and
`<|close|>tag<|sep|>`. Only the `<|...|>` delimiters are special tokens. Every other piece is tokenized
separately, as it was in training.

The token ids match those of mlx-vlm 0.8.6. The text matches llama.cpp's Kimi-K3.jinja, except that llama.cpp
ignores case when it sorts a schema's keys.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from daybreak_core.architectures.description import Model
from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.chat.messages import Chat, EncodedChat, ImagePart, Message, TextCheck, ToolCall
from daybreak_core.chat.parsers.formats import (
    JSON_TYPES,
    REASONING_FORMATS,
    TOOL_CALL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.tokenizer import Tokenizer

FAMILIES = ("kimi_k3", "kimi_k31")
MARKERS = OPEN, CLOSE, SEP, END = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
MEDIA_MARKERS = ("<|media_begin|>", "<|media_content|>", "<|media_end|>")
# Maps the API's reasoning efforts to the three that the model knows.
EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}

# The model was trained on these exact prompts, including the mention of `medium`, which it does not accept.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_INVOKED = "The system is invoked with `{}={}`.\n"
_TOOL_CHOICES = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}
_RAW_JSON = (
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


def uses_kimi_format(model: Model, tokenizer: Tokenizer) -> bool:
    return model.family in FAMILIES and all(marker in tokenizer.special_tokens for marker in MARKERS)


class KimiFormat:
    """Implements `ChatFormat` for Kimi K3 and K3.1 by writing token ids directly, without a template."""

    tool_call_format: ToolCallFormat | None = TOOL_CALL_FORMATS["kimi_k3"]
    reasoning_format: ReasoningFormat | None = REASONING_FORMATS["kimi_k3"]

    def __init__(self, tokenizer: Tokenizer, image_token_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._image_token_id = image_token_id

    def encode(self, chat: Chat, check_text: TextCheck | None = None) -> EncodedChat:
        out = _Writer(self._tokenizer, self._image_token_id, check_text)
        with_reasoning = chat.enable_reasoning is not False
        if chat.tools:
            out.system_message("tool-declare", _TOOLS.format(_canonical(chat.tools)))
        if with_reasoning:
            effort = str(chat.template_kwargs.get("thinking_effort", chat.reasoning_effort or "max"))
            if effort not in EFFORTS:
                raise RequestError(
                    f"This model's efforts are {', '.join(EFFORTS)}. Give one of them as `reasoning_effort`.",
                    param="reasoning_effort",
                )
            out.system_message("thinking-effort", _EFFORT.format(EFFORTS[effort]))

        for message, attributes in _turns(chat.messages[: -1 if chat.continue_final_message else None]):
            with out.message(**attributes):
                if message.role == "assistant":
                    _write_answer(out, message, with_reasoning)
                else:
                    out.parts(message.parts)

        if instruction := _TOOL_CHOICES.get(chat.tool_choice):
            out.system_message("tool-choice", _INVOKED.format("tool_choice", chat.tool_choice) + instruction)
        if chat.response_format == "json_object":
            out.system_message(
                "response-format", _INVOKED.format("response_format", "json_object") + _RAW_JSON
            )
        elif chat.response_format is not None:
            instruction = _RAW_JSON + _SCHEMA.format(_canonical(chat.response_format))
            out.system_message(
                "response-format", _INVOKED.format("response_format", "json_schema") + instruction
            )
        if chat.continue_final_message:
            out.tag(OPEN, "message", role="assistant")
            _begin_answer(out, chat.messages[-1], with_reasoning)
        elif chat.add_generation_prompt:
            out.tag(OPEN, "message", role="assistant")
            out.tag(OPEN, "think" if with_reasoning else "response")
        return EncodedChat(out.token_ids, out.images)

    def wrap_image_tokens(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        controls = self._tokenizer.special_tokens
        if missing := [marker for marker in MEDIA_MARKERS if marker not in controls]:
            raise RequestError(
                f"The model's tokenizer lacks {missing[0]}, which an image needs. Fetch the model again.",
                param="messages",
            )
        begin, content, end = (controls[marker] for marker in MEDIA_MARKERS)
        return [begin, *self._tokenizer.encode_plain(f"image {size[0]}x{size[1]}"), content, *token_ids, end]


class _Writer:
    """Builds a Kimi prompt from tags and text, and collects the prompt's token ids and images."""

    def __init__(
        self, tokenizer: Tokenizer, image_token_id: int | None, check_text: TextCheck | None
    ) -> None:
        self._check_text = check_text
        self.token_ids: list[int] = []
        self.images: list[ImagePart] = []
        self._tokenizer = tokenizer
        self._image_token_id = image_token_id
        self._tags: dict[object, list[int]] = {}  # Token ids by tag, since a long chat repeats a few tags.

    def text(self, text: str) -> None:
        raise_if_cancelled()
        text = well_formed(text)
        if self._check_text:
            self._check_text(text)
        self.token_ids += self._tokenizer.encode_plain(text)

    def parts(self, parts: Sequence[str | ImagePart]) -> None:
        for part in parts:
            if isinstance(part, str):
                self.text(part)
            else:
                assert self._image_token_id is not None
                self.token_ids.append(self._image_token_id)
                self.images.append(part)

    def tag(self, marker: str, tag: str, **attributes: str) -> None:
        key, start = (marker, tag, *attributes.items()), len(self.token_ids)
        if key in self._tags:
            self.token_ids += self._tags[key]
            return
        self.token_ids.append(self._tokenizer.special_tokens[marker])
        self.text(tag)
        for name, value in attributes.items():
            self.parts((f" {name}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"'))
        self.token_ids.append(self._tokenizer.special_tokens[SEP])
        self._tags[key] = self.token_ids[start:]

    @contextlib.contextmanager
    def element(self, tag: str, **attributes: str) -> Iterator[None]:
        self.tag(OPEN, tag, **attributes)
        yield
        self.tag(CLOSE, tag)

    @contextlib.contextmanager
    def message(self, **attributes: str) -> Iterator[None]:
        with self.element("message", **attributes):
            yield
        self.token_ids.append(self._tokenizer.special_tokens[END])

    def system_message(self, kind: str, text: str) -> None:
        """Append a system message to the prompt, with `kind` as the message's `type` attribute."""
        with self.message(role="system", type=kind):
            self.text(text)


def _begin_answer(out: _Writer, message: Message, with_reasoning: bool) -> None:
    """Append an assistant message's reasoning and text to the prompt, without the closing `response` tag.

    The reasoning is left out unless `with_reasoning` is set. The caller either closes the tag, or leaves it
    open so that the model continues the text.
    """
    if with_reasoning:
        with out.element("think"):
            out.text(message.reasoning if message.reasoning.strip() else "")
    out.tag(OPEN, "response")
    out.parts(message.parts)


def _write_answer(out: _Writer, message: Message, with_reasoning: bool) -> None:
    _begin_answer(out, message, with_reasoning)
    out.tag(CLOSE, "response")
    if message.tool_calls:
        with out.element("tools"):
            for index, call in enumerate(message.tool_calls, 1):
                with out.element("call", tool=call.name, index=str(index)):
                    _write_arguments(out, call)


def _write_arguments(out: _Writer, call: ToolCall) -> None:
    arguments = call.parsed_arguments()
    if arguments is None:
        with out.element("json", type="object"):
            out.text(call.arguments)
        return
    for key, value in arguments.items():
        with out.element("argument", key=key, type=JSON_TYPES[type(value)]):
            out.text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _turns(messages: Sequence[Message]) -> Iterator[tuple[Message, dict[str, str]]]:
    """Yield each message with the attributes for its opening tag in the prompt, such as `role` and `name`.

    Tool results get `tool` and `index` attributes, because the model identifies a result by the tool's name
    and the call's position, not by a call id. Consecutive results are put in call order if they all have the
    id of a call. Raises a RequestError for a result that has no name and no call left to answer.
    """
    calls: Sequence[ToolCall] = ()
    call_indexes: dict[str | None, int] = {}  # The first index in `calls` of each call id.
    answered = 0
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        for message in _in_call_order(list(run), calls, call_indexes) if are_results else run:
            attributes = {"role": "system" if message.role == "developer" else message.role}
            if are_results:
                if message.name is None and answered >= len(calls):
                    raise RequestError(
                        "A tool's message answers none of the `tool_calls` before it. Give it the "
                        "`tool_call_id` of one, or the tool's `name`.",
                        param="messages",
                    )
                attributes["tool"] = calls[answered].name if message.name is None else message.name
                answered += 1
                attributes["index"] = str(answered)
            elif message.name:
                attributes["name"] = message.name
            if message.role == "assistant":
                calls, answered = message.tool_calls, 0
                call_indexes = {
                    call.id: i for i, call in reversed(list(enumerate(calls))) if call.id is not None
                }
            yield message, attributes


def _in_call_order(
    results: list[Message], calls: Sequence[ToolCall], call_indexes: Mapping[str | None, int]
) -> list[Message]:
    """Sort tool result messages into the order of `calls`, and set each message's `name` to its tool's name.

    `call_indexes` maps a call id to its index in `calls`. If any result matches no call, the results are
    returned unchanged.
    """
    if not all(result.tool_call_id in call_indexes for result in results):
        return results
    ordered = sorted(results, key=lambda result: call_indexes[result.tool_call_id])
    return [replace(result, name=calls[call_indexes[result.tool_call_id]].name) for result in ordered]


def _canonical(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
