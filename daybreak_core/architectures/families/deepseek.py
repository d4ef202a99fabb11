"""Describes DeepSeek-V3, which has MLA with RoPE in every layer, and V3.2, which adds a sparse indexer."""

from dataclasses import replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec, describe_decoder
from daybreak_core.architectures.families.latent_config import (
    SPARSE_LAYER_TYPES,
    read_indexer,
    read_mla,
    read_mlps,
)
from daybreak_core.architectures.layers import SWIGLU, Mla
from daybreak_core.architectures.rope import Rope, read_rope


def describe_v3(config: Config) -> DecoderSpec:
    return _describe(config, *_read_attention(config))


def describe_v32(config: Config) -> DecoderSpec:
    config.expect("index_topk_freq", 1)
    config.expect("index_topk_pattern")
    config.expect("indexer_rope_interleave", False)
    config.expect("rope_interleave", True)
    if "layer_types" in config:
        config.per_layer("layer_types", config.size("num_hidden_layers"), *SPARSE_LAYER_TYPES)
    mla, rope = _read_attention(config)
    indexer = read_indexer(config, mla)
    if indexer.head_size < mla.rope_size:
        raise config.refuse("index_head_dim", f"its first {mla.rope_size} channels are rotated")
    return _describe(config, replace(mla, indexer=indexer), rope)


def _read_attention(config: Config) -> tuple[Mla, Rope]:
    mla = read_mla(config, norm_eps=1e-6)
    rope = read_rope(config, config.size("qk_rope_head_dim", multiple_of=2))
    interleaved = config.get("rope_interleave", bool, True)
    return replace(mla, scale=mla.scale * rope.score_factor, rope_interleaved=interleaved), rope


def _describe(config: Config, mla: Mla, rope: Rope) -> DecoderSpec:
    config.expect("hidden_act", "silu")
    eps = config.get("rms_norm_eps", float, 1e-6)
    mlps = read_mlps(config, SWIGLU, eps)
    return describe_decoder(config, [mla] * len(mlps), mlps, eps, rope)
