"""Compares shape traces with the same models when they are really loaded and run."""

import math
from collections import Counter
from itertools import product

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from daybreak_cli.tools.plan.footprint import footprint_of
from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_engine.backends import Backend
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.reference import OPERATORS
from daybreak_engine.distributed.collectives import GroupCoordinator
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.engine import EngineCore
from daybreak_engine.layers.parameters import Matrix, WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.numerics import choose_numerics
from daybreak_engine.runner.model_runner import ModelRunner
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.shape_trace.backends import BackendTraits, coverage, traits_of
from daybreak_engine.shape_trace.packing import PackingEstimator
from daybreak_engine.shape_trace.rank import RankTrace
from daybreak_engine.weights.loader import load_model
from testkit.engine import embeddings_of
from tests.quant.formats import convert
from tests.quant.test_formats import FORMATS


def rank_trace_of(settings, backend="cpu", **parallel_sizes):
    model = open_model(settings)
    numerics = choose_numerics(settings, model, on_cpu=backend == "cpu")
    return RankTrace(model, PackingEstimator(model, numerics, traits_of(backend)), **parallel_sizes)


def assert_weights_take_what_is_predicted(folder, cache, **options):
    settings = Settings(model=str(folder), cache_dir=cache, **options)
    loaded = load_model(settings, open_model(settings), "text")
    packed = max(path.stat().st_size for path in cache.glob("weights/*.pack"))
    footprint = footprint_of(rank_trace_of(settings))
    # The tolerance covers the packed file's index and padding, which matter in a tiny model.
    assert footprint.weight_bytes[footprint.scheme].text == pytest.approx(packed, rel=0.03)
    return loaded, footprint


@pytest.mark.parametrize(
    ("family", "scheme"), [*product(FAMILIES, ["w8a8"]), *product(["kimi_k31"], ["none", "w4a16"])]
)
def test_weights_and_state_take_what_is_predicted(checkpoint, tmp_path, family, scheme):
    loaded, footprint = assert_weights_take_what_is_predicted(
        checkpoint(family), tmp_path, quantization=scheme
    )
    settings = Settings(model=str(checkpoint(family)), kv_cache_memory_bytes=64 << 20, max_model_len=256)
    runner = ModelRunner(loaded, settings, open_model(settings))
    assert len(runner.kv.read_block(0, 0, 32)) == 32 * footprint.kv_bytes_per_token
    assert runner.state_checkpoint_bytes == footprint.state_bytes_per_sequence


@pytest.mark.parametrize("name", FORMATS)
def test_stored_quantized_formats_take_what_is_predicted(checkpoint, tmp_path, name):
    folder, _ = convert(checkpoint("qwen2"), tmp_path, FORMATS[name])
    _, footprint = assert_weights_take_what_is_predicted(folder, tmp_path / "cache")
    stored = sum(x.nbytes for path in folder.glob("*.safetensors") for x in load_file(path).values())
    # Rows are short here, so the dtype of their scales affects the size.
    assert footprint.checkpoint_bytes == pytest.approx(stored, rel=0.06)


def test_mxfp4_experts_take_what_is_predicted(checkpoint, tmp_path):
    assert_weights_take_what_is_predicted(checkpoint("kimi_k31", mxfp4=True), tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trace_has_the_calls_of_a_real_step(checkpoint, family, monkeypatch):
    folder = checkpoint(family)
    settings = Settings(
        model=str(folder), cache_dir=folder.parent / "cache", backend="reference", max_model_len=256
    )
    model, calls = open_model(settings), Counter()
    runner = ModelRunner(loaded := load_model(settings, model, "text"), settings, model)
    for name in OPERATORS:

        def counted(*arguments, name=name, operator=getattr(loaded.ops, name), **named):  # noqa: B008
            calls[name] += 1
            return operator(*arguments, **named)

        monkeypatch.setattr(loaded.ops, name, counted)
    engine = EngineCore(runner, max_model_len=256, **settings.batch_limits._asdict())
    engine.generate([EngineCoreRequest([5], SamplingParams(1, temperature=1.0))])
    del calls["copy"]  # The runner copies the hidden states itself, outside the model.
    trace, traced = rank_trace_of(settings).text, Counter()
    for work, count in sum(trace.layers, trace.logits).items():
        traced[work.operator] += count
    assert traced == calls


def test_work_follows_the_textbook_formulas(checkpoint):
    rank_trace = rank_trace_of(Settings(model=str(checkpoint("granitemoe"))))
    spec = rank_trace.model.architecture
    attention, moe, hidden = spec.layer_specs[0].attention, spec.layer_specs[0].mlp, spec.hidden_size
    width, kv_width = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    work = list(rank_trace.text.layers[0].elements())
    assert sum(each.products * (each.top_k or 1) for each in work) == hidden * (
        2 * width + 2 * kv_width + moe.experts + 3 * moe.routing.active * moe.size
    )
    assert sum(each.key_products for each in work) == 2 * width
    assert sum(each.key_bytes for each in work) == 2 * kv_width * 2


def test_ranks_divide_the_work_and_add_collectives(checkpoint):
    settings = Settings(model=str(checkpoint("kimi_k31")))
    unsharded, halved, context_parallel = (
        list(rank_trace_of(settings, **parallel_sizes).text.layers[3].elements())
        for parallel_sizes in ({}, {"tensor": 2}, {"tensor": 2, "context": 2})
    )

    def attention(work, amount):
        return sum(getattr(each, amount) for each in work if "latent_attention" in each.operator)

    assert attention(unsharded, "key_products") == 2 * attention(halved, "key_products") > 0
    assert attention(halved, "key_products") == attention(context_parallel, "key_products")
    assert (
        attention(unsharded, "key_bytes")
        == attention(halved, "key_bytes")
        == 2 * attention(context_parallel, "key_bytes")
    )
    assert [sum(bool(each.link_bytes) for each in work) for work in (unsharded, halved)] == [0, 2]
    assert sum(bool(each.link_bytes) for each in context_parallel) > 2


@pytest.mark.parametrize(
    ("family", "expert_parallel"), [("llama", False), ("kimi_k31", False), ("kimi_k31", True)]
)
def test_a_rank_holds_the_matrices_that_the_engine_gives_it(checkpoint, family, expert_parallel):
    rank_trace = rank_trace_of(
        Settings(model=str(checkpoint(family))), tensor=2, expert_parallel=expert_parallel
    )
    scope = WeightScope(
        Backend(torch.device("cpu")), Placement(GroupCoordinator(2, 1), expert_parallel=expert_parallel)
    )
    build_network(scope, rank_trace.model)

    def values(parameter):
        return sum(math.prod(s.matrix_shape) for s in parameter.sources) * isinstance(parameter, Matrix)

    traced = sum(
        values(each.parameter) * (each.experts // (1 + expert_parallel) or 1)
        for each in rank_trace.scope.declarations
    )
    assert traced == sum(values(parameter) for _, parameter in scope.declared)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.images])
def test_an_image_has_as_many_tokens_as_the_vision_encoder_gives(checkpoint, family):
    rank_trace, size = rank_trace_of(Settings(model=str(checkpoint(family)))), (600, 300)
    pixels = load_image_processor(rank_trace.model).pixels(Image.new("RGB", size), "auto")
    assert rank_trace.image(size).tokens == len(embeddings_of(checkpoint(family), pixels))


def test_peak_activation_bytes_are_small_and_independent_of_earlier_traces(checkpoint):
    first, second = (rank_trace_of(Settings(model=str(checkpoint("idefics3")))) for _ in range(2))
    second.image((600, 300))
    widest = max(work.activation_bytes for work in first.text.layers[0])
    assert widest <= first.text.peak_bytes == second.text.peak_bytes < 3 * widest


def test_coverage_agrees_with_the_backends_own_reports():
    from daybreak_engine.backends.triton.backend import LEFT_TO_TORCH, TritonBackend

    assert traits_of("triton") == BackendTraits.of(TritonBackend, LEFT_TO_TORCH)
    slow = [name for name in OPERATORS if coverage(traits_of("cpu"), None, name, []).slow]
    assert slow == CpuBackend(1).fallbacks


def test_ascend_keeps_mxfp4_as_two_int4_codes(checkpoint):
    settings = Settings(model=str(checkpoint("kimi_k31", mxfp4=True)))
    on_cpu, on_npu = (
        sum(rank_trace.sizes[id(each)] for each in rank_trace.scope.declarations if each.experts)
        for rank_trace in (rank_trace_of(settings), rank_trace_of(settings, "ascend"))
    )
    assert on_npu == 2 * on_cpu
