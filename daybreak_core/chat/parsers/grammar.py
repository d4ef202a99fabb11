"""Builds the Lark grammar of a whole output: the reasoning, then structured text or tool calls.

Each schema, regex or grammar from the client stays a separate sub-grammar. It therefore cannot alter the
surrounding rules, and an error in it can be attributed to the request field that it came from.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.chat.messages import Json
from daybreak_core.chat.parsers.formats import (
    FIELD,
    KEY_CHARACTERS,
    ArgumentTags,
    ToolCallFormat,
    fill_fields,
)
from daybreak_core.chat.parsers.parser import ParserConfig
from daybreak_core.chat.parsers.tool_schemas import (
    NULLABLE_KEYWORDS,
    alternatives,
    listed_values,
    resolved,
    types_of,
    unquoted_strings,
)
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed

MAX_GRAMMAR_BYTES = 2**20

_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/[ \n]{1,4}/?"
_SPECIAL = re.compile("([\ud800-\udfff]|\\{index\\}|\\{key\\})")
# Keywords that constrain an object as a whole. They cannot be enforced on one element per argument.
_WHOLE_OBJECT_KEYWORDS = {
    "anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const", "minProperties", "maxProperties",
    "patternProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties",
}  # fmt: skip


class OutputConstraint(NamedTuple):
    """Holds one structured-output constraint: a JSON schema, a regex, a list of choices or a grammar.

    `param` names the request field that the constraint came from, for error messages.
    """

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    param: str


class OutputGrammar:
    """Builds the structured-output grammar of one reply: any reasoning, then the answer or tool calls.

    The `lark` attribute is the top-level Lark grammar. The client's schemas stay separate in the
    `constraints` attribute, and `lark` refers to `constraints[N]` as `@partN`.
    """

    def __init__(
        self,
        config: ParserConfig,
        text: OutputConstraint | None,
        *,
        must_call: bool,
        params: Mapping[str, str],
    ) -> None:
        """Build the grammar.

        `text` constrains the answer's text, if given. If `config` has a tool-call format, tool calls may
        replace that text, and `must_call` forces them. `params` maps each tool's name to the request field
        that holds its schema, for error messages.
        """
        self._config, self._marker_map, self._params = config, config.marker_map, params
        self._rules: list[str] = []
        self._size = 0
        self.constraints: list[OutputConstraint] = []

        reasoning, form = config.reasoning_format, config.tool_call_format
        after_answer, after_turn = (reasoning.after_answer, reasoning.after_turn) if reasoning else ("", "")
        options = []
        if not must_call:
            options.append(
                self._part(text) + self._markup(after_answer) if text else self._text_until(after_answer)
            )
        if form:
            trigger = _either(map(self._markup, form.triggers))
            if text or must_call:
                before = (self._markup(after_answer) or _GAP) + trigger
            else:
                before = (
                    options[0] + trigger if after_answer else _either(map(self._text_until, form.triggers))
                )
            options.append(before + self._calls(form))
        start = (
            self._reasoning(is_json=text is not None and text.kind == "json_schema")
            + _either(options)
            + self._markup(after_turn)
        )
        self.lark = well_formed("\n".join([f"start: {start}", *self._rules]))

    def _reasoning(self, *, is_json: bool) -> str:
        form, place = self._config.reasoning_format, self._config.reasoning_state
        if not form or place == "after":
            return ""
        start, rest = self._markup(form.start), self._text_until(form.ends[0]) + (_GAP if is_json else "")
        if place == "before":
            return f"({_GAP}{start}{rest})?"
        return f"({start})?{rest}" if form.is_implicit else rest

    def _calls(self, form: ToolCallFormat) -> str:
        call = self._rule(
            _either(
                self._markup(fill_fields(form.head, name=name)) + self._arguments(name, form.tags)
                for name in self._config.tools
            )
            + self._markup(form.tail)
        )
        more = "" if self._config.one_call else f" ({self._markup(form.between)}{call})*"
        return self._markup(form.opening) + call + more + self._markup(form.closing)

    def _arguments(self, name: str, tags: ArgumentTags | None) -> str:
        param = self._params[name]
        if name in self._config.enforced_tools:
            schema = _closed_schema(self._config.tools[name], param)
            if tags:
                return self._elements(tags, schema, param)
            return self._part(OutputConstraint("json_schema", schema, param))
        if tags is None:
            return self._part(OutputConstraint("json_schema", {"type": "object"}, param))
        return f" ({self._start(tags, '{key}', tags.types)}{self._value_until_end(tags)})*"

    def _elements(self, tags: ArgumentTags, root: Json, param: str) -> str:
        """Return the grammar rule for a tool's arguments, written as one XML-like element each.

        `root` is the tool's JSON schema, and `param` names the schema's request field for error messages. The
        arguments must come in the order of `properties`. Raises a RequestError for a schema that cannot be
        enforced one argument at a time, such as one with `minProperties`.
        """

        def refuse(reason: str) -> NoReturn:
            raise RequestError(f"`{param}` cannot be enforced: {reason}.", param=param)

        # An object's own `type` would hide the `$ref` beside it.
        options = alternatives({key: value for key, value in root.items() if key != "type"}, root)
        # The arguments object is never null.
        options = [rules for rules in options if rules != {"type": "null"}]
        rules: Json = options[0] if len(options) == 1 else {"anyOf": options}
        if keywords := sorted(_WHOLE_OBJECT_KEYWORDS & rules.keys()):
            refuse(f"this model writes arguments one by one. Move `{keywords[0]}` into a property")
        properties, required = rules.get("properties", {}), rules.get("required", [])
        if not isinstance(properties, dict):
            refuse("`properties` is not an object. Make it one")
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            refuse("`required` is not a list of names. Make it one")
        # In JSON Schema draft 3, `required` is a flag on the property itself.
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
            if not re.fullmatch(KEY_CHARACTERS + "+", key) or FIELD.search(key):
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

    def _element(self, tags: ArgumentTags, key: str, schema: object, root: Json, param: str) -> str:
        """Return the grammar rule for the XML-like element that holds the tool argument `key`.

        If `schema` is a simple string schema, the value is written without quotes. Any other value is JSON.
        `root` is the tool's whole schema, and `param` names its request field for error messages.
        """
        if (strings := unquoted_strings(schema, root)) is None:
            return self._json_element(tags, key, schema, root, param)
        # Count the references too: every argument could walk the same long chain that ends in one short rule.
        if (with_targets := self._self_contained(schema, root, param)) is not schema:
            self._count(json.dumps(with_targets, ensure_ascii=False), param)
        options, end = [], self._markup(tags.padding + tags.end + tags.after)
        for rules in strings:
            values = listed_values(rules)
            if values is None:
                types = types_of(rules, root)
                values = [None] if "null" in types else []
                if "string" in types:
                    lengths = f"/(?s:.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}})/"
                    options.append(self._start(tags, key, ["string"]) + self._value_until_end(tags, lengths))
            for value in values:
                kind, text = ("null", "null") if value is None else ("string", value)
                options.append(self._start(tags, key, [kind]) + _literal(text) + end)
        return _either(options)

    def _json_element(self, tags: ArgumentTags, key: str, schema: object, root: Json, param: str) -> str:
        value = self._part(OutputConstraint("json_schema", self._self_contained(schema, root, param), param))
        start = self._start(tags, key, sorted(types_of(schema, root)))
        return start + value + self._markup(tags.padding + tags.end + tags.after)

    def _start(self, tags: ArgumentTags, key: str, types: Iterable[str]) -> str:
        words = dict.fromkeys(tags.types.get(kind, "") for kind in types) or [""]
        return _either(
            self._markup(fill_fields(tags.start, key=key, type=word) + tags.padding) for word in words
        )

    def _value_until_end(self, tags: ArgumentTags, text: str = _ANY_TEXT) -> str:
        return self._text_until(tags.padding + tags.end, text) + self._markup(tags.after)

    def _text_until(self, markup: str, text: str = _ANY_TEXT) -> str:
        """Return a grammar rule for free text that matches the Lark regex `text` and is ended by `markup`.

        llguidance's lexer never backtracks, so the text and the literal start of `markup` form one lexeme. If
        `markup` is empty, the rule matches just the text.
        """
        lead, *rest = _SPECIAL.split(self._marker_map.encode(markup))
        if lead and not rest:
            return self._rule(text + _literal(lead), lazy=True)
        return self._rule(text + _literal(lead), lexeme=True) + self._symbols(rest)

    def _markup(self, markup: str) -> str:
        """Return a grammar rule that matches the string `markup`.

        A tag that is a token of the vocabulary, such as `<tool_call>`, is matched by its token id.
        """
        return self._symbols(_SPECIAL.split(self._marker_map.encode(well_formed(markup))))

    def _symbols(self, pieces: Sequence[str]) -> str:
        fields = {"{index}": " /[0-9]{1,4}/", "{key}": " /[A-Za-z_][A-Za-z0-9_.-]{0,63}/"}
        known = fields | {
            marker: f" <[{token_id}]>" for marker, token_id in self._marker_map.token_ids.items()
        }
        return "".join(known.get(piece) or _literal(piece) for piece in pieces)

    def _rule(self, body: str, *, lexeme: bool = False, lazy: bool = False) -> str:
        name = f"{'TEXT' if lexeme else 'rule'}{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return f" {name}"

    def _part(self, part: OutputConstraint) -> str:
        """Register a sub-grammar, and return the Lark reference to it.

        The sub-grammar counts towards MAX_GRAMMAR_BYTES, past which a RequestError is raised.
        """
        self._count(json.dumps(part.value, ensure_ascii=False), part.param)
        self.constraints.append(part)
        return f" @part{len(self.constraints) - 1}"

    def _self_contained(self, schema: object, root: Json, param: str) -> object:
        """Return `schema` with the targets of its `$ref`s copied from `root` into its own `$defs`.

        The result can be compiled without `root`, the tool's whole schema. A schema with no references is
        returned unchanged. `param` names the request field for error messages.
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
        for number, target in enumerate(targets):  # `renamed` appends to the list during the loop.
            own = {k: v for k, v in target.items() if k != "$id"} if isinstance(target, dict) else target
            text = _REFERENCE.sub(renamed, json.dumps(own))
            _check_size(size := size + len(text), param)
            definitions[str(number)] = json.loads(text)
        return {"$ref": "#/$defs/0", "$defs": definitions} if numbers else schema

    def _count(self, text: str, param: str) -> None:
        """Add the length of `text` to the grammar's size, and raise a RequestError past MAX_GRAMMAR_BYTES.

        The error names the request field `param`. The size is checked while the grammar is built, because
        each tool argument gets its own copy of the definitions that it refers to.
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


def _closed_schema(parameters: Json, param: str) -> Json:
    """Return a tool's JSON schema with `additionalProperties: false` added, to forbid undeclared arguments.

    The keyword is not added if the schema already sets it, requires an undeclared argument, or has a keyword
    such as `anyOf` that constrains the whole object. In any case, a top-level `nullable` is removed and
    `type` is set to "object". Another `type` raises a RequestError that names the request field `param`.
    """
    if parameters.get("type", "object") != "object":
        raise RequestError(f"The `type` of `{param}` is not object. Make it that.", param=param)
    parameters = {key: value for key, value in parameters.items() if key not in NULLABLE_KEYWORDS}
    required, properties = parameters.get("required", []), parameters.get("properties", {})
    is_whole = isinstance(required, list) and isinstance(properties, dict)
    is_whole = is_whole and all(str(key) in properties for key in required)
    if is_whole and not _WHOLE_OBJECT_KEYWORDS & parameters.keys():
        return {"additionalProperties": False} | parameters | {"type": "object"}
    return parameters | {"type": "object"}
