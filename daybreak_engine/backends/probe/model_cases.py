"""The cases that one model needs. Where a size decides an operator's path, they have the model's own."""

from collections.abc import Iterator, Sequence
from functools import partial

from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.description import Architecture, Model
from daybreak_core.architectures.layers import GatedDelta, GroupedAttention, Indexer, Kda, Mla
from daybreak_core.architectures.state import PagedState
from daybreak_engine.backends.probe import cases
from daybreak_engine.backends.probe.cases import CASES, Case
from daybreak_engine.backends.probe.compare import DECODE
from daybreak_engine.weights.parameters import Matrix, Parameter, Part
from quant.schemes import Precision

NARROW = 64  # The other side of a matrix that is probed for its width or its length.


def cases_for(model: Model, part: Part, parameters: Sequence[Parameter]) -> list[Case]:
    """In the order of `CASES`."""
    state, features = model.architecture.state, {"tower"}
    matrices = [parameter for parameter in parameters if isinstance(parameter, Matrix)]
    if part == "text":
        names = [entry.name for entry in state.paged] + [entry.name for entry in state.slots]
        features = {name.rpartition(".")[2] for name in names}
        if any(matrix.gated for matrix in matrices):
            features.add("experts")
    if model.is_quantized:
        features.add("mxfp4" if "mxfp4" in str(model.quantization.get("format")) else "zeros")
    own = list((_mixers if part == "text" else _tower)(model.architecture))
    replaced = {case.operator for case in own}
    common = [case for case in CASES if case.operator not in replaced and case.needs in (None, *features)]
    order = [case.operator for case in CASES]
    return sorted([*common, *own, *_extremes(matrices)], key=lambda case: order.index(case.operator))


def _extremes(matrices: Sequence[Matrix]) -> Iterator[Case]:
    plain = [m for m in matrices if len(m.experts) == 1 and m.precision is not Precision.FLOAT]
    if plain:
        wide, long = max(plain, key=lambda m: m.outputs), max(plain, key=lambda m: m.inputs)
        for matrix, outputs, inputs in ((wide, wide.outputs, NARROW), (long, NARROW, long.inputs)):
            build = partial(cases.linear, precision=matrix.precision, outputs=outputs, inputs=inputs)
            yield Case("linear", f"{outputs} x {inputs}", build, has_weights=True)


def _tower(architecture: Architecture) -> Iterator[Case]:
    if architecture.tower:
        size = architecture.tower.head_size
        yield Case("full_attention", f"heads of {size}", partial(cases.full_attention, size=size))


def _mixers(architecture: Architecture) -> Iterator[Case]:
    if isinstance(architecture, DecoderSpec):
        for mixer in dict.fromkeys(layer.attention for layer in architecture.layer_specs):
            match mixer:
                case GroupedAttention():
                    yield from _grouped(mixer)
                case GatedDelta():
                    yield from _delta(mixer, bound=None, key_heads=mixer.key_heads)
                case Kda():
                    yield from _delta(mixer, mixer.decay_bound, key_heads=None)
                case Mla():
                    yield from _mla(mixer, architecture.rope is not None)


def _grouped(spec: GroupedAttention) -> Iterator[Case]:
    size, variant = spec.head_size, f"heads of {spec.head_size}"
    attend = partial(cases.paged_attention, heads=spec.heads, key_heads=spec.kv_heads, size=size)
    yield Case("rotate", variant, partial(cases.rotate, width=size, turned=2 * len(spec.rope.frequencies)))
    yield Case("store", variant, partial(cases.store, state=PagedState("keys", spec.kv_heads, size, True)))
    yield Case("paged_attention", variant, attend)
    yield Case("record", variant, partial(cases.record, attention=attend, width=spec.heads * size))


def _delta(spec: GatedDelta | Kda, bound: float | None, key_heads: int | None) -> Iterator[Case]:
    rule = partial(cases.delta_rule, bound=bound, heads=spec.heads, size=spec.head_size, key_heads=key_heads)
    variant = f"heads of {spec.head_size}"
    yield Case("convolve", variant, partial(cases.convolve, width=spec.convolved_size, taps=spec.taps))
    yield Case("delta_rule", variant, rule)


def _mla(spec: Mla, is_rotated: bool) -> Iterator[Case]:
    extra, is_sparse = spec.extra_size, bool(spec.indexer or spec.shares_selection)
    variant = f"{spec.rank} + {extra}{', listed' * is_sparse}"
    latent = partial(
        cases.latent_attention, has_extra=extra > 0, heads=spec.heads, rank=spec.rank, extra=extra
    )
    attend = partial(latent, listed=64 * is_sparse)
    yield Case("store", variant, partial(cases.store, state=PagedState("latents", 1, spec.rank)))
    yield Case("latent_attention", variant, attend)
    yield Case("record", variant, partial(cases.record, attention=attend, width=spec.heads * spec.rank))
    if is_rotated and extra:
        turn = partial(cases.rotate, turned=extra)
        yield Case("rotate", variant, partial(turn, width=extra, neighbours=spec.rotate_neighbours))
        if spec.indexer:
            yield Case("rotate", "part of a head", partial(turn, width=spec.indexer.head_size))
    if spec.indexer:
        yield from _indexer(spec.indexer)
        indexed = partial(latent, listed=128, indexed=True, index_size=spec.indexer.head_size)
        yield cases.selecting("indexed_attention", variant, indexed)


def _indexer(spec: Indexer) -> Iterator[Case]:
    """The ranking is judged on many heads and a short list: few heads tie, and a long list has every key."""
    select = partial(cases.select, pool=spec.pool, size=spec.head_size)
    ranking = partial(select, heads=max(spec.heads, 32), count=128 if spec.pool == 1 else 48)
    yield cases.selecting("select", f"heads of {spec.head_size}", ranking)
    if spec.top_k >= max(span.stop for span in DECODE.spans):
        whole = partial(select, heads=spec.heads, count=spec.top_k // spec.pool)
        yield cases.selecting("select", f"top {spec.top_k}", whole)
    if spec.pool > 1:
        yield Case("store_pooled", "", partial(cases.store_pooled, pool=spec.pool, width=spec.head_size))
