"""A tool-call or reasoning format is used only if it parses what the chat template renders."""

import pytest

from daybreak_core.chat.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS, ReasoningFormat
from daybreak_core.chat.template import TemplateFormat
from daybreak_core.tokenizer.tokenizer import JsonTokenizer
from testkit.checkpoints.common import write_tokenizer

JSON_CALL = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'


def elements(element):
    return "{% for key, value in call.arguments.items() %}" + element + "{% endfor %}"


def template(each_call="", thinking="", notice=""):
    thinking = thinking.replace("THOUGHT", "{{ m.reasoning_content }}")
    return (
        "{% if tools %}{{ tools | tojson }}" + notice + "{% endif %}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}" + thinking + "{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls | map(attribute='function') %}" + each_call + "{% endfor %}"
        "<|eos|>{% endfor %}"
    )


FUNCTION = (
    "<function={{ call.name }}>" + elements("<parameter={{ key }}>{{ value }}</parameter>") + "</function>"
)
INVOKE = '<invoke name="{{ call.name }}">' + elements("<{{ key }}>{{ value }}</{{ key }}>") + "</invoke>"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return JsonTokenizer(folder / "tokenizer.json")


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(template(f"<seed:tool_call>{FUNCTION}</seed:tool_call>"), id="like Seed-OSS"),
        pytest.param(template(f"<tool_call>{INVOKE}</tool_call>"), id="like MiniMax-M3"),
        pytest.param(
            template(f"<tool_calls>[{JSON_CALL}]</tool_calls>", notice="<tool_call>"), id="like Apriel"
        ),
        pytest.param(template(notice="Write <call><parameter=a>"), id="only part of a format"),
        pytest.param(
            template(
                "{{ '<tool_call>' if loop.first else ',' }}" + JSON_CALL + "{{ '</tool_call>' if loop.last }}"
            ),
            id="only the first call fits",
        ),
    ],
)
def test_a_format_that_only_shares_markers_is_not_used(tokenizer, source):
    assert TemplateFormat(source, tokenizer, {}).tool_call_format is None


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("hermes", template(f"<tool_call>\n{JSON_CALL}\n</tool_call>\n")),
        ("hermes", template(f"<tool_call>{JSON_CALL}</tool_call>", notice="Never write <parameter=a>.")),
        ("qwen3_coder", template(f"<tool_call>{FUNCTION}</tool_call>")),
        ("granite", template(notice="Begin with <|tool_call|>.")),
    ],
)
def test_the_format_that_parses_the_rendered_calls_is_used(tokenizer, name, source):
    assert TemplateFormat(source, tokenizer, {}).tool_call_format is TOOL_CALL_FORMATS[name]


@pytest.mark.parametrize("form", TOOL_CALL_FORMATS.values(), ids=TOOL_CALL_FORMATS)
def test_each_format_is_detected_from_its_own_calls(tokenizer, form):
    values = [("lookup", {"key": "probe_first", "count": 3}), ("search", {"key": "probe_second"})]
    calls = [(name, str(arguments).replace("'", '"'), arguments) for name, arguments in values]
    source = template("{% if loop.last %}{{ written[loop.length] }}{% endif %}")
    assert (
        TemplateFormat(
            source, tokenizer, {"written": [form.write(calls[:n]) for n in range(3)]}
        ).tool_call_format
        is form
    )


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        ("<think>\nTHOUGHT\n</think>\n\n", REASONING_FORMATS["qwen3"]),
        ("{# It drops all up to </think>. #}", REASONING_FORMATS["qwen3"]),
        (
            "{# </think> #}<seed:think>THOUGHT</seed:think>",
            ReasoningFormat("<seed:think>", ("</seed:think>",)),
        ),
        ("{# </think> #}Steps: THOUGHT [FINAL]", None),
    ],
)
def test_reasoning_is_marked_as_the_template_renders_it(tokenizer, thinking, expected):
    assert TemplateFormat(template(thinking=thinking), tokenizer, {}).reasoning_format == expected
