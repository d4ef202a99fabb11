"""Llama and the decoders that differ from it only in constants."""

from dataclasses import dataclass

from families.config import Config
from families.description import Architecture
from families.rope import Rope, read_rope
from families.state import PagedState, StateLayout


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    head_norm_eps: float | None = None  # Of the norms on each head's query and key, if there are any.


@dataclass(frozen=True, kw_only=True)
class Llama(Architecture):
    layers: int
    attention: GroupedAttention
    mlp_size: int
    mlp_bias: bool
    norm_eps: float
    tied_embeddings: bool


def describe(config: Config) -> Llama:
    config.expect("hidden_act", "silu")
    config.expect("rope_interleaved", False)
    hidden, layers = config.size("hidden_size"), config.size("num_hidden_layers")
    heads = config.size("num_attention_heads")
    kv_heads, head_size = (
        config.size("num_key_value_heads", heads),
        config.size("head_dim", hidden // heads, multiple_of=2),
    )
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    bias = config.get("attention_bias", bool, False)
    rope = read_rope(config, head_size)
    paged = tuple(
        PagedState(f"{layer}.{part}", kv_heads, head_size, is_key=part == "keys")
        for layer in range(layers)
        for part in ("keys", "values")
    )
    return Llama(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        max_positions=max(config.size("max_position_embeddings", 2048), rope.positions),
        state=StateLayout(paged),
        layers=layers,
        attention=GroupedAttention(heads, kv_heads, head_size, head_size**-0.5, rope, bias, bias),
        mlp_size=config.size("intermediate_size"),
        mlp_bias=config.get("mlp_bias", bool, False),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
    )
