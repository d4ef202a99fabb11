"""Reads Granite MoE's config into a decoder spec.

The model is Llama with routed experts in place of the MLP. Constants from the config scale its embeddings,
attention scores, residual branches and logits.
"""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import Moe, read_softmax_routing


@dataclass(frozen=True, kw_only=True)
class GraniteMoe(DecoderSpec):
    """Extends the decoder spec with the constants that scale Granite's embeddings and divide its logits."""

    embedding_scale: float
    logits_divisor: float


def describe(config: Config) -> GraniteMoe:
    config.expect("mlp_bias", False)
    config.refuse_null("attention_multiplier")
    base = llama.describe(config).with_attention(scale=config.positive("attention_multiplier", 1.0))
    experts = config.size("num_local_experts", 8)
    moe = Moe(experts, config.size("intermediate_size"), read_softmax_routing(config, experts, active=2))
    residual_scale = config.get("residual_multiplier", float, 1.0)
    return GraniteMoe(
        **vars(replace(base.with_mlps([moe] * base.num_layers), residual_scale=residual_scale)),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        logits_divisor=config.get("logits_scaling", float, 1.0),
    )
