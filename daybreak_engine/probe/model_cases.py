"""Selects the operator test cases that are run at start-up for a given model.

Sizes can decide which code path a kernel takes, so the cases for attention layers, sampling and the largest
matmuls use the model's own sizes. The other cases keep the fixed sizes of `CASES`. Head counts are those of
the whole model, not of one rank's shard.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.description import Architecture, Model
from daybreak_core.architectures.layers import GatedDelta, GroupedAttention, Indexer, Kda, Mla
from daybreak_core.architectures.state import PagedState
from daybreak_engine.layers.parameters import Matrix, Parameter, Part
from daybreak_engine.probe import cases, sampling_cases
from daybreak_engine.probe.cases import CASES, Case
from daybreak_engine.probe.compare import DECODE
from quant.schemes import Precision

# The size of the other dimension, when a matmul is probed at the model's most outputs or most inputs.
NARROW = 64


def cases_for(model: Model, part: Part, parameters: Sequence[Parameter]) -> list[Case]:
    """Return the operator test cases that cover the text or vision `part` of `model`.

    `parameters` describes that part's weights. The cases for attention layers, sampling and the largest
    matmuls use the model's sizes, and the others have fixed sizes. The cases are ordered by operator, as in
    `CASES`.
    """
    state, features = model.architecture.state, {"vision"}
    matrices = [parameter for parameter in parameters if isinstance(parameter, Matrix)]
    if part == "text":
        names = [entry.name for entry in state.paged] + [entry.name for entry in state.slots]
        features = {name.rpartition(".")[2] for name in names}
        if any(matrix.gated for matrix in matrices):
            features.add("experts")
    if model.is_quantized:
        features.add("mxfp4" if "mxfp4" in str(model.quantization.get("format")) else "zeros")
    own = list((_attentions if part == "text" else _vision)(model.architecture))
    if part == "text":
        size = model.architecture.vocab_size
        own.append(cases.sample_case(f"{size} tokens", partial(sampling_cases.sample, vocab_size=size)))
        own.append(cases.logprobs_case(f"{size} tokens", partial(sampling_cases.logprobs, vocab_size=size)))
    replaced = {case.operator for case in own}
    common = [case for case in CASES if case.operator not in replaced and case.needs in (None, *features)]
    order = [case.operator for case in CASES]
    return sorted([*common, *own, *_largest_matmuls(matrices)], key=lambda case: order.index(case.operator))


def _largest_matmuls(matrices: Sequence[Matrix]) -> Iterator[Case]:
    """Yield two matmul test cases: one at the model's largest output size, and one at its largest input size.

    Stacks of per-expert or per-head matrices, and matrices that must stay in float such as routers, are not
    considered. If that leaves no matrix, yield nothing.
    """
    plain = [m for m in matrices if len(m.experts) == 1 and m.precision is not Precision.FLOAT]
    if plain:
        wide, long = max(plain, key=lambda m: m.outputs), max(plain, key=lambda m: m.inputs)
        for matrix, outputs, inputs in ((wide, wide.outputs, NARROW), (long, NARROW, long.inputs)):
            build = partial(cases.linear, precision=matrix.precision, outputs=outputs, inputs=inputs)
            yield Case("linear", f"{outputs} x {inputs}", build, has_weights=True)


def _vision(architecture: Architecture) -> Iterator[Case]:
    if architecture.vision:
        size = architecture.vision.head_size
        yield Case("full_attention", f"heads of {size}", partial(cases.full_attention, size=size))


def _attentions(architecture: Architecture) -> Iterator[Case]:
    """Yield operator test cases for each distinct attention layer of the model, with that layer's sizes."""
    if isinstance(architecture, DecoderSpec):
        for attention in dict.fromkeys(layer.attention for layer in architecture.layer_specs):
            match attention:
                case GroupedAttention():
                    yield from _grouped(attention)
                case GatedDelta():
                    yield from _delta(attention, bound=None, key_heads=attention.key_heads)
                case Kda():
                    yield from _delta(attention, attention.decay_bound, key_heads=None)
                case Mla():
                    yield from _mla(attention, architecture.rope is not None)


def _grouped(spec: GroupedAttention) -> Iterator[Case]:
    size, variant = spec.head_size, f"heads of {spec.head_size}"
    attend = partial(cases.paged_attention, heads=spec.heads, key_heads=spec.kv_heads, size=size)
    yield Case(
        "apply_rotary_emb",
        variant,
        partial(cases.apply_rotary_emb, width=size, rotary_size=2 * len(spec.rope.frequencies)),
    )
    yield Case(
        "reshape_and_cache",
        variant,
        partial(cases.reshape_and_cache, state=PagedState("keys", spec.kv_heads, size, True)),
    )
    yield Case("paged_attention", variant, attend)
    yield Case(
        "capture_graph", variant, partial(cases.capture_graph, attention=attend, width=spec.heads * size)
    )


def _delta(spec: GatedDelta | Kda, bound: float | None, key_heads: int | None) -> Iterator[Case]:
    rule = partial(cases.delta_rule, bound=bound, heads=spec.heads, size=spec.head_size, key_heads=key_heads)
    variant = f"heads of {spec.head_size}"
    yield Case(
        "causal_conv1d",
        variant,
        partial(cases.causal_conv1d, width=spec.conv_dim, conv_kernel_size=spec.conv_kernel_size),
    )
    yield Case("delta_rule", variant, rule)


def _mla(spec: Mla, is_rotated: bool) -> Iterator[Case]:
    rope_size, is_sparse = spec.rope_size, bool(spec.indexer or spec.reuses_topk_indices)
    variant = f"{spec.rank} + {rope_size}{', sparse' * is_sparse}"
    latent = partial(
        cases.latent_attention, has_k_pe=rope_size > 0, heads=spec.heads, rank=spec.rank, rope_size=rope_size
    )
    attend = partial(latent, top_k=64 * is_sparse)
    yield Case(
        "reshape_and_cache",
        variant,
        partial(cases.reshape_and_cache, state=PagedState("latents", 1, spec.rank)),
    )
    yield Case("latent_attention", variant, attend)
    yield Case(
        "capture_graph", variant, partial(cases.capture_graph, attention=attend, width=spec.heads * spec.rank)
    )
    if is_rotated and rope_size:
        rotary = partial(cases.apply_rotary_emb, rotary_size=rope_size)
        yield Case(
            "apply_rotary_emb", variant, partial(rotary, width=rope_size, interleaved=spec.rope_interleaved)
        )
        if spec.indexer:
            yield Case("apply_rotary_emb", "part of a head", partial(rotary, width=spec.indexer.head_size))
    if spec.indexer:
        yield from _indexer(spec.indexer)
        indexed = partial(latent, top_k=128, indexed=True, index_size=spec.indexer.head_size)
        yield cases.selection_case("indexed_attention", variant, indexed)


def _indexer(spec: Indexer) -> Iterator[Case]:
    """Yield the test cases for sparse attention's indexer, which selects the top-k tokens to attend to.

    The first case checks the ranking. It uses many heads, because scores often tie with few heads, and a
    small top-k, because a large one would select every key. A second case uses the model's own top-k, if that
    is large enough to select every key of the test batch. A last case tests key pooling, if the model pools
    keys.
    """
    indexer_topk = partial(cases.indexer_topk, pool=spec.pool, size=spec.head_size)
    ranking = partial(indexer_topk, heads=max(spec.heads, 32), count=128 if spec.pool == 1 else 48)
    yield cases.selection_case("indexer_topk", f"heads of {spec.head_size}", ranking)
    if spec.top_k >= max(span.stop for span in DECODE.spans):
        full_top_k = partial(indexer_topk, heads=spec.heads, count=spec.top_k // spec.pool)
        yield cases.selection_case("indexer_topk", f"top {spec.top_k}", full_top_k)
    if spec.pool > 1:
        yield Case("pool_and_cache", "", partial(cases.pool_and_cache, pool=spec.pool, width=spec.head_size))
