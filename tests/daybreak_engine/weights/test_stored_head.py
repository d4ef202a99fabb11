"""Tests checkpoints that tie their embeddings but also store an output head."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from daybreak_core.errors import SetupError
from testkit.engine import all_logits, make_runner, random_tokens
from tests.daybreak_cli.tools.plan.helpers import as_json
from tests.daybreak_engine.models.test_families import EXACT, assert_within_1e4, oracle


def store_head(folder, make_head, name="lm_head.weight"):
    tensors = load_file(folder / "model.safetensors")
    (table,) = (tensor for key, tensor in tensors.items() if key.endswith("embed_tokens.weight"))
    save_file(tensors | {name: make_head(table.clone())}, folder / "model.safetensors", {"format": "pt"})


def with_last_row_changed(table):
    table[-1] *= -1
    return table


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "qwen3_5"])
def test_the_stored_head_is_used_as_by_transformers(checkpoint, tmp_path, family):
    """All three starts share one weight cache."""
    folder, tokens = shutil.copytree(checkpoint(family), tmp_path / "model"), random_tokens(20)
    tied = all_logits(make_runner(folder, **EXACT), tokens)
    store_head(folder, lambda table: table)
    assert all_logits(make_runner(folder, **EXACT), tokens).equal(tied)
    store_head(folder, with_last_row_changed)
    logits = all_logits(make_runner(folder, **EXACT), tokens)
    assert_within_1e4(logits, oracle(folder)(torch.tensor([tokens])).logits[0])
    assert not torch.allclose(logits, tied, atol=1e-3)


@pytest.mark.parametrize(("name", "rows"), [("lm_head.weight", 7), ("model.lm_head.weight", None)])
def test_a_head_that_cannot_be_used_is_refused(checkpoint, tmp_path, name, rows):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "model")
    store_head(folder, lambda table: -table[:rows], name)
    with pytest.raises(SetupError, match=name):
        make_runner(folder)
    assert name in as_json("inspect", folder, status=1)["tensor_faults"][0]["tensors"]
