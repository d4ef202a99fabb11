"""The Lark grammar of a whole reply: its thinking, then its text or its tool calls.

What a client wrote stays in parts of its own, so that it cannot reach into the rest, and so that a
fault can be laid at its field.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.chat.messages import Json
from daybreak_core.chat.parsers.formats import HOLE, KEY_CHARACTERS, CallFormat, Tags, filled
from daybreak_core.chat.parsers.parser import Expected
from daybreak_core.chat.parsers.tool_schemas import (
    NULLABLE_KEYWORDS,
    alternatives,
    bare_strings,
    listed_values,
    resolved,
    types_of,
)
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed

MAX_GRAMMAR_BYTES = 2**20

_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/[ \n]{1,4}/?"
_SPECIAL = re.compile("([\ud800-\udfff]|\\{index\\}|\\{key\\})")
# Rules about the whole of an object, which a list of separate elements cannot keep.
_WHOLE_OBJECT_KEYWORDS = {
    "anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const", "minProperties", "maxProperties",
    "patternProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties",
}  # fmt: skip


class Part(NamedTuple):
    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    param: str


class ReplyGrammar:
    """`lark` calls part N `@partN`."""

    def __init__(
        self, expected: Expected, text: Part | None, *, must_call: bool, params: Mapping[str, str]
    ) -> None:
        """`params` names each tool's schema as the client knows it."""
        self._expected, self._alphabet, self._params = expected, expected.alphabet, params
        self._rules: list[str] = []
        self._size = 0
        self.parts: list[Part] = []

        thinking, form = expected.thinking, expected.calls
        after_answer, after_turn = (thinking.after_answer, thinking.after_turn) if thinking else ("", "")
        options = []
        if not must_call:
            options.append(self._part(text) + self._exactly(after_answer) if text else self._to(after_answer))
        if form:
            trigger = _either(map(self._exactly, form.triggers))
            if text or must_call:
                before = (self._exactly(after_answer) or _GAP) + trigger
            else:
                before = options[0] + trigger if after_answer else _either(map(self._to, form.triggers))
            options.append(before + self._calls(form))
        start = (
            self._thinking(is_json=text is not None and text.kind == "json_schema")
            + _either(options)
            + self._exactly(after_turn)
        )
        self.lark = well_formed("\n".join([f"start: {start}", *self._rules]))

    def _thinking(self, *, is_json: bool) -> str:
        form, place = self._expected.thinking, self._expected.place
        if not form or place == "after":
            return ""
        start, rest = self._exactly(form.start), self._to(form.ends[0]) + (_GAP if is_json else "")
        if place == "before":
            return f"({_GAP}{start}{rest})?"
        return f"({start})?{rest}" if form.is_implicit else rest

    def _calls(self, form: CallFormat) -> str:
        call = self._rule(
            _either(
                self._exactly(filled(form.head, name=name)) + self._arguments(name, form.tags)
                for name in self._expected.tools
            )
            + self._exactly(form.tail)
        )
        more = "" if self._expected.one_call else f" ({self._exactly(form.between)}{call})*"
        return self._exactly(form.opening) + call + more + self._exactly(form.closing)

    def _arguments(self, name: str, tags: Tags | None) -> str:
        param = self._params[name]
        if name in self._expected.enforced:
            schema = _closed(self._expected.tools[name], param)
            if tags:
                return self._elements(tags, schema, param)
            return self._part(Part("json_schema", schema, param))
        if tags is None:
            return self._part(Part("json_schema", {"type": "object"}, param))
        return f" ({self._start(tags, '{key}', tags.types)}{self._to_end(tags)})*"

    def _elements(self, tags: Tags, root: Json, param: str) -> str:
        def refuse(reason: str) -> NoReturn:
            raise RequestError(f"`{param}` cannot be enforced: {reason}.", param=param)

        # An object's own `type` would hide the `$ref` beside it.
        options = alternatives({key: value for key, value in root.items() if key != "type"}, root)
        options = [rules for rules in options if rules != {"type": "null"}]  # Arguments are never null.
        rules: Json = options[0] if len(options) == 1 else {"anyOf": options}
        if keywords := sorted(_WHOLE_OBJECT_KEYWORDS & rules.keys()):
            refuse(f"this model writes arguments one by one. Move `{keywords[0]}` into a property")
        properties, required = rules.get("properties", {}), rules.get("required", [])
        if not isinstance(properties, dict):
            refuse("`properties` is not an object. Make it one")
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            refuse("`required` is not a list of names. Make it one")
        # In draft 3, a property says for itself that it is required.
        required = {
            **dict.fromkeys(required),
            **{
                key: None
                for key, own in properties.items()
                if isinstance(own, dict) and own.get("required") is True
            },
        }
        others = rules.get("additionalProperties", True)
        elements = ""
        for key in dict.fromkeys([*properties, *required]):
            if not re.fullmatch(KEY_CHARACTERS + "+", key) or HOLE.search(key):
                refuse(f"this model cannot write the name {key[:80]!r} in `properties`. Rename it")
            if key in properties or not isinstance(others, dict):
                element = self._element(tags, key, properties.get(key, others), root, param)
            else:
                element = self._json_element(tags, key, others, root, param)
            self._count(element, param)
            elements += f" ({element})" + ("" if key in required else "?")
        if not elements and others is not False:
            return f" ({self._json_element(tags, '{key}', others, root, param)})*"
        return elements

    def _element(self, tags: Tags, key: str, schema: object, root: Json, param: str) -> str:
        if (strings := bare_strings(schema, root)) is None:
            return self._json_element(tags, key, schema, root, param)
        # A long chain of references may end in one short rule. Every argument could walk it again.
        if (with_targets := self._standing_alone(schema, root, param)) is not schema:
            self._count(json.dumps(with_targets, ensure_ascii=False), param)
        options, end = [], self._exactly(tags.padding + tags.end + tags.after)
        for rules in strings:
            values = listed_values(rules)
            if values is None:
                types = types_of(rules, root)
                values = [None] if "null" in types else []
                if "string" in types:
                    lengths = f"/(?s:.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}})/"
                    options.append(self._start(tags, key, ["string"]) + self._to_end(tags, lengths))
            for value in values:
                kind, text = ("null", "null") if value is None else ("string", value)
                options.append(self._start(tags, key, [kind]) + _literal(text) + end)
        return _either(options)

    def _json_element(self, tags: Tags, key: str, schema: object, root: Json, param: str) -> str:
        value = self._part(Part("json_schema", self._standing_alone(schema, root, param), param))
        start = self._start(tags, key, sorted(types_of(schema, root)))
        return start + value + self._exactly(tags.padding + tags.end + tags.after)

    def _start(self, tags: Tags, key: str, types: Iterable[str]) -> str:
        words = dict.fromkeys(tags.types.get(kind, "") for kind in types) or [""]
        return _either(self._exactly(filled(tags.start, key=key, type=word) + tags.padding) for word in words)

    def _to_end(self, tags: Tags, text: str = _ANY_TEXT) -> str:
        return self._to(tags.padding + tags.end, text) + self._exactly(tags.after)

    def _to(self, spelling: str, text: str = _ANY_TEXT) -> str:
        """Free text, up to and with a phrase. The lexer never goes back, so they share a lexeme."""
        lead, *rest = _SPECIAL.split(self._alphabet.encode(spelling))
        if lead and not rest:
            return self._rule(text + _literal(lead), lazy=True)
        return self._rule(text + _literal(lead), lexeme=True) + self._symbols(rest)

    def _exactly(self, spelling: str) -> str:
        return self._symbols(_SPECIAL.split(self._alphabet.encode(well_formed(spelling))))

    def _symbols(self, pieces: Sequence[str]) -> str:
        holes = {"{index}": " /[0-9]{1,4}/", "{key}": " /[A-Za-z_][A-Za-z0-9_.-]{0,63}/"}
        known = holes | {marker: f" <[{token_id}]>" for marker, token_id in self._alphabet.token_ids.items()}
        return "".join(known.get(piece) or _literal(piece) for piece in pieces)

    def _rule(self, body: str, *, lexeme: bool = False, lazy: bool = False) -> str:
        name = f"{'TEXT' if lexeme else 'rule'}{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return f" {name}"

    def _part(self, part: Part) -> str:
        self._count(json.dumps(part.value, ensure_ascii=False), part.param)
        self.parts.append(part)
        return f" @part{len(self.parts) - 1}"

    def _standing_alone(self, schema: object, root: Json, param: str) -> object:
        """Return the schema with a copy of each part of the root that it can reach.

        A schema with no references is returned as it is.
        """
        numbers: dict[str, int] = {}
        targets = [schema]

        def renamed(reference: re.Match[str]) -> str:
            if reference[1] not in numbers:
                if (target := resolved(json.loads(reference[1]), root)) is None:
                    return reference[0]
                numbers[reference[1]] = len(targets)
                targets.append(target)
            return f'"$ref": "#/$defs/{numbers[reference[1]]}"'

        definitions, size = {}, 0
        for number, target in enumerate(targets):  # The list grows meanwhile.
            own = {k: v for k, v in target.items() if k != "$id"} if isinstance(target, dict) else target
            text = _REFERENCE.sub(renamed, json.dumps(own))
            _check_size(size := size + len(text), param)
            definitions[str(number)] = json.loads(text)
        return {"$ref": "#/$defs/0", "$defs": definitions} if numbers else schema

    def _count(self, text: str, param: str) -> None:
        """Add a text to the grammar's size, and refuse past the limit.

        The size is checked as it grows, since each argument repeats what it refers to.
        """
        raise_if_cancelled()
        self._size += len(text)
        _check_size(self._size, param)


def _check_size(size: int, param: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(
            f"With `{param}`, the grammar has more than {MAX_GRAMMAR_BYTES:,} bytes. Simplify it.",
            param=param,
        )


def _literal(text: str) -> str:
    return " " + json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def _either(options: Iterable[str]) -> str:
    return f" ({' |'.join(options)})"


def _closed(parameters: Json, param: str) -> Json:
    """An object, with no arguments but those that are declared, unless the schema speaks of others."""
    if parameters.get("type", "object") != "object":
        raise RequestError(f"The `type` of `{param}` is not object. Make it that.", param=param)
    parameters = {key: value for key, value in parameters.items() if key not in NULLABLE_KEYWORDS}
    required, properties = parameters.get("required", []), parameters.get("properties", {})
    is_whole = isinstance(required, list) and isinstance(properties, dict)
    is_whole = is_whole and all(str(key) in properties for key in required)
    if is_whole and not _WHOLE_OBJECT_KEYWORDS & parameters.keys():
        return {"additionalProperties": False} | parameters | {"type": "object"}
    return parameters | {"type": "object"}
