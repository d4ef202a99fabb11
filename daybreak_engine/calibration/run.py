"""Runs a calibration from start to finish, and writes the quantized checkpoint with its quality report."""

import copy
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor

from daybreak_core.architectures.description import Model
from daybreak_core.chat.messages import Json
from daybreak_core.errors import SetupError
from daybreak_core.host.resources import memory_limit
from daybreak_core.settings import Quantization, Settings
from daybreak_engine.calibration import rtn, sensitivity, texts
from daybreak_engine.calibration.backend import CalibratingBackend, CalibrationRows
from daybreak_engine.calibration.budget import SizeBudget, layer_of, name_of
from daybreak_engine.calibration.layerwise import Activations, LayerwiseModel, Tokens, divergences
from daybreak_engine.calibration.progress import CalibrationProgress, open_progress
from daybreak_engine.calibration.smoothing_pairs import sublayers
from daybreak_engine.layers.feed_forward import MixtureOfExperts
from daybreak_engine.layers.parameters import TensorSlice
from daybreak_engine.weights.checkpoint import has_private_weights, open_checkpoint
from daybreak_engine.weights.sources import CheckpointReader
from quant import writer
from quant.cache import WeightCache
from quant.schemes import WeightFormat

log = logging.getLogger(__name__)

# By default, an average expert gets `TOKENS_PER_EXPERT` tokens, with the total kept within these bounds.
TOKENS_PER_EXPERT, MIN_TOKENS, MAX_TOKENS = 4096, 16384, 131072
MAX_HELD_OUT, MIN_PROBE_TOKENS = 2048, 64
WORST_LAYERS = 5
# The files to copy to the output. They are listed by name, since the folder may also hold the user's files.
AUXILIARY_FILES = (
    r"(tokenizer|(video_)?(pre)?processor|generation)_config\.json|(tokenizer|vocab|added_tokens)\.json"
    r"|special_tokens_map\.json|chat_template\.(json|jinja)|(merges|vocab)\.txt|(tokenizer|tiktoken)\.model"
    r"|additional_chat_templates/[^/]+\.jinja"
    r"|(configuration|modeling|tokenization|encoding|(image_)?processing)_\w+\.py|(LICEN[CS]E|NOTICE)[\w.-]*"
)


@dataclass(frozen=True)
class Recipe:
    """Holds the options of `daybreak quantize`.

    Without a `calibration` file, the model generates its own text. Without `tokens`, the number of
    calibration tokens is chosen for the model. A `max_size` of None is not unlimited: the output may then
    take its size under `scheme`, plus some room to promote 4-bit matrices to 8 bits.
    """

    scheme: Quantization
    calibration: Path | None = None
    tokens: int | None = None
    max_size: int | None = None
    # Whether to apply a Hadamard rotation to 8-bit matrices. The default is to do so for `w8a8` only, whose
    # 8-bit activations otherwise lose more accuracy to outliers than calibration recovers.
    rotates: bool | None = None


@dataclass(frozen=True)
class QuantizationReport:
    """Describes a quantized checkpoint's quality, measured on the second half of each held-out sequence.

    The fields are stored in the checkpoint's manifest under these names.
    """

    calibration_tokens: int
    scored_tokens: int
    float_perplexity: float
    perplexity: float
    divergence: float  # The mean KL divergence from the float model, in nats.
    plain_divergence: float  # The same for the baseline: the float checkpoint with load-time RTN.
    worst_layers: dict[str, float]  # The modules with the largest relative output errors, and those errors.
    matrices: int
    eight_bit_matrices: int
    is_calibrated: bool = True  # False if RTN measured better, and was written instead.


@torch.no_grad()
def quantize_model(
    settings: Settings, model: Model, recipe: Recipe, out: Path, progress: Progress
) -> QuantizationReport:
    """Calibrate and quantize the model, write it to the folder `out`, and return the quality report.

    An interrupted run resumes after its last finished layer. If calibration is less accurate on the held-out
    text than round-to-nearest (RTN) at load time, RTN weights may be written instead, and the report's
    `is_calibrated` is then False. `_calibrate` has the rule. `progress` displays the progress bars.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
    layerwise, auxiliary_files = LayerwiseModel(model, CalibratingBackend()), _auxiliary_files(model.folder)
    wanted = recipe.tokens or _default_tokens(layerwise)
    total = wanted + min(MAX_HELD_OUT, wanted // 4)
    given = texts.read_sequences(model, recipe.calibration, total) if recipe.calibration else None
    _check_memory(layerwise, sum(map(len, given)) if given else total)
    # Opening the checkpoint may untie the output head, so the network is built again.
    model, checkpoint = open_checkpoint(settings, model)
    layerwise = LayerwiseModel(model, CalibratingBackend())
    layerwise.load(
        CheckpointReader(checkpoint, model, layerwise.parameters, layerwise.network.unused_tensors)
    )
    copied = sum(path.stat().st_size for path in auxiliary_files.values())
    rotates = recipe.scheme == "w8a8" if recipe.rotates is None else recipe.rotates
    budget = SizeBudget(layerwise, recipe.scheme, rotates, recipe.max_size, copied)
    if model.is_quantized:
        log.warning("%s is quantized already, so it is quantized twice. Prefer its original", model.name)
    digest = WeightCache(settings.cache_dir).content_digest(checkpoint)

    plan = budget.formats, budget.candidates, budget.max_size - copied if budget.candidates else None
    identity = digest, model.config, model.quantization, plan, total, given
    with open_progress(settings.cache_dir, identity) as saved:

        def generate_text() -> list[list[int]]:
            task = progress.add_task("Generating calibration text", total=total)
            return texts.generate_sequences(settings, model, total, partial(progress.advance, task))

        calibration, held_out = _split(
            given or saved.get_or_compute("text", generate_text), 1 - wanted / total
        )
        if budget.candidates:
            measure = partial(_measure_sensitivity, layerwise, budget, calibration, progress)
            budget.promote_most_sensitive(saved.get_or_compute("sensitivity", measure))
        # Load-time RTN rotates 8-bit matrices and leaves the embeddings in float, so --no-rotate or a small
        # --max-size rules it out as a fallback.
        has_8_bit_embeddings = any(name.endswith("embed_tokens.weight") for name in budget.formats)
        may_use_load_time_rtn = recipe.rotates is not False and not has_8_bit_embeddings
        fallback = rtn.formats_at_load(layerwise, recipe.scheme) if may_use_load_time_rtn else None
        try:
            report, formats = _calibrate(
                layerwise, recipe.scheme, budget.formats, fallback, calibration, held_out, saved, progress
            )
        except (torch.linalg.LinAlgError, FloatingPointError) as error:  # type: ignore[attr-defined]
            raise SetupError(
                f"The activations of {model.name} overflow on the calibration text. Check that it gives "
                "sound replies with --quantization none."
            ) from error

        task = progress.add_task(f"Writing {out.name}", total=1)
        sources = {source.name: source for parameter in layerwise.parameters for source in parameter.sources}
        incompatibility = _transformers_incompatibility(model, formats)
        config = _config(model, sources, formats, 8 if recipe.scheme == "w8a8" else 4, incompatibility)
        facts = {"source_tensors_sha256": digest, "quantization": recipe.scheme, "report": asdict(report)}
        changed = saved.tensors() if report.is_calibrated else _uncalibrated_tensors(layerwise, formats)
        tensors = _all_tensors(layerwise, sources, formats, changed)
        is_private = has_private_weights(model, checkpoint, out)
        writer.write_folder(out, tensors, config, auxiliary_files, facts, is_private)
        progress.advance(task)
    if incompatibility:
        log.info("transformers will refuse to load this checkpoint, because %s", incompatibility)
    if report.divergence > report.plain_divergence and not may_use_load_time_rtn:
        log.warning(
            "This checkpoint is less accurate than serving %s with --quantization %s. Quantize it again %s",
            model.name,
            recipe.scheme,
            "with a larger --max-size" if has_8_bit_embeddings else "without --no-rotate",
        )
    return report


def _transformers_incompatibility(model: Model, formats: Mapping[str, WeightFormat]) -> str | None:
    """Return why `transformers` cannot run the quantized checkpoint correctly, or None if it can."""
    if model.family == "granitemoe":
        return "it cannot load this family's quantized experts"
    if any(format.rotation for format in formats.values()):
        return "it ignores rotations (see --no-rotate)"
    if any(name.endswith("embed_tokens.weight") for name in formats):
        return "it cannot load 8-bit embeddings (see --max-size)"
    return None


def _default_tokens(layerwise: LayerwiseModel) -> int:
    """Return the default number of calibration tokens.

    An MoE model gets more tokens the smaller the fraction of its experts that a token uses, so that each
    expert sees enough of them.
    """
    mixtures = [part.spec for part in sublayers(layerwise.network) if isinstance(part, MixtureOfExperts)]
    sparsity = max((each.experts // each.routing.active for each in mixtures), default=1)
    return min(MAX_TOKENS, max(MIN_TOKENS, TOKENS_PER_EXPERT * sparsity))


def _check_memory(layerwise: LayerwiseModel, tokens: int) -> None:
    """Raise a SetupError if calibrating on this many tokens cannot fit in the host's memory.

    The estimate is a lower bound: two copies of the inputs and outputs of the widest matmul.
    """
    widest = max(
        each.inputs + each.outputs for each in layerwise.matrices if layer_of(name_of(each)) is not None
    )
    token_bytes = 2 * widest * torch.float32.itemsize
    if tokens * token_bytes > (memory := memory_limit()):
        raise SetupError(
            f"Calibrating on {tokens} tokens needs more than this host's {memory / 1e9:.0f} GB of memory. "
            f"Lower --calibration-tokens to about {memory // token_bytes // 2}."
        )


def _split(sequences: Tokens, fraction: float) -> tuple[Tokens, Tokens]:
    """Return the calibration sequences and the held-out ones.

    The leading sequences are held out: about `fraction` of the tokens, and at least one sequence.
    """
    ends = list(accumulate(map(len, sequences)))
    count = max(1, sum(end <= round(fraction * ends[-1]) for end in ends))
    return sequences[count:], sequences[:count]


def _measure_sensitivity(
    layerwise: LayerwiseModel, budget: SizeBudget, calibration: Tokens, progress: Progress
) -> dict[str, float]:
    """Return, for each matrix that could be promoted to 8 bits, the KL divergence that 4 bits cause.

    Each matrix is measured with all the others in float, on its own copy of a sample of the `calibration`
    text. The sample is the start of that text. Its length makes all copies together about as long as the
    whole text, but is kept between `MIN_PROBE_TOKENS` and one calibration window.
    """
    candidates = budget.candidates
    task = progress.add_task("Measuring sensitivity", total=layerwise.network.num_layers)
    tokens = [token for sequence in calibration for token in sequence]
    length = min(
        max(MIN_PROBE_TOKENS, len(tokens) // len(candidates)), texts.WINDOW, layerwise.model.max_model_len
    )
    return sensitivity.measure(layerwise, candidates, tokens[:length], partial(progress.advance, task))


def _calibrate(
    layerwise: LayerwiseModel,
    scheme: Quantization,
    formats: dict[str, WeightFormat],
    fallback: dict[str, WeightFormat] | None,
    calibration: Tokens,
    held_out: Tokens,
    saved: CalibrationProgress,
    progress: Progress,
) -> tuple[QuantizationReport, dict[str, WeightFormat]]:
    """Calibrate the weights into `saved`, and return the quality report and each tensor's final format.

    The result is compared on the `held_out` text with a baseline: round-to-nearest (RTN) at load time, as
    `daybreak serve --quantization` does it. If calibration has a higher KL divergence than the baseline,
    plain RTN to `formats` is tried too, and the better of the two is kept. If the kept result is still worse
    than the baseline and `fallback` is given, RTN to `fallback`, the baseline's own formats, is chosen
    instead. The report's `is_calibrated` is False whenever RTN was chosen.
    """
    ops, network, tokens = layerwise.ops, layerwise.network, [*calibration, *held_out, *held_out]
    assert isinstance(ops, CalibratingBackend)
    done, activations, errors = saved.resume(tokens)
    rows, ids = sum(map(len, calibration)), torch.tensor([token for each in held_out for token in each])
    ends = accumulate(map(len, held_out))
    scored = torch.cat(
        [torch.arange(end - len(each) // 2, end) - 1 for each, end in zip(held_out, ends, strict=True)]
    )
    ops.begin(network, formats, CalibrationRows(rows, len(ids), scored), saved.save_tensors, errors)
    if activations is None:
        exact, table = layerwise.start(held_out), network.embedding.table
        table.value = ops.quantize_table(table.sources[0], table.value)
        parts = zip(layerwise.start([*calibration, *held_out]).residual, exact.residual, strict=True)
        activations = Activations(tokens, list(map(torch.cat, parts)))
        del table.value
    else:
        log.info("Resuming after layer %d of %d", done, network.num_layers)

    task = progress.add_task("Calibrating", total=network.num_layers + 1, completed=done)
    for number in range(done, network.num_layers):
        activations = layerwise.layer(number, activations)
        ops.end_layer()
        saved.commit(number + 1, activations, ops.errors)
        progress.advance(task)
        if not progress.console.is_terminal:
            log.info("Calibrated layer %d of %d", number + 1, network.num_layers)
    logits, exact_logits = network.compute_logits(network.final_norm(activations.residual)).chunk(2)
    ops.end_layer()
    if not (logits.isfinite().all() and exact_logits.isfinite().all()):
        raise FloatingPointError
    rtn_logits = rtn.logits_quantized_at_load(layerwise, scheme, held_out, scored)
    progress.advance(task)

    def divergence(logits: Tensor) -> float:
        return float(divergences(exact_logits, logits).mean())

    def perplexity(logits: Tensor) -> float:
        return float(F.cross_entropy(logits, ids[scored + 1]).exp())

    report = QuantizationReport(
        calibration_tokens=rows,
        scored_tokens=len(scored),
        float_perplexity=perplexity(exact_logits),
        perplexity=perplexity(logits),
        divergence=divergence(logits),
        plain_divergence=divergence(rtn_logits),
        worst_layers=dict(sorted(ops.errors.items(), key=lambda pair: -pair[1])[:WORST_LAYERS]),
        matrices=len(formats),
        eight_bit_matrices=sum(format.bits == 8 for format in formats.values()),
    )

    def uncalibrated(formats: Mapping[str, WeightFormat]) -> QuantizationReport:
        logits = rtn.logits_in_formats(layerwise, formats, held_out, scored)
        return replace(
            report,
            perplexity=perplexity(logits),
            divergence=divergence(logits),
            worst_layers={},
            matrices=len(formats),
            eight_bit_matrices=sum(format.bits == 8 for format in formats.values()),
            is_calibrated=False,
        )

    if report.divergence > report.plain_divergence:
        report = min(report, uncalibrated(formats), key=lambda each: each.divergence)
    if report.divergence > report.plain_divergence and fallback:
        return uncalibrated(fallback), fallback
    return report, formats


def _config(
    model: Model,
    sources: Mapping[str, TensorSlice],
    formats: Mapping[str, WeightFormat],
    bits: int,
    incompatibility: str | None,
) -> Json:
    """Return the output's config.json: the model's own, with a compressed-tensors `quantization_config`."""
    config = copy.deepcopy(dict(model.config))
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        # The multi-token prediction layers are not written.
        part |= dict.fromkeys(part.keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}, 0)
    floats = {name for name, source in sources.items() if len(source.shape) == 2 and name not in formats}
    if not any(name.endswith("lm_head.weight") for name in sources):
        floats.add("lm_head")  # The head is tied, but other engines still have a module for it.
    return config | {
        "quantization_config": writer.make_quantization_config(formats, floats, bits, incompatibility)
    }


def _uncalibrated_tensors(
    layerwise: LayerwiseModel, formats: Mapping[str, WeightFormat]
) -> Iterator[tuple[str, Tensor]]:
    """Quantize each tensor of `formats` with RTN, and yield the tensors to store for it."""
    for name, format in formats.items():
        weight = layerwise.sources.floats(
            TensorSlice(name, layerwise.sources.entries[name].shape), torch.float32
        )
        yield from writer.tensors_of(name, rtn.quantize_uncalibrated(weight, format)).items()


def _all_tensors(
    layerwise: LayerwiseModel,
    sources: Mapping[str, TensorSlice],
    formats: Collection[str],
    changed: Iterable[tuple[str, Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that quantization `changed`, and then the other tensors of `sources` as floats.

    A stored tensor that the model does not declare, and that is thus not in `sources`, is left out.
    """
    rest = {name for name in sources if name not in formats}
    for name, tensor in changed:
        rest.discard(name)
        yield name, tensor
    for name in sorted(rest):
        whole = TensorSlice(name, layerwise.sources.entries[name].shape)
        yield name, layerwise.sources.floats(whole, layerwise.sources.dtype(whole))


def _auxiliary_files(folder: Path) -> dict[str, Path]:
    """Return the tokenizer, template, processor and licence files, by their paths within `folder`."""
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in files.items() if re.fullmatch(AUXILIARY_FILES, name)}
