"""Every output that the grammar allows is parsed into valid values. The oracle is `jsonschema`."""

import json
import re
from functools import cache

import jsonschema
import numpy as np
import pytest

from daybreak_core.chat.parsers.grammar import OutputConstraint, OutputGrammar
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.grammar_vocabulary import GrammarVocabulary, export_vocabulary
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from daybreak_engine.scheduler.structured_output import GrammarMatcher, ReasoningBudget
from gateway.requests.grammar_process import GrammarChecker
from testkit.schemas import SCHEMAS
from tests.daybreak_core.chat.parsers.replies import END, WRITTEN, Vocabulary, deltas_of, expecting, outcome
from tests.daybreak_core.helpers import RANKS, kimi_model

STRINGS = {
    "type": "object",
    "properties": {
        "free": {"type": "string", "description": "Any."},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "listed": {"enum": ["1", 'a "b"', None]},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "same": {"$ref": "#/properties/code"},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]},
    },
    "required": ["short", "listed", "code", "either", "undeclared"],
}
TOOLS = {"get": STRINGS, "get_order": SCHEMAS["order"], "tree": SCHEMAS["tree"], "now": {}}


@cache
def vocabularies(has_markers):
    vocabulary = Vocabulary(has_markers)
    return vocabulary, GrammarVocabulary(export_vocabulary(vocabulary, len(vocabulary.pieces), [END]))


def compiled(library, expected, text=None, must_call=False):
    grammar = OutputGrammar(
        expected, text, must_call=must_call, params=dict.fromkeys(expected.tools, "tools")
    )
    answer = GrammarChecker(library).answer(
        grammar.lark, [(part.kind, part.value) for part in grammar.constraints]
    )
    assert "error" not in answer, (answer, grammar.lark)
    return answer["grammar"]


def allowed(matcher, reply):
    (row,) = matcher.compute_bitmask(np.array(reply, np.int32))
    return np.flatnonzero(np.unpackbits(row, bitorder="little"))


def random_output(vocabulary, matcher, seed, start="", lures=()):
    """Return a random output that the grammar allows. It soon leaves free text by writing one of `lures`."""
    draw, reply = np.random.default_rng(seed), vocabulary.encode(start)
    weights = np.ones(len(vocabulary.pieces))
    weights[list(b'"]}')], weights[END:] = 30, 20
    pending = []
    while END not in reply[-1:]:
        assert len(reply) < 5000
        options = allowed(matcher, reply)
        if not pending and lures and ord("\t") in options and len(options) > 100 and draw.random() < 0.3:
            pending = vocabulary.encode(draw.choice(lures))
        pending = pending if pending and pending[0] in options else []
        chances = weights[options] / weights[options].sum()
        reply.append(pending.pop(0) if pending else int(draw.choice(options, p=chances)))
    return reply


def accepts(vocabulary, library, grammar, text):
    token_ids = vocabulary.encode(text + "<end>")
    return library.matcher(grammar).try_consume_tokens(token_ids[:-1]) == len(token_ids) - 1 and (
        END in allowed(GrammarMatcher(library, grammar), token_ids[:-1])
    )


def as_turn(name, calls="", text=""):
    return (
        f"{text}<|close|>response<|sep|>{calls}<|close|>message<|sep|>" if name == "kimi_k3" else text + calls
    )


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", WRITTEN)
def test_forced_calls_fit_their_schemas(name, has_markers):
    vocabulary, library = vocabularies(has_markers)
    expected = expecting(vocabulary, name, "inside", tools=TOOLS, enforced_tools=TOOLS)
    grammar, tags = compiled(library, expected, must_call=True), expected.tool_call_format.tags
    lures = [tags.padding + tags.end] if tags else []
    for seed in range(2):
        reply = random_output(
            vocabulary,
            GrammarMatcher(library, grammar),
            seed,
            "Hm" + expected.reasoning_format.ends[0],
            lures,
        )
        thinking, text, calls, reason = outcome(deltas_of(vocabulary, expected, reply))
        assert (thinking, text, reason) == ("Hm", "", "tool_calls")
        for tool, arguments in calls:
            jsonschema.validate(arguments, TOOLS[tool])
            assert tool != "now" or arguments == {}


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", WRITTEN)
def test_which_replies_each_choice_of_tools_allows(name, has_markers):
    vocabulary, library = vocabularies(has_markers)
    good = WRITTEN[name]
    bad, unknown = re.sub(r"\b3\b", "true", good), good.replace("now", "new")
    replies = [
        as_turn(name, good),
        as_turn(name, good, "So. "),
        as_turn(name, text="So."),
        as_turn(name, text="7"),
    ]
    replies += [as_turn(name, bad), as_turn(name, unknown)]

    def verdicts(text=None, must_call=False, **options):
        grammar = compiled(library, expecting(vocabulary, name, **options), text, must_call)
        return "".join("y" if accepts(vocabulary, library, grammar, reply) else "-" for reply in replies)

    assert verdicts(must_call=True, enforced_tools=["find", "now"]) == "y-----"
    assert verdicts(must_call=True, enforced_tools=["find", "now"], one_call=True) == "------"
    assert verdicts(enforced_tools=["find"]) == "yyyy--"
    assert verdicts(enforced_tools=["now"]) == "yyyyy-"
    assert verdicts(OutputConstraint("regex", r"\d", "regex"), enforced_tools=["find"]) == "y--y--"


@pytest.mark.parametrize("name", SCHEMAS)
def test_json_fits_its_schema(name):
    vocabulary, library = vocabularies(True)
    expected = expecting(vocabulary, None, "before", has_structured_output=True)
    grammar = compiled(library, expected, OutputConstraint("json_schema", SCHEMAS[name], "schema"))
    for seed in range(2):
        reply = random_output(
            vocabulary, GrammarMatcher(library, grammar), seed, "<think>a</think>\n\n" * (seed % 2)
        )
        _, text, _, _ = outcome(deltas_of(vocabulary, expected, reply))
        jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("regex", r"^a/\d+$", ["a/12"], ["a/", "a/1 ", "a/\u0663"]),
        ("choice", ["", "é\n", 'a"\\/\x7f', "<think>"], ["", "é\n", 'a"\\/\x7f', "<\0think>"], ["é"]),
        ("choice", list(map(str, range(5000))), ["4", "4999"], ["5000"]),
        ("grammar", 'start: "(" start* ")"', ["(()())"], ["(()"]),
        ("grammar", 'root ::= "x" [0-9]+ ("," root)?', ["x1,x22"], ["x1,"]),
        ("json_schema", {}, ['{ "a": 1 }', '[\n    "<\0think>"\n]'], [" 1", "[  1]", "[\n\n1]", '"<think>"']),
        ("json_schema", {"items": {"format": "path"}, "propertyNames": {"type": "string"}}, ['["a"]'], []),
        ("json_schema", {"properties": {"format": {"format": "date"}}}, ["{}"], ['{"format": "a"}']),
        ("json_schema", {"x-guidance": {"whitespace_pattern": " +"}}, ["[ ]"], ["[  ]", f"[\n{' ' * 33}]"]),
    ],
)
def test_each_kind_of_format(kind, value, good, bad):
    vocabulary, library = vocabularies(True)
    grammar = compiled(library, expecting(vocabulary, None), OutputConstraint(kind, value, "format"))
    assert [text for text in good + bad if accepts(vocabulary, library, grammar, text)] == good


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf"),
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {"a<b": {}}}, "a<b"),
        ({"properties": []}, "properties"),
        ({"required": [1]}, "required"),
        ({"type": "array"}, "type"),
        ({"properties": {str(n): {"$ref": "#"} for n in range(1000)}}, "1,048,576 bytes"),
        (
            {
                "properties": {str(n): {"$ref": "#/$defs/2000"} for n in range(100)},
                "$defs": {"0": {"type": "string"}}
                | {str(n + 1): {"$ref": f"#/$defs/{n}"} for n in range(2000)},
            },
            "1,048,576 bytes",
        ),
    ],
)
def test_what_separate_elements_cannot_keep_is_refused(schema, named):
    vocabulary, library = vocabularies(True)
    with pytest.raises(RequestError, match=named):
        compiled(library, expecting(vocabulary, "glm47", tools={"f": schema}, enforced_tools=["f"]))


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", [None, "kimi_k3"])
@pytest.mark.parametrize("place", ["before", "inside"])
def test_reasoning_ends_at_its_budget(name, place, has_markers):
    vocabulary, library = vocabularies(has_markers)
    expected = expecting(vocabulary, name, place, tools={"now": {}})
    start, end = (
        expected.reasoning_format.start * (place == "before"),
        vocabulary.encode(expected.reasoning_format.ends[0]),
    )
    reply = vocabulary.encode(start + "é")
    for grammar in ("", compiled(library, expected, OutputConstraint("regex", "a", "regex"))):
        matcher = GrammarMatcher(library, grammar, ReasoningBudget(len(reply), start.encode(), end))
        rows = matcher.compute_bitmask(np.array(reply[:-2], np.int32), [*reply[-2:], *end])
        counts = np.unpackbits(rows, axis=1).sum(axis=1).tolist()
        assert min(counts[:2]) > 1 and counts[2:-1] == [1] * len(end)
        assert ord("a") in allowed(matcher, reply + end)


def test_forced_text_comes_in_a_tiktoken_vocabularys_own_tokens(tmp_path):
    tokenizer, text = load_tokenizer(kimi_model(tmp_path)), "The message <|sep|> 日本語 don't"
    end = tokenizer.special_tokens["[EOS]"]
    library = GrammarVocabulary(export_vocabulary(tokenizer, RANKS + 300, [end]), tokenizer)
    matcher, reply = GrammarMatcher(library, f'start: "{text}" <|sep|>'), []
    while end not in reply:
        reply.append(int(allowed(matcher, reply)[-1]))
    assert reply == [*tokenizer.encode_plain(text), tokenizer.special_tokens["<|sep|>"], end]


def test_a_tokenizer_that_changes_forced_text_is_not_followed():
    vocabulary = Vocabulary()
    vocabulary.encode_plain = lambda text: vocabulary.encode(" " + text)  # As SentencePiece does.
    library = GrammarVocabulary(export_vocabulary(vocabulary, len(vocabulary.pieces), [END]), vocabulary)
    assert allowed(GrammarMatcher(library, 'start: "ab"'), []).tolist() == [ord("a")]


def test_a_long_forced_text_comes_out_exactly_and_is_tokenized_a_little_at_a_time(tmp_path, monkeypatch):
    tokenizer, text = load_tokenizer(kimi_model(tmp_path)), "The message 日本語🙂 " * 200
    end, expected, sizes = tokenizer.special_tokens["[EOS]"], tokenizer.encode_plain(text), []
    library = GrammarVocabulary(export_vocabulary(tokenizer, RANKS + 300, [end]), tokenizer)
    encode = tokenizer.encode_plain
    monkeypatch.setattr(
        tokenizer, "encode_plain", lambda text: sizes.append(len(text.encode())) or encode(text)
    )
    matcher, reply = GrammarMatcher(library, f'start: "{text}"'), []
    while end not in reply[-1:]:
        reply.append(int(allowed(matcher, reply)[-1]))
    assert tokenizer.decode(reply[:-1]) == text and reply[:3] == expected[:3]
    assert max(sizes) <= 2048 < len(text.encode())
