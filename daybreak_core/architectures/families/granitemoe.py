"""Granite MoE: Llama with routed experts in place of the MLP, and four fixed multipliers."""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import Moe, read_softmax_routing


@dataclass(frozen=True, kw_only=True)
class GraniteMoe(llama.Llama):
    moe: Moe
    embedding_scale: float
    residual_scale: float
    logits_divisor: float


def describe(config: Config) -> GraniteMoe:
    config.expect("mlp_bias", False)
    config.refuse_null("attention_multiplier")
    base = llama.describe(config)
    attention = replace(base.attention, scale=config.positive("attention_multiplier", 1.0))
    experts = config.size("num_local_experts", 8)
    return GraniteMoe(
        **vars(replace(base, attention=attention)),
        moe=Moe(experts, base.mlp_size, read_softmax_routing(config, experts, active=2)),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logits_divisor=config.get("logits_scaling", float, 1.0),
    )
