"""Checkpoints and manifests of version 1, as the first release wrote them, keep opening.

`released_v1` holds its output for a random one-layer Llama, and the last logits that it served from each.
Never regenerate these files.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from daybreak_core.errors import SetupError
from testkit.engine import all_logits, make_runner
from tests.manifests import flipped

RELEASED = Path(__file__).with_name("released_v1")


@pytest.mark.parametrize("name", ["w8a8-rotated", "w4a16"])
def test_a_released_checkpoint_gives_its_logits_and_its_manifest_is_checked(tmp_path, name):
    folder = shutil.copytree(RELEASED / name, tmp_path / "model")
    logits = all_logits(make_runner(folder, threads=1), list(b"Rivers carry water."))[-1]
    torch.testing.assert_close(logits, load_file(RELEASED / "logits.safetensors")[name], atol=0.02, rtol=0)

    (folder / "model.safetensors").write_bytes(flipped((folder / "model.safetensors").read_bytes()))
    with pytest.raises(SetupError, match="is damaged"):
        make_runner(folder, threads=1)
