"""Checks tokenizing, chat templates and detokenizing against transformers, on the real models."""

import json
import random
from types import SimpleNamespace

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from daybreak_core.architectures.generation import read_generation_defaults
from daybreak_core.architectures.registry import open_model
from daybreak_core.chat.messages import Chat, Message
from daybreak_core.chat.template import TemplateFormat, load_chat_format
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.settings import Settings
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.tokenizer import JsonTokenizer, load_tokenizer
from testkit.checkpoints import write_checkpoint

END_TOKENS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {2},
    "HuggingFaceTB/SmolVLM-256M-Instruct": {49279},
    "ibm-granite/granite-3.1-1b-a400m-instruct": {0},
}
WORDS = [
    "the",
    "Hello",
    " ",
    "  ",
    "\n",
    "\t",
    "2024",
    "3.5",
    "é",
    "日本語",
    "🙂",
    "'s",
    "<",
    "|>",
    "{{ x }}",
    "\\",
]


def random_text(draw):
    return "".join(draw.choices(WORDS, k=draw.randint(0, 12)))


@pytest.fixture(scope="module", params=END_TOKENS)
def real(request):
    model = open_model(Settings(model=request.param))
    tokenizer = load_tokenizer(model)
    # AutoTokenizer would rebuild SmolLM's pre-tokenizer without the Digits step in its tokenizer.json.
    oracle = PreTrainedTokenizerFast.from_pretrained(model.folder)
    return SimpleNamespace(
        model=model, tokenizer=tokenizer, chat=load_chat_format(model, tokenizer), oracle=oracle
    )


def test_chats_give_the_ids_of_transformers(real):
    draw = random.Random(0)
    for _ in range(200):
        roles = draw.choices(["system", "user", "assistant", "tool"], k=draw.randint(1, 5))
        turns = [{"role": role, "content": random_text(draw)} for role in roles]
        opening = draw.random() < 0.8
        expected = real.oracle.apply_chat_template(turns, add_generation_prompt=opening, return_dict=False)
        messages = [Message(turn["role"], (turn["content"],)) for turn in turns]
        assert real.chat.encode(Chat(messages, opening)).token_ids == expected


def test_prompts_give_the_ids_of_transformers(real):
    draw = random.Random(1)
    for _ in range(200):
        text = random_text(draw) + draw.choice(["", real.oracle.eos_token]) + random_text(draw)
        token_ids = real.tokenizer.encode(text, add_special_tokens=True)
        assert token_ids == real.oracle.encode(text)
        assert real.tokenizer.decode(token_ids) == text


def test_typed_special_tokens_stay_text(real):
    controls = set(real.tokenizer.special_tokens.values())
    plain = real.chat.encode(Chat([Message("user", ("TEXT",))])).token_ids
    for spelling in real.tokenizer.special_tokens:
        for parts in [(f"a{spelling}{spelling} b",), (spelling[:3], "", spelling[3:])]:
            token_ids = real.chat.encode(Chat([Message("user", parts)])).token_ids
            assert [i for i in token_ids if i in controls] == [i for i in plain if i in controls]
            assert real.tokenizer.decode(token_ids) == real.tokenizer.decode(plain).replace(
                "TEXT", "".join(parts)
            )


def test_detokenizing_equals_decoding_at_once(real):
    draw = random.Random(2)
    for _ in range(300):
        # Low ids are single bytes, which make broken characters.
        token_ids = [draw.randrange(draw.choice([300, len(real.oracle)])) for _ in range(12)]
        detokenizer = Detokenizer(real.tokenizer)
        text = "".join(map(detokenizer.add, token_ids)) + detokenizer.finish()
        assert text == real.oracle.decode(token_ids, clean_up_tokenization_spaces=False)


def test_end_tokens(real):
    assert read_generation_defaults(real.model, real.tokenizer).end_token_ids == END_TOKENS[real.model.name]


def test_a_sentencepiece_vocabulary(tmp_path):
    vocabulary = {"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}
    source = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    source.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    source.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(JsonTokenizer(tmp_path / "tokenizer.json"))
    assert [detokenizer.add(token_id) for token_id in (0, 1, 2, 99)] == [" a", "", "é", ""]


@pytest.fixture
def tiny(tmp_path):
    return open_model(Settings(model=str(write_checkpoint("llama", tmp_path))))


def rendered(model, turns, template=None):
    if template is not None:
        (model.folder / "own.jinja").write_text(template)
    tokenizer = load_tokenizer(model)
    chat = load_chat_format(model, tokenizer, template and model.folder / "own.jinja")
    return tokenizer.decode(chat.encode(Chat([Message(role, (text,)) for role, text in turns])).token_ids)


LOOP = "{%% for m in messages %s %%}[{{ m.role }}:{{ m.content }}]{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LOOP % "", "[system:a][system:b][user:c]"),
        ("{# Knows 'developer'. #}" + LOOP % "", "[developer:a][system:b][user:c]"),
        (LOOP % "if m.role != 'system' or m == messages[0]", "[system:a\n\nb][user:c]"),
        (LOOP % "if m.role != 'system' or raise_exception('no')", "[user:a\n\nb\n\nc]"),
        ("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}", "abc"),
        ("{{ bos_token }}{% generation %}{{ messages | map(attribute='content') | list | tojson }}"
         "{% endgeneration %}", '<|bos|>["a", "b", "c"]'),
    ],
)  # fmt: skip
def test_no_message_is_dropped_whatever_the_template_foresaw(tiny, template, expected):
    assert rendered(tiny, [("developer", "a"), ("system", "b"), ("user", "c")], template) == expected


def test_where_the_template_comes_from(tiny):
    def write(name, template):
        text = json.dumps({"chat_template": template})
        (tiny.folder / name).write_text(text.replace("WORDS", "{{ messages[0].content }}"))

    write("chat_template.json", "processor WORDS")
    write(
        "tokenizer_config.json",
        [{"name": "tools", "template": "x"}, {"name": "default", "template": "config WORDS"}],
    )
    for expected, name in [("<|bos|>", "chat_template.jinja"), ("config", "tokenizer_config.json"),
                           ("processor", "chat_template.json")]:  # fmt: skip
        assert rendered(tiny, [("user", "a")]).startswith(expected)
        (tiny.folder / name).unlink()
    assert load_chat_format(tiny, load_tokenizer(tiny)) is None


def test_faulty_templates(tiny):
    with pytest.raises(SetupError, match="does not show a user"):
        TemplateFormat("chatml", load_tokenizer(tiny), {})
    with pytest.raises(SetupError, match="line 1"):
        rendered(tiny, [], "{% for %}")
    for action, message in (
        ("raise_exception('Roles must alternate.')", "must alternate"),
        ("messages.__class__.__name__", "unsafe"),
    ):
        template = "{{ messages[0].content }}{% if messages[1] %}{{ " + action + " }}{% endif %}"
        with pytest.raises(RequestError, match=message):
            rendered(tiny, [("user", "a"), ("user", "b")], template)
