"""Runs the stages that check a model in this process: weights, reference, operators, layers and logits."""

import importlib.util
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch

from daybreak_cli.tools.verify.model.compare import Comparison
from daybreak_cli.tools.verify.model.golden import Golden, layer_of, write_golden
from daybreak_cli.tools.verify.model.logits import PASSAGE_TOKENS, check_logits, check_perplexity
from daybreak_cli.tools.verify.model.model_under_test import ModelUnderTest
from daybreak_cli.tools.verify.model.profile import profile
from daybreak_cli.tools.verify.model.sample import make_sample
from daybreak_cli.tools.verify.model.torch_reference import TORCH_REFERENCE_SOURCE, run_torch_reference
from daybreak_cli.tools.verify.model.weights import check_weights
from daybreak_cli.tools.verify.report import Table, VerifyReport, VerifyStage
from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.backends import Backend
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.models.base import LanguageModel
from daybreak_engine.probe import run_cases
from daybreak_engine.probe.model_cases import cases_for
from daybreak_engine.weights.checkpoint import has_private_weights, open_checkpoint
from daybreak_engine.weights.sources import CheckpointReader, abbreviate_names
from quant.checkpoint import Checkpoint

DEFAULT_TOKENS = 128
STAGES = WEIGHTS, REFERENCE, OPERATORS, LAYERS, LOGITS = (
    "Weights",
    "Reference",
    "Operators",
    "Layers",
    "Logits",
)
PROFILE = "Profile"


@dataclass(frozen=True)
class VerifyOptions:
    """Holds the command-line options of `daybreak verify MODEL` that are not server settings.

    None means `DEFAULT_TOKENS` for `tokens` and the default limit for `max_perplexity`. With no `golden`
    file, the reference outputs are computed.
    """

    golden: Path | None = None
    save_golden: Path | None = None
    tokens: int | None = None
    max_perplexity: float | None = None
    profile: bool = False
    release: bool = False


@dataclass(frozen=True)
class AccuracyTarget:
    """Holds the reference outputs and the error limit that servers must meet in `verify --release`."""

    golden: Golden
    logit_limit: float


def verify_worker(
    report: VerifyReport, settings: Settings, model: Model, golden: Golden | None, options: VerifyOptions
) -> AccuracyTarget | None:
    """Check the model's weights, operators, layers and logits in this process, and record them in `report`.

    `golden` holds the reference outputs, which are computed here if it is None. Return the reference outputs
    and the logit tolerance for the `--release` tests, or None if an error prevented the logits check.

    Failed checks do not stop the run, because the later stages help to locate a fault. The run does stop at
    damaged weights when `golden` is None, since the reference would read the same weights, and when the
    checkpoint, the reference or the model cannot be loaded. With `options.save_golden`, the reference outputs
    are also written to that file.
    """
    sources, under_test, target = None, None, None
    with report.stage(WEIGHTS) as stage:
        model, checkpoint = open_checkpoint(settings, model)
        digests = check_weights(stage, checkpoint, golden.digests if golden else {})
        sources = make_checkpoint_reader(model, checkpoint)
    if sources is None or (report.failed and not golden):
        return None
    with report.stage(REFERENCE) as stage:
        golden = golden or replace(make_reference(settings, model, sources, options.tokens), digests=digests)
        _describe_reference(stage, report, golden)
        if options.save_golden:
            is_private = has_private_weights(model, checkpoint, options.save_golden)
            write_golden(golden, options.save_golden, is_private)
            stage.check("golden file", True, f"written to {options.save_golden}")
    if golden is None:
        return None
    with report.stage(OPERATORS) as stage:
        under_test = ModelUnderTest(settings, model, max(len(golden.sample.tokens), PASSAGE_TOKENS))
        _check_operators(stage, report, under_test)
    if under_test is None:
        return None
    with report.stage(LAYERS) as stage:
        under_test.run(golden.sample, comparison := Comparison(golden))
        report.divergences = comparison.divergences
        _report_layers(stage, comparison, options.release)
        _report_uncompared_layers(
            stage, comparison, under_test, golden.sample.image is not None, options.release
        )
    with report.stage(LOGITS) as stage:
        target = AccuracyTarget(golden, check_logits(stage, under_test, golden))
        check_perplexity(stage, under_test, options.max_perplexity)
    if options.profile:
        with report.stage(PROFILE) as stage:
            profile(stage, under_test, golden.sample)
    return target


def declare_network(model: Model) -> tuple[WeightScope, LanguageModel]:
    """Build the model's modules without reading any weights.

    Return the `WeightScope`, which lists the parameters that the modules declared, and the top-level module.
    """
    return (scope := WeightScope(Backend(torch.device("cpu")))), build_network(scope, model)


def make_checkpoint_reader(model: Model, checkpoint: Checkpoint) -> CheckpointReader:
    """Return a reader for the checkpoint tensors that the model's parameters are loaded from."""
    scope, network = declare_network(model)
    return CheckpointReader(
        checkpoint, model, [parameter for _, parameter in scope.declared], network.unused_tensors
    )


def make_reference(settings: Settings, model: Model, sources: CheckpointReader, tokens: int | None) -> Golden:
    """Run a reference implementation on a test input of `tokens` text tokens, and return its activations.

    The reference is transformers if that is installed and implements the architecture, and otherwise
    Daybreak's own reference backend. `sources` reads the checkpoint's tensors. If `tokens` is None, the text
    has `DEFAULT_TOKENS`, or the model's maximum if that is less. A vision model's input also has an image.
    """
    sample = make_sample(model, tokens or min(DEFAULT_TOKENS, model.architecture.max_positions))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if importlib.util.find_spec("transformers"):
        from daybreak_cli.tools.verify.model import transformers_reference

        if transformers_reference.is_implemented(model):
            return transformers_reference.run_transformers(model, sources, sample)
    return run_torch_reference(settings, model, sample)


def _describe_reference(stage: VerifyStage, report: VerifyReport, golden: Golden) -> None:
    """Record in the report which implementation produced the reference outputs in `golden`.

    If Daybreak's own reference backend did, the check of the model's equations is recorded as skipped.
    """
    report.facts["reference"] = golden.source
    sample = f"{len(golden.sample.tokens)} tokens{' with an image' if golden.sample.image else ''}"
    stage.check("source", True, f"{golden.source}: {len(golden.points):,} points on {sample}")
    if golden.source == TORCH_REFERENCE_SOURCE:
        remedy = "" if importlib.util.find_spec("transformers") else ", or `pip install transformers`"
        stage.skip(
            "equations",
            "the reference is not independent, so it checks only kernels, quantization and the cache. "
            f"Give --golden from another implementation{remedy}",
        )


def _check_operators(stage: VerifyStage, report: VerifyReport, under_test: ModelUnderTest) -> None:
    """Compare each backend operator that the model uses with the reference backend's implementation.

    Also report the operators for which the backend falls back to that implementation: as a failure if an
    operator failed its start-up probe, and otherwise as a note. The backend, the quantization and the KV
    cache type are added to `report.facts`.
    """
    for part, loaded in under_test.parts.items():
        ops, numerics = loaded.ops, loaded.numerics
        cases = cases_for(under_test.model, part, [parameter for parameter, _ in loaded.weights])
        results = list(run_cases(ops, numerics, cases))
        for case, shape, result in results:
            if result.fault:
                stage.check(
                    case.operator, False, f"{part}, {case.variant or 'plain'}, {shape.name}: {result.fault}"
                )
        if not any(result.fault for _, _, result in results):
            worst, count = max(r.error for _, _, r in results), len({c.operator for c in cases})
            finding = f"{count} operators match their definitions, with errors of up to {worst:.0e}"
            stage.check(part, True, finding)
        if failed := [entry for entry in ops.fallbacks if "failed its probe" in entry]:
            stage.check(part, False, f"disabled: {', '.join(failed)}")
        elif ops.fallbacks:
            stage.note(part, f"falls back to the reference backend: {', '.join(ops.fallbacks)}")
        cache = "int8" if numerics.int8_kv else str(numerics.kv_dtype).removeprefix("torch.")
        stored = "as stored, and otherwise " if under_test.model.is_quantized else ""
        report.facts |= {"back end": str(ops), "quantization": stored + numerics.scheme, "KV cache": cache}


def _report_layers(stage: VerifyStage, comparison: Comparison, is_release: bool) -> None:
    """Add the results of the layer-by-layer comparison with the reference to `stage`.

    They are a table of errors by layer, the tensors that exceeded their tolerance, and the top-k selections
    that differ only by rounding. With `is_release`, untested sparse attention makes the report incomplete.
    """
    point_errors, faults = list(comparison.point_errors.values()), comparison.divergences
    rows = []
    for (part, layer), group in groupby(point_errors, lambda errors: (errors.part, errors.layer)):
        points = list(group)
        shown = next(
            (each for each in points if each.failed_in), max(points, key=lambda each: each.fraction_of_limit)
        )
        cells = shown.name, " > ".join(shown.operators), shown.error, shown.limit
        rows.append((part, layer, len(points), *cells, "FAIL" if shown.failed_in else "ok"))
    columns = "Part", "Layer", "Points", "Nearest to its limit", "Operators", "Error", "Limit", ""
    stage.tables.append(Table("By layer", columns, rows))
    if faults:
        stage.check("first divergence", False, str(faults[0]))
        if faults[1:]:
            stage.check("later ones", False, abbreviate_names([fault.point for fault in faults[1:]]))
    elif any(errors.layer is not None for errors in point_errors):
        stage.check(
            "points", True, f"all {len(point_errors):,} agree, in chunks, after a KV transfer and in decode"
        )
    if unmatched := comparison.unmatched:
        stage.skip(
            "some points", f"nothing here corresponds to {abbreviate_names(unmatched, 2)}", required=False
        )
    if ties := comparison.ties:
        widest = max(ties, key=lambda tie: tie.margin)
        stage.note("near-ties", f"{len(ties)} selections differ within rounding. The widest is {widest}")
    if comparison.num_selections.get("keys") == 0:
        reason = "the sample is too short for the indexer to leave out a key. Raise --tokens"
        stage.skip("sparse attention", reason, required=is_release)


def _report_uncompared_layers(
    stage: VerifyStage, comparison: Comparison, under_test: ModelUnderTest, has_image: bool, is_release: bool
) -> None:
    """Record a skipped check for the layers in which no activation was compared with the reference.

    For example, a reference that was run without an image has no activations of the vision encoder. The skip
    makes the report incomplete in that case, or with `is_release`.
    """
    compared = {(errors.part, errors.layer) for errors in comparison.point_errors.values()}
    for part, loaded in under_test.parts.items():
        layers = {layer_of(parameter.sources[0].name) for parameter, _ in loaded.weights}
        if uncompared := sorted(
            layer for layer in layers if layer is not None and (part, layer) not in compared
        ):
            # The logits check still covers every layer that the sample passes through.
            is_unchecked = part == "vision" and not has_image
            names = abbreviate_names(list(map(str, uncompared)))
            reason = f"the reference has no point in {names}. Give a fuller --golden"
            stage.skip(f"{part} layers", reason, required=is_release or is_unchecked)
