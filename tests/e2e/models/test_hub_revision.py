"""Tests `daybreak serve --revision` against a mock hub whose `main` branch has different weights."""

import torch
from huggingface_hub import constants

from tests.daybreak_core.hub.test_huggingface import (
    NAME,
    OLD,
    folders,  # noqa: F401
    hub,  # noqa: F401
)
from tests.daybreak_engine.models.test_families import oracle


def test_every_service_uses_the_pinned_commit(start_mesh, hub, folders, tmp_path):  # noqa: F811
    variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    flags = "--revision", "v1", "--quantization", "none", "--dtype", "float32"
    with start_mesh(NAME, *flags, **variables) as mesh:
        body = {"prompt": [1, 2, 3], "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        reply = mesh.http.post("/v1/completions", json=body | {"ignore_eos": True}).raise_for_status().json()
        assert f"{NAME} at commit {OLD}" in mesh.output
    expected = oracle(folders[OLD]).generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8, eos_token_id=None)
    assert reply["choices"][0]["token_ids"] == expected[0, 3:].tolist()
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*")] == [OLD]
