"""Checks a generated tiktoken vocabulary against its conversion by transformers."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import TikTokenConverter

from daybreak_core.errors import SetupError
from daybreak_core.tokenizer import tiktoken_vocabulary
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.special_tokens import longest_match_pattern
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from tests.cancellation import stops_when_cancelled
from tests.daybreak_core.helpers import KIMI_CONTROLS, RANKS, WORDS, kimi_model

TEXTS = st.lists(st.sampled_from(WORDS + KIMI_CONTROLS) | st.text(st.characters(codec="utf-8"))).map("".join)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return kimi_model(tmp_path_factory.mktemp("kimi"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return load_tokenizer(model)


@given(TEXTS)
def test_any_text_round_trips(tokenizer, text):
    token_ids, plain_ids = tokenizer.encode(text), tokenizer.encode_plain(text)
    assert tokenizer.decode(token_ids) == tokenizer.decode(plain_ids) == text
    assert max(plain_ids, default=0) < RANKS
    assert "".join(map(Detokenizer(tokenizer).add, token_ids)) == text


def test_ids_equal_those_of_transformers(model, tokenizer, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    path = str(model.folder / "tiktoken.model")
    oracle = TikTokenConverter(
        path, tiktoken_vocabulary.WORDS, extra_special_tokens=KIMI_CONTROLS
    ).converted()
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices(WORDS + KIMI_CONTROLS, k=20))
        assert tokenizer.encode(text) == oracle.encode(text).ids


@pytest.mark.parametrize("unit", ["a", " ", "日本語"])
def test_a_million_characters_without_a_break(tokenizer, unit):
    text = unit * (2**20 // len(unit))
    token_ids = tokenizer.encode(text)
    assert tokenizer.decode(token_ids) == text
    first = tokenizer.encode(text[: tiktoken_vocabulary.MAX_RUN])
    assert token_ids[: len(first)] == first


def test_no_cut_falls_inside_a_special_token(tokenizer):
    assert tokenizer.encode("<|media_pad|>" * 40_000) == [tokenizer.special_tokens["<|media_pad|>"]] * 40_000


def test_a_reply_shows_only_the_markers_of_its_structure(tokenizer):
    token_ids = tokenizer.encode("a<|close|>think<|sep|>[BOS]<|reserved_token_955|><|end_of_msg|>")
    assert (
        "".join(map(Detokenizer(tokenizer, tokenizer.skipped_token_ids).add, token_ids))
        == "a<|close|>think<|sep|>"
    )


def test_the_longest_special_token_is_found():
    assert longest_match_pattern(["<a", "<a>", "<b.", "c"]).findall("<a><a<b.<bxc") == [
        "<a>",
        "<a",
        "<b.",
        "c",
    ]
    assert not longest_match_pattern([]).search("a")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-3], "damaged"),
        (lambda data: b"", "no token"),
        (lambda data: b"\xff\x00 binary", "damaged"),
        (lambda data: data[: data.index(b" 400\n") + 5], "Fetch both"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_vocabulary_is_named(tmp_path, damage, message):
    model, path = kimi_model(tmp_path), tmp_path / "tiktoken.model"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SetupError, match=message):
        load_tokenizer(model)


def test_another_makers_file_is_not_read_by_these_rules(tmp_path):
    model = replace(kimi_model(tmp_path), family="deepseek_v3")
    assert load_tokenizer(model).special_tokens["[BOS]"] == RANKS
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Other"}))
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        load_tokenizer(model)


def test_tokenizing_stops_when_it_is_cancelled(tokenizer):
    assert stops_when_cancelled(lambda: tokenizer.encode_plain("internationalization " * 2_000_000))
