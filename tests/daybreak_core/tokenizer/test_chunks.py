"""A text that is tokenized in chunks gets the tokens of one call on the whole text."""

import random

import pytest
from tokenizers import Tokenizer, normalizers, processors

from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from daybreak_core.tokenizer import tokenizer as tokenizer_module
from daybreak_core.tokenizer.tokenizer import JsonTokenizer, load_tokenizer
from testkit.mesh.processes import SMOLLM
from tests.daybreak_core.tokenizer.test_files import NEW, load, write_byte_level, write_sentencepiece

PIECES = [
    "a", "b", "ab", "Hello", " ", " ", "  ", " " * 40, "\n", "\r\n", ",", '"', "'s", "12", "3", "é",
    "e\u0301", "\u0301", "汉", "ж", "🙂", "\u2581", "<s>", "</s>", "<new>", "new", "<|im_end|>", "⑴",
]  # fmt: skip
STRIPPING = {"384": NEW | {"lstrip": True, "rstrip": True}, "385": NEW | {"content": "new", "rstrip": True}}


def check_chunks(tokenizer, monkeypatch):
    def encodings(text):
        return (
            tokenizer.encode(text),
            tokenizer.encode(text, add_special_tokens=True),
            tokenizer.encode_plain(text),
        )

    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=60)) for _ in range(100)]
    whole = list(map(encodings, texts))
    for length in (1, 7):
        monkeypatch.setattr(tokenizer_module, "CHUNK_LENGTH", length)
        assert list(map(encodings, texts)) == whole


@pytest.mark.parametrize("added", [{}, STRIPPING], ids=["plain", "stripping"])
@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (write_sentencepiece, {}),
        (write_sentencepiece, {"tokenizer_class": "LlamaTokenizer"}),
        (write_sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (write_sentencepiece, {"tokenizer_class": "GemmaTokenizer"}),
        (write_byte_level, {}),
        (write_byte_level, {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}),
        (write_byte_level, {"tokenizer_class": "CohereTokenizer"}),
    ],
)
def test_each_tokenizer_class(tmp_path, monkeypatch, write, settings, added):
    write(tmp_path)
    check_chunks(load(tmp_path, settings | {"added_tokens_decoder": added}), monkeypatch)


def test_a_real_vocabulary(monkeypatch):
    check_chunks(load_tokenizer(open_model(Settings(model=SMOLLM))), monkeypatch)


def test_a_normalizer_that_changes_word_ends_and_a_closing_token(tmp_path, monkeypatch):
    source = Tokenizer.from_file(str(open_model(Settings(model=SMOLLM)).folder / "tokenizer.json"))
    source.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
    source.post_processor = processors.TemplateProcessing("a $A b", special_tokens=[("a", 1), ("b", 2)])
    source.save(str(tmp_path / "tokenizer.json"))
    check_chunks(JsonTokenizer(tmp_path / "tokenizer.json"), monkeypatch)
