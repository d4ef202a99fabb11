"""Tests whole models on the Triton backend against the reference, in a model runner and through the mesh."""

import numpy as np
import pytest

from daybreak_core.architectures.registry import FAMILIES
from testkit.engine import all_logits, embeddings_of, make_runner, random_tokens
from testkit.mesh.processes import Mesh
from tests.daybreak_engine.backends.triton.helpers import ON_TRITON
from tests.quant.formats import convert
from tests.quant.test_formats import FORMATS

pytestmark = pytest.mark.accelerator

EXACT = {"quantization": "none", "dtype": "float32"}
SMALL = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 128}
LONG = [
    *((family, "float32") for family in FAMILIES),
    *(("granitemoe", scheme) for scheme in ("none", "w8a8", "w4a8")),
    ("deepseek_v32", "w8a8"),
    ("kimi_k31", "none"),
]


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_moe", "w4a16"), *(pytest.param(*pair, marks=pytest.mark.long) for pair in LONG)],
)
def test_logits_match_the_reference(checkpoint, family, scheme):
    """The test runs a prefill chunk that is longer than `index_topk`, and then one decode step."""
    folder = checkpoint(family, **({"mxfp4": True} if family == "kimi_k31" else {}))
    options, tokens = SMALL | (EXACT if scheme == "float32" else {"quantization": scheme}), random_tokens(71)
    runner = make_runner(folder, **ON_TRITON, **options)
    actual = all_logits(runner, tokens, 70)
    expected = all_logits(make_runner(folder, backend="reference", **options), tokens, 70)
    errors = (actual - expected).abs() / expected.std()
    print(f"{family} {scheme}: median {errors.median():.1e}, largest {errors.max():.1e}")
    assert runner.fallbacks == []
    if scheme == "float32":
        assert (actual - expected).abs().max() < 1e-4
    else:
        # Rounding can select another expert or key, which changes a few rows greatly. So check the median.
        assert errors.median() < (0.05 if scheme.endswith("a8") else 0.02)
        assert errors[-1].median() < 0.2


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("AWQ", 0.01),
        *(pytest.param(name, 0.05, marks=pytest.mark.long) for name in ("W8A16", "ModelSlim W8A8")),
    ],
)
def test_quantized_checkpoints_match_their_dequantized_copies(checkpoint, tmp_path, name, tolerance, caplog):
    folder, dequantized = convert(checkpoint("qwen3_moe"), tmp_path, FORMATS[name])
    actual = all_logits(make_runner(folder, **ON_TRITON, **SMALL), random_tokens(9))
    expected = all_logits(make_runner(dequantized, quantization="none"), random_tokens(9))
    assert (actual - expected).abs().median() < tolerance * expected.std()
    assert "expanded" not in caplog.text
    assert ("takes no static activation scales" in caplog.text) == (name == "ModelSlim W8A8")


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_logits_from_int8_pages_match_the_reference(checkpoint, family):
    folder, options = checkpoint(family, real_heads=True), SMALL | EXACT | {"kv_cache_dtype": "int8"}
    runner, reference = (
        make_runner(folder, **where, **options) for where in (ON_TRITON, {"backend": "reference"})
    )
    actual, expected = (all_logits(each, random_tokens(34), 33) for each in (runner, reference))
    assert runner.fallbacks == [] and runner.fingerprint == reference.fingerprint
    assert (actual - expected).abs().median() < 2e-3 * expected.std()  # An int8 code may round the other way.


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("idefics3", (1, 3, 64, 64)),
        ("glm5_next", (3, 56, 84)),
        ("kimi_k31", (3, 56, 84)),
        ("qwen3_5", (3, 64, 96)),
    ],
)
def test_vision_encoders_match_the_reference(checkpoint, family, shape):
    pixels = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    actual, expected = (
        embeddings_of(checkpoint(family), pixels, **where, **EXACT)
        for where in (ON_TRITON, {"backend": "reference"})
    )
    assert np.abs(actual - expected).max() < 1e-4


@pytest.mark.parametrize(("family", "length"), [("granitemoe", 37), ("kimi_linear", 5)])
def test_the_mesh_serves_what_the_reference_computes(checkpoint, tmp_path, family, length):
    options = ON_TRITON | EXACT | SMALL | {"cache_dir": tmp_path, "kv_cache_memory_bytes": "64M"}
    flags = [part for name, value in options.items() for part in ("--" + name.replace("_", "-"), value)]
    prompt = random_tokens(length)
    with Mesh(checkpoint(family), *flags, "--route", "split") as mesh:
        [choice] = mesh.complete(prompt, max_tokens=3, temperature=0, logprobs=0)["choices"]
        workers = mesh.services("prefill") + mesh.services("decode")
    assert [(worker["backend"], worker["prefilled_tokens"]) for worker in workers] == [
        ("triton", length),
        ("triton", 0),
    ]
    assert not any(worker.get("fallbacks") for worker in workers)

    reference = make_runner(checkpoint(family), backend="reference", **EXACT)
    logprobs, tokens = all_logits(reference, prompt + choice["token_ids"][:-1])[-3:].log_softmax(-1).max(-1)
    assert choice["token_ids"] == tokens.tolist()
    errors = np.abs(choice["logprobs"]["token_logprobs"] - logprobs.numpy())
    print("Largest difference:", errors.max())
    assert errors.max() < 1e-4
