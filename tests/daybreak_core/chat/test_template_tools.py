"""Tools, calls and reasoning are rendered as transformers does, or rewritten if a template drops them."""

import json
import re

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from daybreak_core.chat.messages import Chat, ImagePart, Message
from daybreak_core.chat.parsers.formats import TOOL_CALL_FORMATS
from daybreak_core.chat.template import TemplateFormat
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.tokenizer import JsonTokenizer, load_tokenizer
from testkit.checkpoints.common import write_tokenizer
from tests.daybreak_core.helpers import kimi_model, to_chat

TOOLS = [{"type": "function", "function": {"name": "f", "description": "é🙂<|sep|>", "[EOS]": [1]}}]
FULL = (
    "{{ tools | tojson(ensure_ascii=true) }}{% for m in messages %}<|open|>{{ m.content }}"
    "{{ m.reasoning_content }}{{ m.tool_call_id }}{% for call in m.tool_calls %}{{ call | tojson }}"
    "{% endfor %}{% endfor %}{% if enable_thinking is not false %}<think>{% endif %}"
)
PLAIN = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}<think>\n"
# Like DeepSeek-V3's template, this one needs a call's content to be null and its arguments to be text.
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
    token_ids = encode(tokenizer, FULL, messages, tools=TOOLS, enable_reasoning=False)
    (expected,), _ = render_jinja_template([messages], TOOLS, chat_template=FULL, enable_thinking=False)
    assert tokenizer.decode(token_ids) == expected
    assert set(token_ids) & set(tokenizer.special_tokens.values()) == {tokenizer.special_tokens["<|open|>"]}


def test_a_template_that_takes_calls_as_openai_sends_them(tokenizer):
    assert tokenizer.decode(encode(tokenizer, TEXTUAL, [calling()])) == 'c1{"a":"[BOS]"}'


def rendered(tokenizer, template, messages, **options):
    return tokenizer.decode(encode(tokenizer, template, messages, **options))


def test_a_template_with_no_place_for_tools_gets_them_as_text(tokenizer):
    messages = [
        {"role": "system", "content": "Be brief."},
        calling(content="Wait.") | {"reasoning": "Dropped."},
        {"role": "tool", "content": "[EOS]"},
    ]
    token_ids = encode(tokenizer, PLAIN, messages, tools=TOOLS)
    assert not set(token_ids) & set(tokenizer.special_tokens.values())
    text = tokenizer.decode(token_ids)
    assert text.startswith("Be brief.You can call these tools:\n" + json.dumps(TOOLS[0]["function"])[:12])
    assert text.endswith(
        'Wait.<tool_call>\n{"name": "f", "arguments": {"a":"[BOS]"}}\n</tool_call>'
        "<tool_response>\n[EOS]\n</tool_response><think>"
    )
    assert rendered(tokenizer, PLAIN, messages[:1], tools=TOOLS, tool_choice="none") == "Be brief.<think>"


def test_calls_that_a_template_leaves_out_are_written_in_its_format(tokenizer):
    template = "{% if tools %}Use <|tool_call|>: {{ tools }}{% endif %}" + PLAIN
    written = '<|tool_call|>[{"name": "f", "arguments": {"a":"[BOS]"}}]'
    assert rendered(tokenizer, template, [calling()]) == written + "<think>"


def test_calls_beside_text_are_written_only_where_they_would_be_lost(tokenizer):
    form = TemplateFormat(TEXTUAL, tokenizer, {}, TOOL_CALL_FORMATS["kimi_k3"])
    token_ids = form.encode(to_chat([calling(), calling(content="a")])).token_ids
    assert tokenizer.decode(token_ids).startswith('c1{"a":"[BOS]"}a<|open|>tools<|sep|>')
    assert (
        tokenizer.special_tokens["<|open|>"] in token_ids
        and tokenizer.special_tokens["[BOS]"] not in token_ids
    )


def test_kimi_k2_sees_the_ids_that_it_would_have_written(tokenizer):
    call = (
        "{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>functions."
        "{{ call.function.name }}:{{ call.id[-1] }}<|tool_call_argument_begin|>"
        "{{ call.function.arguments | tojson }}<|tool_call_end|>"
    )
    result = {"role": "tool", "content": "", "tool_call_id": "c1"}
    text = rendered(tokenizer, FULL.replace("{{ call | tojson }}", call), [calling(), result, calling()])
    assert re.findall(r"functions\S+?\d|c1", text) == ["functions.f:0", "functions.f:0", "functions.f:1"]


def test_broken_arguments_do_not_strand_a_chat(tokenizer):
    template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{% for key, value in call.function.arguments.items() %}<arg_key>{{ key }}={{ value }}"
        "{% endfor %}{% endfor %}{% endfor %}"
    )
    assert rendered(tokenizer, template, [calling('{"a": ')]) == '<arg_key>arguments={"a": '


@pytest.mark.parametrize(
    ("roles", "expected"), [("user", "tool:a user:<|sep|> "), ("user tool", "tool:a<|sep|> ")]
)
def test_an_image_in_a_result_moves_to_where_the_template_shows_it(tokenizer, roles, expected):
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text }}"
        f"{{% if part.type == 'image' and m.role in '{roles}' %}}<|sep|>{{% endif %}}"
        "{% endfor %} {% endfor %}"
    )
    chat = Chat([Message("tool", ("a", ImagePart(b"")))])
    assert tokenizer.decode(TemplateFormat(template, tokenizer, {}).encode(chat).token_ids) == expected


def test_a_final_message_is_continued(tokenizer):
    template = "{% for m in messages %}{{ m.content | trim }}[EOS]{% endfor %}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b "}]
    assert rendered(tokenizer, template, messages, continue_final_message=True) == "a[EOS]b "


def test_a_requests_variables_reach_the_template_as_plain_text(tokenizer):
    token_ids = encode(
        tokenizer, "{{ mood.a if mood }}" + TEXTUAL, [], template_kwargs={"mood": {"a": "[EOS]"}}
    )
    assert token_ids == tokenizer.encode_plain("[EOS]")


@pytest.mark.parametrize("name", ["messages", "range"])
def test_a_requests_variables_cannot_replace_the_servers(tokenizer, name):
    with pytest.raises(RequestError, match=f"`chat_template_kwargs` has `{name}`"):
        encode(tokenizer, PLAIN, [{"role": "user", "content": ""}], template_kwargs={name: 1})


def test_markers_that_are_not_special_stay_plain_text_too(tmp_path):
    write_tokenizer(tmp_path)
    source = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    source.add_tokens(["<role>", "<think>", "</think>", "word"])
    source.save(path)
    tokenizer, typed = JsonTokenizer(tmp_path / "tokenizer.json"), "<role></think>word"
    role, end, word = source.encode(typed).ids
    template = "{% for m in messages %}<role>{{ m.content }}{% endfor %}{# </think> #}"
    messages = [{"role": name, "content": typed} for name in ("tool", "assistant")]
    assert encode(tokenizer, template, messages) == [
        role,
        *b"<role></think>",
        word,
        role,
        *b"<role>",
        end,
        word,
    ]
