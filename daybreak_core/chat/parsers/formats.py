"""Describes the syntax in which each model writes tool calls and reasoning.

The same description is used to parse output, to build the grammar that forces a tool call, and to write
earlier calls into a prompt. The syntax is given as markup strings, in which `{name}`, `{index}`, `{key}` and
`{type}` are placeholders. If a tag such as `<tool_call>` is a token of the vocabulary, only that token counts
as the tag, and the same text spelt with other tokens does not. The formats are named as in vLLM's
`--tool-call-parser` and `--reasoning-parser`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

FIELD = re.compile(r"\{(name|index|key|type)\}")
# The characters that are allowed in a tool's name, and in an argument's key.
NAME_CHARACTERS, KEY_CHARACTERS = r"[\w./-]", '[^"<>\n\ud800-\udfff]'
JSON_TYPES = {
    str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array",
    type(None): "null",
}  # fmt: skip


@dataclass(frozen=True)
class ArgumentTags:
    """Describes tool-call arguments that are written as one XML-like element each.

    Within an element, a string is written without quotes and any other value as JSON.
    """

    start: str
    end: str
    # `padding` is written on both sides of a value, and `after` follows the element.
    padding: str = ""
    after: str = ""
    # The text of the `{type}` field for each JSON type. Without it, only the tool's schema tells "1" from 1.
    types: Mapping[str, str] = field(default_factory=dict)
    # The start and end tags of an alternative form: one element that holds all the arguments as JSON.
    whole: tuple[str, str] | None = None


@dataclass(frozen=True)
class ToolCallFormat:
    """Describes the markup of a model's tool calls.

    The model writes one of `triggers`, then `opening`, then the calls separated by `between`, then `closing`.
    Each call is `head`, its arguments, and `tail`.
    """

    # A string that identifies this format in a chat template's source or output.
    signature: str
    triggers: tuple[str, ...]
    head: str
    tail: str
    opening: str = ""
    between: str = ""
    closing: str = ""
    # None if the arguments are written as one JSON object.
    tags: ArgumentTags | None = None
    # The pattern of the ids that the model expects earlier calls to have, if it expects one.
    call_id: str | None = None
    ends_reasoning: bool = False

    @property
    def is_json(self) -> bool:
        """Whether a whole call is one JSON object, whose members a model may write in any order."""
        return '"name"' in self.head

    def write(self, calls: Sequence[tuple[str, str, Mapping[str, object]]]) -> str:
        """Return the text that the model would generate to make these tool calls.

        Each item of `calls` is (tool name, arguments as JSON text, arguments as a dict).
        """
        written = (
            fill_fields(self.head, name=name, index=str(index))
            + (_elements(self.tags, values) if self.tags else text)
            + self.tail
            for index, (name, text, values) in enumerate(calls)
        )
        return self.triggers[0] + self.opening + self.between.join(written) + self.closing


@dataclass(frozen=True)
class ReasoningFormat:
    """Holds the tags that start and end a model's reasoning, such as `<think>` and `</think>`."""

    start: str
    # Any of these ends the reasoning. Grammars and the reasoning budget write the first.
    ends: tuple[str, ...]
    # Whether the model may begin to reason without writing `start`.
    is_implicit: bool = False
    # The markup that closes the answer's text, before any tool calls, and the markup that closes the turn.
    after_answer: str = ""
    after_turn: str = ""


def fill_fields(markup: str, **fields: str) -> str:
    """Replace placeholders such as `{name}` in `markup` with the values in `fields`, and keep the others."""
    return FIELD.sub(lambda match: fields.get(match[1], match[0]), markup)


def _elements(tags: ArgumentTags, values: Mapping[str, object]) -> str:
    text = ""
    for key, value in values.items():
        start = fill_fields(tags.start, key=key, type=tags.types.get(JSON_TYPES[type(value)], ""))
        body = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text += start + tags.padding + body + tags.padding + tags.end + tags.after
    return text


def _deepseek(markup: str) -> str:
    """Replace `|` and `~` with the look-alike characters that DeepSeek's special tokens contain."""
    return markup.replace("|", "\uff5c").replace("~", "\u2581")


_JSON_HEAD = '{"name": "{name}", "arguments": '
_KINDS = dict.fromkeys(JSON_TYPES.values())
_DEEPSEEK = ToolCallFormat(
    signature=_deepseek("<|tool~calls~begin|>"),
    triggers=(_deepseek("<|tool~calls~begin|>"),),
    head=_deepseek("<|tool~call~begin|>{name}<|tool~sep|>"),
    tail=_deepseek("<|tool~call~end|>"),
    closing=_deepseek("<|tool~calls~end|>"),
)

# Order matters: detection takes the first format whose signature the template has and that parses its calls.
TOOL_CALL_FORMATS = {
    "granite": ToolCallFormat(
        signature="<|tool_call|>",
        # Granite 3.1 is told to write the special token, but writes one of the other two as text.
        triggers=("<|tool_call|>", "<tool_call>", "<function_call>"),
        opening="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        closing="]",
    ),
    "glm45": ToolCallFormat(
        signature="</arg_key>\n<arg_value>",
        triggers=("<tool_call>",),
        head="{name}\n",
        tags=ArgumentTags("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>", after="\n"),
        tail="</tool_call>",
        between="\n<tool_call>",
    ),
    "glm47": ToolCallFormat(
        signature="<arg_key>",
        triggers=("<tool_call>",),
        head="{name}",
        tags=ArgumentTags("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),
        tail="</tool_call>",
        between="<tool_call>",
    ),
    "qwen3_coder": ToolCallFormat(
        signature="<parameter=",
        triggers=("<tool_call>",),
        head="\n<function={name}>\n",
        tags=ArgumentTags("<parameter={key}>", "</parameter>", padding="\n", after="\n"),
        tail="</function>\n</tool_call>",
        between="\n<tool_call>",
    ),
    "hermes": ToolCallFormat(
        signature="<tool_call>",
        triggers=("<tool_call>",),
        head="\n" + _JSON_HEAD,
        tail="}\n</tool_call>",
        between="\n<tool_call>",
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        signature=_deepseek("function<|tool~sep|>"),
        head=_deepseek("<|tool~call~begin|>function<|tool~sep|>{name}\n```json\n"),
        tail="\n```" + _DEEPSEEK.tail,
        between="\n",
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": ToolCallFormat(
        signature=_deepseek("|DSML|function_calls"),
        triggers=(_deepseek("<|DSML|function_calls>"),),
        opening="\n",
        head=_deepseek('<|DSML|invoke name="{name}">\n'),
        tags=ArgumentTags(
            _deepseek('<|DSML|parameter name="{key}" string="{type}">'),
            _deepseek("</|DSML|parameter>"),
            after="\n",
            types={kind: json.dumps(kind == "string") for kind in _KINDS},
        ),
        tail=_deepseek("</|DSML|invoke>\n"),
        closing=_deepseek("</|DSML|function_calls>"),
    ),
    "kimi_k2": ToolCallFormat(
        signature="<|tool_calls_section_begin|>",
        triggers=("<|tool_calls_section_begin|>",),
        head="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
        ends_reasoning=True,
    ),
    "kimi_k3": ToolCallFormat(
        signature="<|open|>call",
        triggers=("<|open|>tools<|sep|>",),
        head='<|open|>call tool="{name}" index="{index}"<|sep|>',
        tags=ArgumentTags(
            '<|open|>argument key="{key}" type="{type}"<|sep|>',
            "<|close|>argument<|sep|>",
            types={kind: kind for kind in _KINDS},
            whole=('<|open|>json type="object"<|sep|>', "<|close|>json<|sep|>"),
        ),
        tail="<|close|>call<|sep|>",
        closing="<|close|>tools<|sep|>",
        ends_reasoning=True,
    ),
}
TOOL_CALL_FORMATS["qwen3_xml"] = TOOL_CALL_FORMATS["qwen3_coder"]

_THINK = ReasoningFormat("<think>", ("</think>",))
_K3_CLOSE, _K3_ANSWER = "<|close|>think<|sep|>", "<|open|>response<|sep|>"
REASONING_FORMATS = {
    **dict.fromkeys(("qwen3", "glm45", "glm47", "deepseek_v3", "kimi_k2"), _THINK),
    "deepseek_r1": replace(_THINK, is_implicit=True),
    "kimi_k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        (_K3_CLOSE + _K3_ANSWER, _K3_CLOSE, _K3_ANSWER),
        after_answer="<|close|>response<|sep|>",
        after_turn="<|close|>message<|sep|>",
    ),
}
