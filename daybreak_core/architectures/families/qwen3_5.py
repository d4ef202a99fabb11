"""Describes Qwen3.5: Gated DeltaNet and gated attention layers, dense or MoE, and a vision encoder."""

import math
from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec, describe_decoder
from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import (
    GatedDelta,
    GroupedAttention,
    Mlp,
    Moe,
    VisionSpec,
    read_softmax_routing,
)
from daybreak_core.architectures.mrope import MRope
from daybreak_core.architectures.rope import read_axial_theta, read_grid_rope


@dataclass(frozen=True, kw_only=True)
class QwenVit(VisionSpec):
    """Describes Qwen's vision encoder."""

    frames: int  # The video frames in a patch. A still image is repeated to fill them.
    merge_size: int
    position_side: int  # The side of the square table of learned position embeddings.
    rope_theta: float


@dataclass(frozen=True, kw_only=True)
class Qwen35(DecoderSpec):
    """Adds Qwen3.5's tensor name prefix and optional vision encoder to the decoder's spec."""

    prefix: str  # The start of the text model's tensor names.
    vision: QwenVit | None = None


def describe(config: Config) -> Qwen35:
    """Build the spec of a multimodal Qwen3.5 model from its config.

    The vision encoder is left out if the config sets `language_model_only`.
    """
    text = config.section("text_config")
    base = describe_text(text)
    tied = config.get("tie_word_embeddings", bool, base.tied_embeddings)
    base = replace(base, prefix="model.language_model", tied_embeddings=tied)
    if config.get("language_model_only", bool, False):
        return base
    vision_spec = _read_vision(config.section("vision_config"), base.hidden_size)
    image_token_id = config.get("image_token_id", int)
    return replace(
        base, image_token_id=image_token_id, vision=vision_spec, mrope=MRope(vision_spec.merge_size)
    )


def describe_text(config: Config) -> Qwen35:
    """Build the spec of Qwen3.5's text model, from a text-only config or a multimodal `text_config`."""
    config.expect("hidden_act", "silu")
    config.expect("mlp_only_layers", [])
    eps, layers = config.get("rms_norm_eps", float, 1e-6), config.size("num_hidden_layers")
    if "layer_types" in config:
        kinds = config.per_layer("layer_types", layers, "linear_attention", "full_attention")
        is_full = [kind == "full_attention" for kind in kinds]
    else:
        is_full = [(layer + 1) % config.size("full_attention_interval", 4) == 0 for layer in range(layers)]
    attention, delta = _read_attention(config, eps), _read_delta(config, eps)
    attentions = [attention if full else delta for full in is_full]
    base = describe_decoder(config, attentions, [_read_mlp(config)] * layers, eps, attention.rope)
    return Qwen35(**vars(replace(base, norm_offset=1.0)), prefix="model")


def _read_attention(config: Config, eps: float) -> GroupedAttention:
    config.expect("attn_output_gate", True)
    size = config.size("head_dim")
    plain = llama.read_attention(config, size, read_grid_rope(config, size))
    return replace(plain, head_norm_eps=eps, norm_offset=1.0, output_gate=True)


def _read_delta(config: Config, eps: float) -> GatedDelta:
    config.expect("output_gate_type", "swish", "silu")
    key_heads, size = config.size("linear_num_key_heads"), config.size("linear_key_head_dim", multiple_of=32)
    config.expect("linear_value_head_dim", size)
    heads = config.size("linear_num_value_heads", multiple_of=key_heads)
    return GatedDelta(heads, key_heads, size, config.size("linear_conv_kernel_dim", 4, minimum=2), eps)


def _read_mlp(config: Config) -> Mlp | Moe:
    if "num_experts" not in config:
        return Mlp(config.size("intermediate_size"))
    config.expect("norm_topk_prob", True)
    experts = config.size("num_experts")
    return Moe(
        experts,
        config.size("moe_intermediate_size", multiple_of=16),
        read_softmax_routing(config, experts),
        shared_size=config.size("shared_expert_intermediate_size"),
        shared_gate=True,
    )


def _read_vision(config: Config, text_size: int) -> QwenVit:
    config.expect("in_channels", 3)
    config.expect("hidden_act", "gelu_pytorch_tanh")
    config.expect("out_hidden_size", text_size)
    config.expect("deepstack_visual_indexes", [])
    heads = config.size(config.synonym("num_heads", "num_attention_heads"))
    positions = config.size("num_position_embeddings", 2304)
    if math.isqrt(positions) ** 2 != positions:
        raise config.refuse("num_position_embeddings", "it must be a square number")
    hidden = config.size("hidden_size", multiple_of=4 * heads)
    return QwenVit(
        layers=config.size(config.synonym("depth", "num_hidden_layers")),
        hidden_size=hidden,
        heads=heads,
        head_size=hidden // heads,
        mlp_size=config.size("intermediate_size"),
        patch_size=config.size("patch_size", 16),
        norm_eps=1e-6,
        frames=config.size("temporal_patch_size", 2),
        merge_size=config.size("spatial_merge_size", 2),
        position_side=math.isqrt(positions),
        rope_theta=read_axial_theta(config),
    )
