"""Reads Llama's config into a decoder spec. Similar models, such as Qwen2, start from this spec."""

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec, describe_decoder
from daybreak_core.architectures.layers import GroupedAttention, Mlp
from daybreak_core.architectures.rope import Rope, read_rope


def describe(config: Config, activation: str = "silu") -> DecoderSpec:
    """Describe a decoder whose layers all have grouped-query attention and a dense MLP.

    `activation` is the only value of `hidden_act` that is accepted. It is used just for that check: the MLP
    in the returned spec is SwiGLU.
    """
    config.expect("hidden_act", activation)
    config.expect("rope_interleaved", False)
    hidden, layers = config.size("hidden_size"), config.size("num_hidden_layers")
    head_size = config.size("head_dim", hidden // config.size("num_attention_heads"), multiple_of=2)
    attention = read_attention(config, head_size, read_rope(config, head_size))
    mlp = Mlp(config.size("intermediate_size"), bias=config.get("mlp_bias", bool, False))
    return describe_decoder(
        config,
        [attention] * layers,
        [mlp] * layers,
        config.get("rms_norm_eps", float, 1e-6),
        attention.rope,
        max_positions=config.size("max_position_embeddings", 2048),
        has_mtp_layer=False,
    )


def read_attention(config: Config, head_size: int, rope: Rope) -> GroupedAttention:
    """Read the head counts and the bias setting of grouped-query attention from Llama's config keys."""
    heads = config.size("num_attention_heads")
    kv_heads, bias = config.size("num_key_value_heads", heads), config.get("attention_bias", bool, False)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    return GroupedAttention(heads, kv_heads, head_size, head_size**-0.5, rope, bias, bias)
