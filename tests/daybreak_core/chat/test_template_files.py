"""Checks which of a model's chat templates is used, and the time that it shows, against transformers."""

import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from transformers import AutoTokenizer, Idefics3Processor

from daybreak_core.chat.template import TemplateFormat, load_chat_format
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from testkit.checkpoints.common import write_json, write_tokenizer
from tests.daybreak_core.helpers import described, to_chat

QUESTION = [{"role": "user", "content": "Why?"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
# Like Hermes' template, this one fails without tools.
TOOL_USE = "{% for tool in tools %}{{ tool.function.name }} in <tool_call>:{% endfor %}" + TURNS


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "additional_chat_templates").mkdir()
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    return tmp_path


def write(folder, files):
    for name, template in files.items():
        if name.endswith(".json"):
            write_json(folder / name, {"chat_template": template})
        else:
            (folder / name).write_text(template)


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


def rendered(folder, image_token_id=None, messages=QUESTION, **options):
    model = described(folder, "llama", image_token_id)
    tokenizer = load_tokenizer(model)
    return tokenizer.decode(load_chat_format(model, tokenizer).encode(to_chat(messages, **options)).token_ids)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": named(rag="x", default=TURNS, tool_use=TOOL_USE)},
        {"tokenizer_config.json": {"default": TURNS, "tool_use": TOOL_USE}},
        {"chat_template.jinja": TURNS, "additional_chat_templates/tool_use.jinja": TOOL_USE},
        {
            "tokenizer_config.json": named(default="old" + TURNS, tool_use="old" + TOOL_USE),
            "additional_chat_templates/default.jinja": TURNS,
            "additional_chat_templates/tool_use.jinja": TOOL_USE,
        },
    ],
)
def test_a_tool_use_template_is_used_when_there_are_tools(folder, files):
    write(folder, files)
    oracle = AutoTokenizer.from_pretrained(folder)
    expected = oracle.apply_chat_template(QUESTION, tools=TOOLS, tokenize=False)
    assert rendered(folder, tools=TOOLS) == expected == "f in <tool_call>:Why?"
    assert rendered(folder) == oracle.apply_chat_template(QUESTION, tokenize=False) == "Why?"
    assert rendered(folder, tools=TOOLS, tool_choice="none") == "Why?"


def test_a_tool_use_template_alone_serves_chats_with_tools(folder):
    write(folder, {"tokenizer_config.json": named(tool_use=TOOL_USE)})
    assert rendered(folder, tools=TOOLS) == "f in <tool_call>:Why?"
    with pytest.raises(RequestError, match="only a `tool_use` chat template"):
        rendered(folder)


def test_a_template_that_needs_tools_may_be_the_only_one(folder):
    write(folder, {"chat_template.jinja": TOOL_USE})
    assert (rendered(folder, tools=TOOLS), rendered(folder)) == ("f in <tool_call>:Why?", "Why?")


@pytest.mark.parametrize(("value", "cause"), [(named(rag=TURNS), "named rag"), ([1], "neither a template")])
def test_templates_that_cannot_be_chosen_from_are_refused(folder, value, cause):
    write(folder, {"tokenizer_config.json": value})
    with pytest.raises(SetupError, match=cause):
        rendered(folder)


def test_a_text_model_prefers_its_tokenizers_files(folder):
    names = ["chat_template.jinja", "tokenizer_config.json"]
    write(folder, {name: name + TURNS for name in (*names, "chat_template.json")})
    for name in names:
        expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, tokenize=False)
        assert rendered(folder) == expected == name + "Why?"
        (folder / name).unlink()


def test_a_vision_model_prefers_its_processors_files(folder):
    names = ["processor_config.json", "chat_template.json", "chat_template.jinja"]
    write(folder, {name: name + TURNS for name in (*names, "tokenizer_config.json")})
    for name in names:
        expected = Idefics3Processor.get_processor_dict(folder)[0]["chat_template"]
        assert rendered(folder, image_token_id=263) == expected.replace(TURNS, "Why?") == name + "Why?"
        (folder / name).unlink()


def test_a_template_gets_the_variables_and_filters_of_transformers(folder):
    template = "{{ boi_token }}{{ {'b': 1, 'a': 2} | tojson(false, none, (',', ':'), true) }}"
    template += "{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}"
    settings = {"chat_template": template, "extra_special_tokens": {"boi_token": "<image>"}}
    write_json(folder / "tokenizer_config.json", settings)
    messages = [{"role": "assistant", "content": "So.", "reasoning_content": "Hm."}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
    assert rendered(folder, messages=messages) == expected == '<image>{"a":2,"b":1}Hm.So.'


def test_a_template_shows_the_time_of_its_request(folder):
    tokenizer = load_tokenizer(described(folder, "llama"))
    chat_format = TemplateFormat("{{ strftime_now('%A %d %b %Y %H:%M %s %%s') }} " + TURNS, tokenizer, {})
    token_ids = chat_format.encode(to_chat(QUESTION, created=86_399)).token_ids
    assert tokenizer.decode(token_ids) == "Thursday 01 Jan 1970 23:59 86399 %s Why?"


def test_the_hosts_time_zone_and_locale_do_not_change_a_prompt(folder):
    program = (
        "import pathlib, sys\n"
        "from daybreak_core.chat.messages import Chat, Message\n"
        "from daybreak_core.chat.template import TemplateFormat\n"
        "from daybreak_core.tokenizer.tokenizer import JsonTokenizer\n"
        "tokenizer = JsonTokenizer(pathlib.Path(sys.argv[1]))\n"
        "encoded = TemplateFormat(sys.argv[2], tokenizer, {}).encode(Chat([Message('user', ('.',))]))\n"
        "print(tokenizer.decode(encoded.token_ids), end='')"
    )
    command = [
        sys.executable,
        "-c",
        program,
        folder / "tokenizer.json",
        "{{ strftime_now('%B %H') }}" + TURNS,
    ]
    before = datetime.now(UTC)
    shown = subprocess.check_output(command, env=os.environ | {"TZ": "EAST-13", "LC_ALL": "de_DE.UTF-8"})
    assert shown.decode() in {f"{time:%B %H}." for time in (before, datetime.now(UTC))}
