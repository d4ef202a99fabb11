"""The files beside tokenizer.json change the tokens as they do in transformers' AutoTokenizer."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.chat.messages import Chat, Message
from daybreak_core.chat.template import load_chat_format
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from testkit.checkpoints.common import write_json, write_tokenizer
from tests.daybreak_core.helpers import described

TEXTS = [
    "ab a", " ab  b", "a<s>b</s> a", "a <new> b<other>", "<unk><pad>a<mask>", "e\u0301a\u0301 12\n",
    "a<|eos|> b <|endoftext|>", "a    b",
]  # fmt: skip
NEW = {"content": "<new>", "special": True, "normalized": False}


def write_sentencepiece(folder):
    """Write a tokenizer like Llama 2's: a normalizer adds the first space, and a post-processor BOS."""
    words = ["▁", "a", "b", "▁a", "▁b", "ab", "▁ab", "▁Hello"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("a", "b")]
    tokenizer = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_byte_level(folder):
    """Write a byte-level tokenizer with merges across words and accents, which only some splitters allow."""
    write_tokenizer(folder)
    values = json.loads((folder / "tokenizer.json").read_text())
    for old, pair in (("Ġw382", ["b", "Ġ"]), ("Ġw383", ["1", "2"]), ("Ġw381", ["b", "Ì"])):
        values["model"]["vocab"]["".join(pair)] = values["model"]["vocab"].pop(old)
        values["model"]["merges"].append(pair)
    write_json(folder / "tokenizer.json", values)


def load(folder, settings, model_type="llama", **files):
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)
    for name, values in files.items():
        write_json(folder / f"{name}.json", values)
    return load_tokenizer(described(folder, model_type, model_type=model_type))


def check(folder, tokenizer, texts=TEXTS):
    oracle = AutoTokenizer.from_pretrained(folder)
    for text in texts:
        token_ids = tokenizer.encode(text, add_special_tokens=True)
        assert token_ids == oracle.encode(text), text
        assert tokenizer.decode(token_ids) == oracle.decode(token_ids), text
    special = {token.content for token in oracle.added_tokens_decoder.values() if token.special}
    assert set(tokenizer.special_tokens) == special
    return oracle


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"384": NEW, "385": {"content": "<other>", "special": False}}}, {}),
        ({"added_tokens_decoder": {"384": NEW | {"lstrip": True, "rstrip": True}}}, {}),
        ({"added_tokens_decoder": {"258": NEW | {"content": "<|eos|>", "rstrip": True}}}, {}),
        ({"additional_special_tokens": ["<other>", "<new>"], "pad_token": "<pad>"}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["<new>"]}, {}),
        ({"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<other>"]}, {}),
        ({"extra_special_tokens": {"boi_token": "<new>"}, "image_token": "<other>"}, {}),
        ({"model_specific_special_tokens": {"image_token": "<new>"}}, {}),
        ({"eos_token": {"__type": "AddedToken", **NEW, "lstrip": True}}, {}),
        ({"eos_token": "<other>"}, {"special_tokens_map": {"eos_token": {"content": "<new>"}}}),
        (
            {"added_tokens_decoder": {}, "eos_token": "<other>"},
            {"special_tokens_map": {"pad_token": "<new>"}},
        ),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<new>"]}}),
        ({"pad_token": "<other>"}, {"added_tokens": {"<other>": 385, "<new>": 384}}),
        ({"added_tokens_decoder": {}}, {"added_tokens": {"<new>": 384}}),
        ({"add_bos_token": True, "bos_token": "<|bos|>", "add_eos_token": True, "eos_token": "<|eos|>"}, {}),
    ],
)
def test_tokens_listed_outside_tokenizer_json(tmp_path, settings, files):
    write_tokenizer(tmp_path)
    tokenizer = load(tmp_path, settings, **files)
    oracle = check(tmp_path, tokenizer)
    assert tokenizer.named_tokens == oracle.special_tokens_map


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False, "add_bos_token": False},
        {"tokenizer_class": "LlamaTokenizer", "eos_token": "<new>", "unk_token": None},
        {"tokenizer_class": "GemmaTokenizer"},
    ],
)
def test_a_sentencepiece_class_decides_the_spaces(tmp_path, settings):
    write_sentencepiece(tmp_path)
    check(tmp_path, load(tmp_path, settings))


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if not name.startswith("kimi_k3")])
@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "LlamaTokenizerFast", "Qwen2Tokenizer", None])
def test_the_class_follows_from_the_model_type_and_the_files(tmp_path, model_type, name):
    write_byte_level(tmp_path)
    tokenizer = load(tmp_path, {"tokenizer_class": name, "add_prefix_space": True}, model_type)
    check(tmp_path, tokenizer, [*TEXTS, "b\u0301"])


@pytest.mark.parametrize("in_sequence", [False, True])
def test_gpt2s_class_adds_a_space_if_told_to(tmp_path, in_sequence):
    write_tokenizer(tmp_path)
    if in_sequence:
        steps = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])
        edit(tmp_path, lambda tokenizer: setattr(tokenizer, "pre_tokenizer", steps))
    check(tmp_path, load(tmp_path, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}), ["a"])


@pytest.mark.parametrize("name", ["GPTNeoXTokenizer", "CohereTokenizer"])
@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": True, "add_bos_token": True}])
def test_a_byte_level_class_decides_the_splitting_and_the_default_tokens(tmp_path, name, settings):
    write_byte_level(tmp_path)
    bos = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 257)])
    edit(tmp_path, lambda tokenizer: setattr(tokenizer, "post_processor", bos))
    tokenizer = load(tmp_path, {"tokenizer_class": name} | settings)
    oracle = check(tmp_path, tokenizer, [*TEXTS, "b\u0301 12 <PAD><|padding|><MASK_TOKEN>"])
    assert tokenizer.named_tokens == oracle.special_tokens_map


def test_codellama_fills_in_the_middle(tmp_path):
    write_sentencepiece(tmp_path)
    tokenizer = load(tmp_path, {"tokenizer_class": "CodeLlamaTokenizer"})
    check(tmp_path, tokenizer, [*TEXTS, "▁<PRE> a▁<SUF>b▁<MID>▁<EOT>"])
    for text in ("a <FILL_ME> b", " ab<FILL_ME>ab", "<FILL_ME>\nb", "a<FILL_ME>"):
        # Infilling permanently changes the oracle's normalizer, so each text gets a new oracle.
        assert tokenizer.encode(text, add_special_tokens=True) == AutoTokenizer.from_pretrained(
            tmp_path
        ).encode(text), text
    with pytest.raises(RequestError, match="one <FILL_ME>"):
        tokenizer.encode("a<FILL_ME>b<FILL_ME>")


def test_a_class_that_would_garble_the_vocabulary_is_refused(tmp_path):
    write_sentencepiece(tmp_path)
    with pytest.raises(SetupError, match=r"Qwen2Tokenizer.*not byte-level"):
        load(tmp_path, {"tokenizer_class": "LlamaTokenizerFast"}, "qwen2")


def edit(folder, change):
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(path)


def test_saved_truncation_and_padding_do_not_apply(tmp_path):
    write_tokenizer(tmp_path)
    edit(tmp_path, lambda tokenizer: tokenizer.enable_truncation(2))
    edit(tmp_path, lambda tokenizer: tokenizer.enable_padding(length=50, pad_token="<|pad|>"))
    check(tmp_path, load(tmp_path, {}))


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"added_tokens_decoder": {"384": {}}},
    ],
)
def test_what_is_not_honoured_is_refused(tmp_path, settings):
    write_tokenizer(tmp_path)
    with pytest.raises(SetupError, match=r"tokenizer_config\.json"):
        load(tmp_path, settings)


def test_gemmas_runs_of_spaces_are_spaces(tmp_path):
    write_sentencepiece(tmp_path)
    edit(tmp_path, lambda tokenizer: tokenizer.add_tokens(["▁▁▁▁"]))
    tokenizer = load(tmp_path, {"tokenizer_class": "GemmaTokenizer"})
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    token_ids = oracle.convert_tokens_to_ids(["a", "▁▁▁▁", "b"])
    assert "".join(map(Detokenizer(tokenizer).add, token_ids)) == oracle.decode(token_ids) == "a    b"


def test_a_prompt_that_begins_with_bos_gets_no_second_one(tmp_path):
    write_sentencepiece(tmp_path)
    tokenizer = load(tmp_path, {"tokenizer_class": "LlamaTokenizer"})
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    for text in ("<s>ab", "<s>", "<s><s>ab"):
        assert tokenizer.encode(text, add_special_tokens=True) == oracle.encode(
            text, add_special_tokens=False
        )
    assert tokenizer.encode("", add_special_tokens=True) == [1]


def test_a_typed_special_token_does_not_change_the_rest_of_a_chat(tmp_path):
    """SentencePiece adds a space only at the very start, and `</s>` here strips the spaces after it."""
    write_sentencepiece(tmp_path)
    end = {"content": "</s>", "special": True, "rstrip": True, "normalized": False}
    template = "{% for m in messages %}<s>{{ m.content }}</s> {% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": {"2": end}}
    tokenizer = load(tmp_path, settings | {"chat_template": template})
    chat_format = load_chat_format(described(tmp_path, "llama"), tokenizer)
    token_ids = chat_format.encode(Chat([Message("user", ("ab",)), Message("user", ("<s>",))])).token_ids
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert oracle.convert_ids_to_tokens(token_ids) == [
        "<s>", "ab", "</s>", "<s>", "<0x3C>", "<0x73>", "<0x3E>", "</s>",
    ]  # fmt: skip
