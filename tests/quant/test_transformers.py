"""transformers, with compressed-tensors, computes the right model from our checkpoints or raises an error."""

import json

import pytest
import torch
import transformers

from daybreak_core.architectures.registry import FAMILIES
from testkit.engine import all_logits, make_runner
from tests.daybreak_engine.calibration.test_quantize import prose, quantize

TOKENS = list(b"Rivers carry water, and what the water has worn away, to the sea.")
LOADED, REFUSED = "loaded", "refused"


@pytest.fixture
def outcome(checkpoint, tmp_path):
    """Return a function that quantizes a family and reports how transformers loads it, in both modes."""

    def load(folder, dequantize):
        has_vision = "vision_config" in json.loads((folder / "config.json").read_text())
        kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
        try:
            network = kind.from_pretrained(folder, dtype=torch.float32, **options if dequantize else {})
            with torch.no_grad():
                theirs = network(torch.tensor([TOKENS]), use_cache=False).logits[0]
        except (ValueError, RuntimeError):
            return REFUSED
        ours = all_logits(make_runner(folder, quantization="none", dtype="float32", threads=1), TOKENS)
        assert (ours - theirs).abs().median() < 0.025 * ours.std()  # 8-bit activations never round alike.
        return LOADED

    def run(family, scheme, **options):
        (text := tmp_path / "text").write_text(prose(1000, seed=0))
        quantize(checkpoint(family), tmp_path / "out", scheme, text, tokens=256, **options)
        return [load(tmp_path / "out", dequantize) for dequantize in (False, True)]

    return run


@pytest.mark.parametrize(
    ("family", "scheme", "options", "expected"),
    [
        ("llama", "w8a8", {}, [REFUSED, REFUSED]),
        ("llama", "w8a8", {"rotates": False}, [LOADED, LOADED]),
        ("llama", "w4a16", {}, [LOADED, REFUSED]),
        ("llama", "w4a16", {"rotates": True}, [REFUSED, REFUSED]),
        ("qwen3_moe", "w4a16", {}, [LOADED, REFUSED]),
        ("granitemoe", "w4a16", {}, [REFUSED, REFUSED]),
    ],
)
def test_a_checkpoint_is_read_correctly_or_refused(outcome, family, scheme, options, expected):
    assert outcome(family, scheme, **options) == expected


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "w4a8"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family in transformers.CONFIG_MAPPING])
def test_no_family_is_misread_without_rotations(outcome, family, scheme):
    outcome(family, scheme, rotates=False)
