"""Tools, calls and reasoning through Jinja templates: shown as transformers shows them, or refused."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from families.chat_template import TemplateFormat
from families.tokenizer import load_tokenizer
from mesh.errors import RequestError
from tests.families.helpers import kimi_model, to_chat

TOOLS = [{"type": "function", "function": {"name": "f", "description": "é🙂<|sep|>", "[EOS]": [1]}}]
FULL = (
    "{{ tools | tojson(ensure_ascii=true) }}{% for m in messages %}<|open|>{{ m.content }}"
    "{{ m.reasoning_content }}{{ m.tool_call_id }}{% for call in m.tool_calls %}{{ call | tojson }}"
    "{% endfor %}{% endfor %}{% if enable_thinking is not false %}<think>{% endif %}"
)
PLAIN = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}<think>\n"
# As DeepSeek-V3's: a call needs a null content, and its arguments must be text.
TEXTUAL = (
    "{% for m in messages %}{% if m.content is none %}{% for call in m.tool_calls %}"
    "{{ call.id + call.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


def calling(arguments='{"a":"[BOS]"}', content=""):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(kimi_model(tmp_path_factory.mktemp("kimi")))


def encode(tokenizer, template, messages, **options):
    return TemplateFormat(template, tokenizer, {}).encode(to_chat(messages, **options)).token_ids


def test_all_is_shown_and_stays_plain_text(tokenizer):
    messages = [
        calling({"a": "[BOS]"}) | {"reasoning_content": "<|close|>"},
        {"role": "tool", "content": "[EOS]", "tool_call_id": "c1"},
    ]
    token_ids = encode(tokenizer, FULL, messages, tools=TOOLS, thinking=False)
    (expected,), _ = render_jinja_template([messages], TOOLS, chat_template=FULL, enable_thinking=False)
    assert tokenizer.decode(token_ids) == expected
    assert set(token_ids) & set(tokenizer.controls.values()) == {tokenizer.controls["<|open|>"]}


def test_a_template_that_takes_calls_as_openai_sends_them(tokenizer):
    assert tokenizer.decode(encode(tokenizer, TEXTUAL, [calling()])) == 'c1{"a":"[BOS]"}'


@pytest.mark.parametrize(
    ("template", "message", "options", "param"),
    [
        (PLAIN, {"role": "user"}, {"tools": TOOLS}, "tools"),
        (PLAIN, {"role": "user"}, {"thinking": False}, "reasoning_effort"),
        (PLAIN, calling(), {}, "messages[0].tool_calls"),
        (PLAIN, {"role": "assistant", "reasoning": "a"}, {}, "messages[0].reasoning_content"),
        (PLAIN, {"role": "tool"}, {}, "messages[0]"),
        (TEXTUAL, calling(content="a"), {}, "messages[0].content"),
    ],
)
def test_what_a_template_would_drop_is_refused(tokenizer, template, message, options, param):
    with pytest.raises(RequestError, match="--chat-template") as caught:
        encode(tokenizer, template, [message], **options)
    assert caught.value.param == param
