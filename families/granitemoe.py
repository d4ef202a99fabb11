"""Granite MoE: Llama with routed experts in place of the MLP, and four fixed multipliers."""

from dataclasses import dataclass, replace

from families import llama
from families.config import Config


@dataclass(frozen=True, kw_only=True)
class GraniteMoe(llama.Llama):
    experts: int
    active_experts: int
    embedding_scale: float
    residual_scale: float
    logits_divisor: float


def describe(config: Config) -> GraniteMoe:
    config.expect("mlp_bias", False)
    base = llama.describe(config)
    attention = replace(base.attention, scale=config.positive("attention_multiplier", 1.0))
    experts, active = config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2)
    if active > experts:
        raise config.refuse("num_experts_per_tok", f"there are only {experts} experts")
    return GraniteMoe(
        **vars(replace(base, attention=attention)),
        experts=experts,
        active_experts=active,
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logits_divisor=config.get("logits_scaling", float, 1.0),
    )
