"""Llama and the decoders that differ from it only in constants."""

from dataclasses import dataclass

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.description import Architecture
from daybreak_core.architectures.layers import GroupedAttention
from daybreak_core.architectures.rope import Rope, read_rope
from daybreak_core.architectures.state import StateLayout


@dataclass(frozen=True, kw_only=True)
class Llama(Architecture):
    layers: int
    attention: GroupedAttention
    mlp_size: int
    mlp_bias: bool
    norm_eps: float


def describe(config: Config, activation: str = "silu") -> Llama:
    config.expect("hidden_act", activation)
    config.expect("rope_interleaved", False)
    hidden, layers = config.size("hidden_size"), config.size("num_hidden_layers")
    head_size = config.size("head_dim", hidden // config.size("num_attention_heads"), multiple_of=2)
    attention = read_attention(config, head_size, read_rope(config, head_size))
    return Llama(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        max_positions=max(config.size("max_position_embeddings", 2048), attention.rope.positions),
        state=StateLayout(tuple(state for layer in range(layers) for state in attention.states(layer))),
        layers=layers,
        attention=attention,
        mlp_size=config.size("intermediate_size"),
        mlp_bias=config.get("mlp_bias", bool, False),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
    )


def read_attention(config: Config, head_size: int, rope: Rope) -> GroupedAttention:
    heads = config.size("num_attention_heads")
    kv_heads, bias = config.size("num_key_value_heads", heads), config.get("attention_bias", bool, False)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    return GroupedAttention(heads, kv_heads, head_size, head_size**-0.5, rope, bias, bias)
