"""Reads Kimi Linear's config into a decoder spec, which also serves as Kimi K3's text model.

The model mixes Kimi Delta Attention (KDA) layers with MLA layers that have no RoPE.
"""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec, describe_decoder
from daybreak_core.architectures.families.latent_config import (
    read_indexer,
    read_kda,
    read_mla,
    read_mlps,
)
from daybreak_core.architectures.layers import SWIGLU, Gating, Kda, Mla


@dataclass(frozen=True, kw_only=True)
class KimiLinear(DecoderSpec):
    """Extends the decoder spec with the setting for Kimi's optional Attention Residuals.

    With that feature, a layer's input is a learned weighted mix of the outputs of earlier groups of layers,
    instead of their plain sum.
    """

    # With attention residuals, the number of layers whose outputs are summed into one entry of the residual.
    # None for ordinary residual connections.
    residual_block: int | None


def describe(config: Config) -> KimiLinear:
    config.expect("mla_use_nope", True)
    eps = config.get("rms_norm_eps", float, 1e-5)
    base = describe_decoder(
        config, _read_attentions(config, eps), read_mlps(config, _gating(config), eps), eps
    )
    block = config.size("attn_res_block_size") if "attn_res_block_size" in config else None
    return KimiLinear(**vars(base), residual_block=block)


def _gating(config: Config) -> Gating:
    config.expect("hidden_act", "silu", "situ")
    if config.get("hidden_act", str, "silu") == "silu":
        return SWIGLU
    return Gating(
        "situ", config.positive("activation_situ_beta"), config.positive("activation_situ_linear_beta")
    )


def _read_attentions(config: Config, eps: float) -> list[Kda | Mla]:
    """Return each layer's attention spec. Kimi's config numbers the layers from 1."""
    numbers = range(1, config.size("num_hidden_layers") + 1)
    section = config.section("linear_attn_config")
    linear = section.members("kda_layers", numbers)
    if section.members("full_attn_layers", numbers) != set(numbers) - linear:
        raise section.refuse("full_attn_layers", "it must list exactly the layers that `kda_layers` does not")
    config.expect("layer_types", ["linear_attention" if n in linear else "full_attention" for n in numbers])
    kda, mla = read_kda(config, eps), read_mla(config, norm_eps=1e-6)
    attentions = {number: kda if number in linear else mla for number in numbers}
    if "dsa_config" in config:
        sparse = config.section("dsa_config")
        sparse.expect("index_rope_dim", 0)
        sparse.expect("index_k_norm_type", "layernorm")
        sparse.expect("index_topk_freq", 1)
        sparse.expect("index_skip_topk_offset", 1)
        indexed = replace(mla, indexer=replace(read_indexer(sparse, mla), norm_eps=eps))
        attentions |= dict.fromkeys(sparse.members("dsa_layers", sorted(set(numbers) - linear)), indexed)
    return list(attentions.values())
