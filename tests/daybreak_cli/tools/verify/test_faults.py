"""Tests that `verify` locates a fault in one layer, and raises no false alarm for a correct model."""

import itertools
import random
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from daybreak_cli.tools.verify.model.compare import Comparison
from daybreak_cli.tools.verify.model.golden import Golden
from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.cpu.graphs import CapturedGraph
from daybreak_engine.layers.basic import RmsNorm
from testkit.golden import golden_image, read_golden
from testkit.golden.kimi import Kimi
from testkit.planted_faults import KINDS, modules
from testkit.references import INDEPENDENT, SCHEMES
from tests.daybreak_cli.tools.verify.conftest import findings, model_under_test_for, verify, with_points


def cases(quick, *axes):
    """Yield every combination of the axes' values, marked `long` unless it is in `quick`."""
    for case in itertools.product(*axes):
        yield pytest.param(*case, marks=() if case in quick else pytest.mark.long)


@pytest.mark.parametrize(
    ("family", "scheme", "seed"),
    list(
        cases(
            [("kimi_k31", "w8a8", 0), ("granitemoe", "w4a8", 0)],
            INDEPENDENT,
            ("float32", "w8a8", "w4a8"),
            (0, 1),
        )
    ),
)
def test_a_planted_fault_is_located(reference, family, scheme, seed):
    folder, golden = reference(family, seed)
    under_test = model_under_test_for(folder, golden, scheme)
    rng = random.Random(f"{family} {scheme} {seed}")
    for kind, make_faults in KINDS.items():
        faults = list(make_faults(under_test, folder.parent / "cache"))
        assert faults or (kind == "state" and not under_test.model.architecture.state.slots)
        for fault in rng.sample(faults, min(len(faults), 1)):
            divergences = fault.divergences(under_test, golden)
            assert fault.is_located_by(divergences), (fault, divergences)
            assert kind != "state" or divergences[0].phases == ["decode"]


@pytest.mark.parametrize(
    ("family", "scheme"),
    list(cases([("idefics3", "w4a16")], INDEPENDENT, SCHEMES)),
)
def test_a_correct_model_raises_no_alarm(reference, family, scheme):
    report = verify(*reference(family), scheme)
    assert report.passed, report.conclusion
    assert "points" in findings(report, "ok") and not {"equations", "text layers", "vision layers"} & {
        *report.skipped
    }


def test_a_vision_encoder_that_the_reference_leaves_out_is_named(reference):
    folder, golden = reference("idefics3")
    length = len(golden.sample.text)
    report = verify(
        folder,
        Golden("another implementation", Sample(golden.sample.text), {"logits": golden.logits[:length]}),
    )
    assert report.conclusion.startswith("INCOMPLETE at layers (vision layers)") and report.exit_status == 3
    assert "text layers, vision layers" in report.conclusion.partition("Not checked:")[2]


def test_an_epsilon_that_changes_no_output_is_named(reference):
    folder, golden = reference("llama")
    under_test = model_under_test_for(folder, golden, "w8a8")
    *_, norm = modules(under_test.parts["text"].network.layers[1], RmsNorm)
    right, norm.eps = norm.eps, 1.01 * norm.eps
    under_test.run(golden.sample, comparison := Comparison(golden))
    assert list(map(str, comparison.divergences)) == [
        "text layer 1, rms_norm: model.layers.1.post_attention_layernorm.epsilon "
        f"is {norm.eps:g}, and {right:g} in the reference"
    ]


def test_an_epsilon_that_the_reference_does_not_give_shows_in_a_quantized_models_values(reference):
    folder, golden = reference("kimi_k31")
    golden = replace(golden, points={n: x for n, x in golden.points.items() if not n.endswith(".epsilon")})
    under_test = model_under_test_for(folder, golden, "w8a8")
    under_test.parts["text"].network.layers[5].mlp_norm.eps = 1e-5
    under_test.run(golden.sample, comparison := Comparison(golden))
    assert [(each.layer, each.operators) for each in comparison.divergences] == [(5, ["rms_norm"])]


def test_a_wrong_kernel_is_named_by_its_operator_and_then_by_its_first_layer(reference, monkeypatch):
    monkeypatch.setattr(CpuBackend, "glu", lambda ops, gate, up, gating: gate * up.sigmoid() * up)
    report = verify(*reference("llama"))
    assert report.conclusion.startswith("FAILED at operators (glu)")
    assert (report.divergences[0].layer, report.divergences[0].operators) == (0, ["glu"])


def test_a_fault_in_graph_replay_alone_shows_in_the_decode_logits(reference, monkeypatch):
    monkeypatch.setattr(CapturedGraph, "_replay", lambda graph: None)
    report = verify(*reference("llama"))
    assert not report.divergences and "decode" in findings(report, "FAIL")
    assert "prefill" in findings(report, "ok")


@pytest.mark.parametrize(("gap", "is_tie"), [(1e-6, True), (0.05, False)])
def test_a_near_tie_is_distinguished_from_a_wrong_expert_selection(checkpoint, tmp_path, gap, is_tie):
    """Set a router's bias so that one token's last expert wins by `gap`, and loses in the reference."""
    folder, tokens, layer, row = tmp_path / "model", read_golden("kimi_k31")["prompt"][:40], 1, 20
    shutil.copytree(checkpoint("kimi_k31", long=True), folder)
    (kimi := Kimi(folder))(tokens)
    router = f"language_model.model.layers.{layer}.block_sparse_moe.gate"
    bias = kimi.weights[f"{router}.e_score_correction_bias"]
    scores, experts = (kimi.points[f"{router}.output"][row].sigmoid() + bias).topk(5)
    bias[experts[4]] += scores[3] - scores[4] - gap
    save_file({name: x.clone() for name, x in kimi.weights.items()}, temporary := tmp_path / "draft")
    temporary.replace(folder / "model.safetensors")
    bias[experts[4]] += 2 * gap
    kimi(tokens)

    report = verify(folder, Golden("another implementation", Sample(tokens), kimi.points), "float32")
    if is_tie:
        assert not report.failed, report.conclusion  # It cannot pass, since the sample has no image.
        notes = findings(report, "note")
        assert all(
            f"layers.1.experts.chosen at position {row}" in notes[n] for n in ("near-ties", "near-tie")
        )
    else:
        assert [(each.point, each.operators) for each in report.divergences] == [
            ("layers.1.experts.chosen", ["select_experts"])
        ]
        assert "near-tie" not in findings(report, "note")


def test_a_wrong_key_selection_is_not_a_near_tie(reference):
    folder, golden = reference("kimi_k31")
    topk_indices = golden.points["layers.7.selection"].clone()
    # Replace the reference's best key for this row with one that it did not select.
    topk_indices[120, 0] = next(position for position in range(120) if position not in topk_indices[120])
    model_under_test_for(folder, golden, "w8a8").run(
        golden.sample, comparison := Comparison(with_points(golden, **{"layers.7.selection": topk_indices}))
    )
    first = comparison.divergences[0]
    assert (first.point, first.operators, first.row) == ("layers.7.selection", ["indexer_topk"], 120)


def test_the_independent_kimi_implementation_matches_llama_cpp_and_mlx(checkpoint):
    kimi, text, vision = Kimi(checkpoint("kimi_k31")), read_golden("kimi_k31"), read_golden("vision")
    logits, close = kimi(text["prompt"]), partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    close(logits.log_softmax(1)[range(299), text["prompt"][1:]], torch.tensor(text["prompt_logprobs"]))
    close(logits[-1], torch.tensor(text["last_logits"]))
    close(kimi(vision["prompt"], golden_image())[-1], torch.tensor(vision["last_logits"]))
    close(kimi.points["image_embeddings"], torch.tensor(vision["embeddings"]))
