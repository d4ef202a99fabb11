"""Keywords of OpenAPI and of other drafts are enforced or refused, and never skipped."""

import copy
import json

import pytest

from daybreak_core.chat.parsers.grammar import OutputConstraint
from tests.daybreak_core.chat.parsers.replies import WRITTEN, deltas_of, expecting, outcome
from tests.daybreak_core.chat.parsers.test_grammar import accepts, as_turn, compiled, vocabularies

TEXT = {"type": "string"}
NULLABLE = {"nullable": True}
DRAFT4, DRAFT7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
DEFINED = {"$defs": {"text": TEXT}}


def grammar_of(schema):
    vocabulary, library = vocabularies(True)
    part = OutputConstraint("json_schema", json.loads(json.dumps(schema)), "schema")
    return compiled(library, expecting(vocabulary, None), part)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | NULLABLE, ["a", None], [1]),
        (TEXT | {"nullable": False}, ["a"], [None]),
        (TEXT | {"x-nullable": True}, ["a", None], [1]),
        (TEXT | NULLABLE | {"enum": ["a"]}, ["a", None], ["b"]),
        (NULLABLE | {"const": 1}, [1, None], [2]),
        (NULLABLE | DEFINED | {"$ref": "#/$defs/text"}, ["a", None], [1]),
        (NULLABLE | DEFINED | {"allOf": [{"$ref": "#/$defs/text"}]}, ["a", None], [1]),
        (NULLABLE | {"anyOf": [TEXT, {"type": "integer"}]}, ["a", 1, None], [True]),
        (NULLABLE | {"oneOf": [TEXT, {"type": "integer"}]}, ["a", 1, None], [True]),
        ({"type": "array", "items": TEXT | NULLABLE}, [["a", None]], [None, [1]]),
        ({"type": "object", "additionalProperties": TEXT | NULLABLE}, [{"a": None}], [{"a": 1}]),
        ({"$ref": "#/components/a", "components": {"a": TEXT | NULLABLE}}, ["a", None], [1]),
        (
            {"properties": {"a": NULLABLE | {"items": TEXT}, "b": {"$ref": "#/properties/a/items"}}},
            [{"a": None, "b": "x"}],
            [{"b": None}],
        ),
        ({"properties": {"nullable": {"const": TEXT | NULLABLE}}}, [{"nullable": TEXT | NULLABLE}], []),
        (DRAFT4 | {"const": 1}, [1], [2]),
        (DRAFT7 | {"prefixItems": [TEXT], "items": False}, [["a"]], [[1], ["a", "b"]]),
        (DRAFT7 | {"$ref": "#a", "definitions": {"text": TEXT | {"$id": "#a"}}}, ["a"], [1]),
        (DRAFT7 | DEFINED | {"items": {"$id": "#/items", "$ref": "#/$defs/text"}}, [["a"]], [[1]]),
        ({"properties": {"a": TEXT | {"required": True}}}, [{"a": "x"}], [{}]),
        ({"type": "integer", "divisibleBy": 2}, [4], [3]),
        (TEXT | {"contentEncoding": "base64"}, ["YQ==", ""], ["a b!", "YQ"]),
    ],
)
def test_which_values_a_schema_allows(schema, good, bad):
    grammar = grammar_of(schema)
    assert [value for value in good + bad if accepts(*vocabularies(True), grammar, json.dumps(value))] == good


@pytest.mark.parametrize(
    "rule",
    [
        {"dependentRequired": {"a": ["b"]}},
        {"unevaluatedProperties": False},
        {"contains": TEXT},
        {"formatMinimum": "2020-01-01"},
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused_under_any_draft(rule):
    with pytest.raises(AssertionError, match=rf"'error': '[^']*{next(iter(rule))}"):
        grammar_of(DRAFT4 | rule)


def read_call(name, properties, city, **options):
    """Parse a call whose `city` is this text. Return its arguments, the parser's config and the output."""
    vocabulary, _ = vocabularies(True)
    tools = {"find": NULLABLE | {"properties": copy.deepcopy(properties)}, "now": {}}
    text = WRITTEN[name].replace('"12"', city).replace("12", city)
    if city == "null":
        text = text.replace('string="true"', 'string="false"').replace('type="string"', 'type="null"')
    expected, text = expecting(vocabulary, name, tools=tools, **options), as_turn(name, text)
    return (
        outcome(deltas_of(vocabulary, expected, vocabulary.encode(text + "<end>")))[2][0][1],
        expected,
        text,
    )


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("enforced", [["find", "now"], []])
def test_a_nullable_argument_may_be_null(name, enforced):
    properties = {"city": TEXT | NULLABLE, "days": {"type": "integer"} | NULLABLE}
    arguments, expected, text = read_call(name, properties, "null", enforced_tools=enforced)
    assert arguments == {"city": None, "days": 3}
    vocabulary, library = vocabularies(True)
    assert accepts(vocabulary, library, compiled(library, expected, must_call=True), text)


@pytest.mark.parametrize(
    "schema",
    [
        TEXT | NULLABLE,
        {"oneOf": [TEXT, {"type": "null"}]},
        {"anyOf": [TEXT], "x-order": 1},
        {"$ref": "#/properties/town", "maxLength": 9},
    ],
)
def test_digits_stay_a_string_where_the_schema_allows_no_number(schema):
    assert read_call("qwen3_coder", {"city": schema, "town": TEXT}, "12")[0] == {"city": "12", "days": 3}
