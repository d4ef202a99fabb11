"""Reads GLM-5.3-Flash's config into a decoder spec.

The model mixes Kimi Delta Attention (KDA) layers with sparse MLA layers, and has several residual streams and
a vision encoder.
"""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec, describe_decoder
from daybreak_core.architectures.families.latent_config import (
    SPARSE_LAYER_TYPES,
    read_indexer,
    read_kda,
    read_mla,
    read_mlps,
)
from daybreak_core.architectures.layers import Gating, Kda, Mla, VisionSpec
from daybreak_core.architectures.rope import read_axial_theta

LAYER_TYPES = ("linear_attention", *SPARSE_LAYER_TYPES, "full_attention")


@dataclass(frozen=True)
class HyperConnections:
    """Describes hyper-connections, which replace the residual with `streams` parallel streams."""

    streams: int
    iterations: int  # The rounds of Sinkhorn normalization of the mixing matrix.
    eps: float


@dataclass(frozen=True, kw_only=True)
class GlmVit(VisionSpec):
    """Describes GLM's vision encoder."""

    projector_size: int
    frames: int  # The video frames in a patch. A still image is repeated to fill them.
    merge_size: int
    bias: bool
    gating: Gating
    rope_theta: float


@dataclass(frozen=True, kw_only=True)
class Glm5Next(DecoderSpec):
    """Adds GLM's hyper-connections and vision encoder to the decoder's spec."""

    connections: HyperConnections
    vision: GlmVit


def describe(config: Config) -> Glm5Next:
    text = config.section("text_config")
    text.expect("mhc", True)
    text.expect("hc_mult", *range(1, 9))
    eps = text.get("rms_norm_eps", float, 1e-5)
    base = replace(
        describe_decoder(text, _read_attentions(text, eps), read_mlps(text, _gating(text), eps), eps),
        image_token_id=config.get("image_token_id", int),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
    )
    connections = HyperConnections(
        text.size("hc_mult", 4), text.size("hc_sinkhorn_iters", 20), text.get("hc_eps", float, 1e-6)
    )
    vision_spec = _read_vision(config.section("vision_config"), base.hidden_size)
    return Glm5Next(**vars(replace(base, vision=vision_spec)), connections=connections)


def _gating(config: Config) -> Gating:
    config.expect("hidden_act", "silu")
    limit = config.positive("swiglu_limit", 10.0)
    return Gating("silu", limit, limit)


def _read_attentions(config: Config, eps: float) -> list[Kda | Mla]:
    config.expect("qk_rope_head_dim", 0)
    config.expect("index_kpool_always_select_tail", True)
    config.expect("index_kpool_compress", True)
    config.expect("index_kpool", 2, 4, 8, 16, 32)
    kda = read_kda(config, eps, default_bound=-5.0)
    mla = read_mla(config, eps)
    pool = config.size("index_kpool")
    for key in ("index_topk", "index_head_dim"):
        config.size(key, multiple_of=pool)
    indexed = replace(mla, indexer=replace(read_indexer(config, mla), pool=pool))

    layers = config.size("num_hidden_layers")
    if "indexer_types" in config:
        indexers = config.per_layer("indexer_types", layers, "full", "shared")
    else:
        config.expect("index_topk_pattern")
        config.expect("index_topk_freq", 1)
        indexers = ["full"] * layers
    attentions: list[Kda | Mla] = []
    for kind, indexer in zip(config.per_layer("layer_types", layers, *LAYER_TYPES), indexers, strict=True):
        if kind == "linear_attention":
            attentions.append(kda)
        elif indexer == "full":
            attentions.append(indexed)
        elif indexed in attentions:
            attentions.append(replace(mla, reuses_topk_indices=True))
        else:
            raise config.refuse("indexer_types", "a shared indexer needs a full one before it")
    return attentions


def _read_vision(config: Config, text_size: int) -> GlmVit:
    config.expect("in_channels", 3)
    config.expect("out_hidden_size", text_size)
    heads = config.size(config.synonym("num_heads", "num_attention_heads"))
    hidden = config.size("hidden_size", multiple_of=4 * heads)
    return GlmVit(
        layers=config.size(config.synonym("depth", "num_hidden_layers")),
        hidden_size=hidden,
        heads=heads,
        head_size=hidden // heads,
        mlp_size=config.size("intermediate_size"),
        projector_size=config.size("projection_intermediate_size", 10240),
        patch_size=config.size("patch_size", 14),
        frames=config.size("temporal_patch_size", 2),
        merge_size=config.size("spatial_merge_size", 2),
        bias=config.get("attention_bias", bool, True),
        gating=_gating(config),
        rope_theta=read_axial_theta(config),
        norm_eps=config.get("rms_norm_eps", float, 1e-5),
    )
