"""Tests whole models with real head sizes on the simulated NPU, against the reference."""

import numpy as np
import pytest
import torch

from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.settings import Settings
from daybreak_engine.backends.ascend.backend import AscendBackend
from daybreak_engine.probe.compare import HALF_TOLERANCE, INT8_TOLERANCE
from daybreak_engine.runner.step_shapes import padded_sizes
from testkit.checkpoints import is_dense, is_plain
from testkit.engine import all_logits, embeddings_of, make_runner, prompt_with_images
from testkit.golden import golden_image
from tests.daybreak_engine.backends.ascend.helpers import (
    DECODE,
    LIMITS,
    PREFILL,
    Sequences,
    errors,
    runner_on,
    worst_median,
)
from tests.quant.formats import convert
from tests.quant.test_formats import FORMATS

pytestmark = [pytest.mark.accelerator, pytest.mark.usefixtures("no_probe")]

DENSE = tuple(filter(is_dense, FAMILIES))
WITH_GROUPED_QUERIES = (*DENSE, "granitemoe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")
SPARSE = ("deepseek_v32", "glm5_next", "kimi_k31")
WITHOUT_ROTATION = ("kimi_linear", "glm5_next", "kimi_k3", "kimi_k31")
# torch_npu has no such operators for these chips. The reference code still runs on the NPU and in its graphs.
ALWAYS_FALLBACKS = [
    "rotary_cos_sin",
    "weighted_sum",
    "attention_residual_weights",
    "hyper_connection_weights",
]
# The limit on the rows' median logit error. Int8 activations round differently after any small change.
TOLERANCE = {"w8a8": INT8_TOLERANCE, "w4a8": INT8_TOLERANCE, "w4a16": HALF_TOLERANCE, "none": HALF_TOLERANCE}
# The test checkpoints attend to few keys, so selecting one different key changes a row greatly. In a small
# group, most rows may be affected.
SPARSE_TOLERANCE = 0.15


def expected_operators(family, scheme):
    names = {"rms_norm", "scatter_nd_update_"}
    names |= {
        "w8a8": {"format_cast", "dynamic_quant", "quant_matmul"},
        "w4a16": {"convert_weight_to_int4pack", "weight_quant_batchmatmul"},
        "none": set(),
    }.get(
        scheme,
        {
            "format_cast",
            "dynamic_quant",
            "quant_matmul",
            "convert_weight_to_int4pack",
            "weight_quant_batchmatmul",
        },
    )
    if family not in DENSE:
        names |= {"moe_gating_top_k", "moe_init_routing_v2", "grouped_matmul", "moe_token_unpermute"}
    names |= (
        {"lightning_indexer", "sparse_flash_attention"}
        if family in SPARSE
        else {"fused_infer_attention_score_v2"}
    )
    if family not in ("glm5_next", "kimi_k3", "kimi_k31"):  # Their residual connections are not plain sums.
        names.add("add_rms_norm")
    if family not in WITHOUT_ROTATION:
        names.add("rotary_mul")
    if not family.startswith("kimi_k3"):
        names.add("clipped_swiglu" if family == "glm5_next" else "swiglu")
    return {f"npu_{name}" for name in names}


def assert_within_tolerance(family, rows, tolerance):
    """Assert that the median error is within tolerance for each phase, step, sequence and page."""
    prefill, decode = rows.tensor_split([sum(map(sum, PREFILL))])
    assert max(prefill.median(), decode.median()) < tolerance
    assert worst_median(rows) < (SPARSE_TOLERANCE if family in SPARSE else tolerance)


def compare(folder, **options):
    """Run a checkpoint on the NPU and on the reference. Return the NPU's runner and the row errors."""
    runner, reference = (runner_on(device, folder, **options) for device in ("npu", "reference"))
    assert runner.fingerprint == reference.fingerprint
    rows = errors(*(Sequences(each).run(PREFILL + DECODE) for each in (runner, reference)))
    print(f"Median {rows.median():.1e}, of the worst group {worst_median(rows):.1e}, worst {rows.max():.1e}")
    return runner, rows


def test_a_wrong_page_exceeds_the_sparse_attention_tolerance(real_heads):
    logits = []
    for is_wrong in (False, True):
        sequences = Sequences(runner_on("reference", real_heads("deepseek_v32"), quantization="none"))
        prefill = sequences.run(PREFILL)
        if is_wrong:
            sequences.pages[1] = sequences.pages[1, ::-1].copy()
        logits.append(torch.cat([prefill, sequences.run(DECODE)]))
    assert worst_median(errors(*logits)) > 2 * SPARSE_TOLERANCE


@pytest.mark.parametrize("wrong_rows", [[125, 126, 127], [-13, -10, -7, -4, -1], [-3, -2, -1], [-6, -3]])
def test_worst_median_detects_a_wrong_sequence_step_or_page(wrong_rows):
    rows = torch.zeros(sum(map(sum, PREFILL + DECODE)))
    rows[-1] = 1
    assert worst_median(rows) == 0
    rows[wrong_rows] = 1
    assert worst_median(rows) == 1


@pytest.mark.parametrize(
    "scheme", ["w8a8", "w4a16", *(pytest.param(name, marks=pytest.mark.long) for name in ("w4a8", "none"))]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_the_reference_on_the_fused_operators(npu, real_heads, family, scheme):
    runner, rows = compare(real_heads(family), quantization=scheme, dtype="bfloat16")
    assert_within_tolerance(family, rows, TOLERANCE[scheme])
    # For such a family, this test does not know where the norms are, or whether the MLPs are gated.
    unknown = {"npu_add_rms_norm", "npu_swiglu"} if is_plain(family) else set()
    assert set(npu.calls) | unknown == expected_operators(family, scheme)
    assert runner.fallbacks == ALWAYS_FALLBACKS + ["glu (situ)"] * family.startswith("kimi_k3")
    graphs = len(padded_sizes(LIMITS["max_num_seqs"])) * (1 + len(AscendBackend.sampling_variants))
    assert (npu.counts["captures"], npu.counts["replays"]) == (graphs, len(DECODE))
    # A dense model selects no experts or keys, so every row must be within tolerance.
    assert family not in DENSE or rows.max() < TOLERANCE[scheme]


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "granitemoe" else pytest.mark.long) for name in FAMILIES],
)
def test_float16_errors_are_within_an_eighth_of_the_bfloat16_tolerance(npu, real_heads, family):
    _, rows = compare(real_heads(family), quantization="w4a16", dtype="float16")
    assert_within_tolerance(family, rows, TOLERANCE["w4a16"] / 8)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "kimi_k3" else pytest.mark.long) for name in FAMILIES],
)
def test_in_float32_every_row_matches_and_attention_falls_back(npu, real_heads, family):
    runner, rows = compare(real_heads(family), quantization="none", dtype="float32")
    assert rows.max() < 1e-4
    attention = "paged_attention" if family in WITH_GROUPED_QUERIES else "latent_attention"
    assert f"{attention} (float32)" in runner.fallbacks


@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "paged_attention"), ("deepseek_v32", "latent_attention")]
)
def test_int8_pages_are_left_to_the_reference_and_start_up_says_so(
    npu, real_heads, family, attention, caplog
):
    options = {"quantization": "w4a16", "kv_cache_dtype": "int8"}
    runner_on("npu", real_heads(family), **options)
    for operator in ("reshape_and_cache", attention):
        assert f"{operator} (--kv-cache-dtype int8) runs on the reference backend" in caplog.text
    assert_within_tolerance(family, compare(real_heads(family), **options)[1], TOLERANCE["w4a16"])


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("AWQ", "w4a16"),
        ("ModelSlim W8A8_DYNAMIC", "w8a8"),
        *(
            pytest.param(f"ModelSlim {kind}", "w8a8", marks=pytest.mark.long)
            for kind in ("W8A8", "W8A16", "W4A8_DYNAMIC")
        ),
    ],
)
def test_stored_formats_run_on_the_quantized_operators(npu, real_heads, tmp_path, name, scheme, caplog):
    folder, _ = convert(real_heads("qwen3_moe"), tmp_path, FORMATS[name])
    runner, rows = compare(folder, dtype="bfloat16")
    assert_within_tolerance("qwen3_moe", rows, TOLERANCE[scheme])
    assert "expanded" not in caplog.text
    assert not any(entry.startswith("linear") for entry in runner.fallbacks)


def test_mxfp4_experts_run_as_stored_on_the_grouped_operator(npu, checkpoint):
    folder = checkpoint("kimi_k31", mxfp4=True, long=True, real_heads=True)
    runner, rows = compare(folder, dtype="float16")
    assert_within_tolerance("kimi_k31", rows, TOLERANCE["w4a16"] / 8)
    assert npu.calls["npu_convert_weight_to_int4pack"] and npu.calls["npu_grouped_matmul"]
    assert not any(entry.startswith("linear") for entry in runner.fallbacks)


def test_shapes_outside_the_limits_fall_back_and_start_up_says_so(npu, checkpoint, caplog):
    folder = checkpoint("kimi_k31", long=True)
    runner = runner_on("npu", folder, quantization="w4a16")
    for entry in ("indexer_topk (2 heads of size 32)", "latent_attention (rank 256)"):
        assert entry in runner.fallbacks
        assert caplog.text.count(f"{entry} runs on the reference backend") == 1
    reference = runner_on("reference", folder, quantization="w4a16")
    rows = errors(*(Sequences(each).run(PREFILL + DECODE) for each in (runner, reference)))
    assert worst_median(rows) < TOLERANCE["w4a16"]
    assert npu.counts["captures"] == 0
    assert caplog.text.count("run eagerly") == 1


@pytest.mark.parametrize(
    "family", ["idefics3", "kimi_k3", "qwen3_5", pytest.param("glm5_next", marks=pytest.mark.long)]
)
def test_a_vision_encoder_matches_the_reference(npu, real_heads, family):
    folder = real_heads(family)
    pixels = load_image_processor(open_model(Settings(model=str(folder)))).pixels(golden_image(), "low")
    ours, theirs = (
        embeddings_of(folder, pixels, quantization="w8a8", **place)
        for place in ({"device": "npu"}, {"backend": "reference"})
    )
    assert errors(torch.tensor(ours), torch.tensor(theirs)).max() < TOLERANCE["w8a8"]
    assert npu.calls["npu_fused_infer_attention_score_v2"]


def test_graphs_follow_the_rotary_positions_of_images(npu, real_heads):
    folder, options = real_heads("qwen3_5"), {"quantization": "none", "dtype": "bfloat16"}
    tokens, images, grids, _ = prompt_with_images(folder)
    end, logits = images[0].positions[-1] + 1, []
    for runner in (runner_on(device, folder, **options) for device in ("npu", "reference")):
        all_logits(runner, tokens[:end], images=images[:1], grids=grids)
        steps = [all_logits(runner, tokens[: n + 1], first=n, grids=grids) for n in range(end, end + 4)]
        logits.append(torch.cat(steps))
    assert errors(*logits).max() < TOLERANCE["none"]
    assert npu.counts["replays"] == 4


@pytest.mark.parametrize("family", ["llama", "kimi_k3", pytest.param("glm5_next", marks=pytest.mark.long)])
def test_stored_state_is_what_a_cpu_worker_stores(npu, real_heads, family):
    """Two blocks share a page on the NPU, but not on the CPU. The second ends inside a key pool."""
    options = {"quantization": "none", "dtype": "float32", **LIMITS}
    stored = []
    for runner in (make_runner(real_heads(family), device=device, **options) for device in ("npu", "cpu")):
        sequences = Sequences(runner, 1)
        sequences.run([(43,)])
        places = [divmod(block, runner.page_tokens // 32) for block in (0, 1)]
        parts = [
            runner.kv.read_block(sequences.pages[0, page], block, n)
            for (page, block), n in zip(places, (32, 11), strict=True)
        ]
        # Other state checkpoints are not compared, because the unused entries of an open key pool are
        # unspecified.
        parts += [runner.kv.read_slot(0)] if family == "kimi_k3" else []
        stored.append(np.frombuffer(b"".join(parts), np.float32))
    np.testing.assert_allclose(*stored, atol=1e-4)
