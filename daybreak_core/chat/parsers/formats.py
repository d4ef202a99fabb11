"""How models mark tool calls and thinking in a reply.

One description serves the parser, the grammar of a forced call, and the writing of earlier calls. Its
strings are spellings: where the vocabulary has a marker as a token, only that token counts. The names
are vLLM's.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

HOLE = re.compile(r"\{(name|index|key|type)\}")
# What a tool's name and an argument's key are made of.
NAME_CHARACTERS, KEY_CHARACTERS = r"[\w./-]", '[^"<>\n\ud800-\udfff]'
JSON_TYPES = {
    str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array",
    type(None): "null",
}  # fmt: skip


@dataclass(frozen=True)
class Tags:
    """Arguments as one element each, in which a string stands bare and any other value is JSON."""

    start: str
    end: str
    # On both sides of a value, and after its element.
    padding: str = ""
    after: str = ""
    # What `{type}` says, by JSON type. Without it, only the tool's schema tells "1" from 1.
    types: Mapping[str, str] = field(default_factory=dict)
    # The start and end of an element that holds all the arguments as JSON.
    whole: tuple[str, str] | None = None


@dataclass(frozen=True)
class CallFormat:
    """Calls are: a trigger, `opening`, each call's `head`, arguments and `tail`, and `closing`."""

    # Found in what a template of this format writes or holds.
    sign: str
    triggers: tuple[str, ...]
    head: str
    tail: str
    opening: str = ""
    between: str = ""
    closing: str = ""
    # Without these, the arguments are one JSON object.
    tags: Tags | None = None
    # The ids that the model knows earlier calls by.
    call_id: str | None = None
    ends_thinking: bool = False

    @property
    def is_json(self) -> bool:
        """Whether a whole call is a JSON object, whose members a model may write in any order."""
        return '"name"' in self.head

    def write(self, calls: Sequence[tuple[str, str, Mapping[str, object]]]) -> str:
        """From each call's name, the text of its arguments, and their values."""
        written = (
            filled(self.head, name=name, index=str(index))
            + (_elements(self.tags, values) if self.tags else text)
            + self.tail
            for index, (name, text, values) in enumerate(calls)
        )
        return self.triggers[0] + self.opening + self.between.join(written) + self.closing


@dataclass(frozen=True)
class ThinkingFormat:
    start: str
    # The first is the proper one.
    ends: tuple[str, ...]
    # Whether the model may think without writing `start`.
    is_implicit: bool = False
    # What closes the answer, before any calls, and the whole turn.
    after_answer: str = ""
    after_turn: str = ""


def filled(phrase: str, **holes: str) -> str:
    return HOLE.sub(lambda hole: holes.get(hole[1], hole[0]), phrase)


def _elements(tags: Tags, values: Mapping[str, object]) -> str:
    text = ""
    for key, value in values.items():
        start = filled(tags.start, key=key, type=tags.types.get(JSON_TYPES[type(value)], ""))
        body = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text += start + tags.padding + body + tags.padding + tags.end + tags.after
    return text


def _deepseek(spelling: str) -> str:
    return spelling.replace("|", "\uff5c").replace("~", "\u2581")


_JSON_HEAD = '{"name": "{name}", "arguments": '
_KINDS = dict.fromkeys(JSON_TYPES.values())
_DEEPSEEK = CallFormat(
    sign=_deepseek("<|tool~calls~begin|>"),
    triggers=(_deepseek("<|tool~calls~begin|>"),),
    head=_deepseek("<|tool~call~begin|>{name}<|tool~sep|>"),
    tail=_deepseek("<|tool~call~end|>"),
    closing=_deepseek("<|tool~calls~end|>"),
)

# A template is of the first format whose sign it has, and which parses the calls that it renders.
CALL_FORMATS = {
    "granite": CallFormat(
        sign="<|tool_call|>",
        # Granite 3.1 is told to write the token, and spells one of the others.
        triggers=("<|tool_call|>", "<tool_call>", "<function_call>"),
        opening="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        closing="]",
    ),
    "glm45": CallFormat(
        sign="</arg_key>\n<arg_value>",
        triggers=("<tool_call>",),
        head="{name}\n",
        tags=Tags("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>", after="\n"),
        tail="</tool_call>",
        between="\n<tool_call>",
    ),
    "glm47": CallFormat(
        sign="<arg_key>",
        triggers=("<tool_call>",),
        head="{name}",
        tags=Tags("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),
        tail="</tool_call>",
        between="<tool_call>",
    ),
    "qwen3_coder": CallFormat(
        sign="<parameter=",
        triggers=("<tool_call>",),
        head="\n<function={name}>\n",
        tags=Tags("<parameter={key}>", "</parameter>", padding="\n", after="\n"),
        tail="</function>\n</tool_call>",
        between="\n<tool_call>",
    ),
    "hermes": CallFormat(
        sign="<tool_call>",
        triggers=("<tool_call>",),
        head="\n" + _JSON_HEAD,
        tail="}\n</tool_call>",
        between="\n<tool_call>",
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        sign=_deepseek("function<|tool~sep|>"),
        head=_deepseek("<|tool~call~begin|>function<|tool~sep|>{name}\n```json\n"),
        tail="\n```" + _DEEPSEEK.tail,
        between="\n",
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": CallFormat(
        sign=_deepseek("|DSML|function_calls"),
        triggers=(_deepseek("<|DSML|function_calls>"),),
        opening="\n",
        head=_deepseek('<|DSML|invoke name="{name}">\n'),
        tags=Tags(
            _deepseek('<|DSML|parameter name="{key}" string="{type}">'),
            _deepseek("</|DSML|parameter>"),
            after="\n",
            types={kind: json.dumps(kind == "string") for kind in _KINDS},
        ),
        tail=_deepseek("</|DSML|invoke>\n"),
        closing=_deepseek("</|DSML|function_calls>"),
    ),
    "kimi_k2": CallFormat(
        sign="<|tool_calls_section_begin|>",
        triggers=("<|tool_calls_section_begin|>",),
        head="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
        ends_thinking=True,
    ),
    "kimi_k3": CallFormat(
        sign="<|open|>call",
        triggers=("<|open|>tools<|sep|>",),
        head='<|open|>call tool="{name}" index="{index}"<|sep|>',
        tags=Tags(
            '<|open|>argument key="{key}" type="{type}"<|sep|>',
            "<|close|>argument<|sep|>",
            types={kind: kind for kind in _KINDS},
            whole=('<|open|>json type="object"<|sep|>', "<|close|>json<|sep|>"),
        ),
        tail="<|close|>call<|sep|>",
        closing="<|close|>tools<|sep|>",
        ends_thinking=True,
    ),
}
CALL_FORMATS["qwen3_xml"] = CALL_FORMATS["qwen3_coder"]

_THINK = ThinkingFormat("<think>", ("</think>",))
_K3_CLOSE, _K3_ANSWER = "<|close|>think<|sep|>", "<|open|>response<|sep|>"
THINKING_FORMATS = {
    **dict.fromkeys(("qwen3", "glm45", "glm47", "deepseek_v3", "kimi_k2"), _THINK),
    "deepseek_r1": replace(_THINK, is_implicit=True),
    "kimi_k3": ThinkingFormat(
        "<|open|>think<|sep|>",
        (_K3_CLOSE + _K3_ANSWER, _K3_CLOSE, _K3_ANSWER),
        after_answer="<|close|>response<|sep|>",
        after_turn="<|close|>message<|sep|>",
    ),
}
