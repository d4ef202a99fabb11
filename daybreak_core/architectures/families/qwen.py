"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalizes each head's query and key."""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import Moe, read_softmax_routing


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(llama.Llama):
    moe: Moe
    dense_layers: tuple[int, ...]


def describe_qwen2(config: Config) -> llama.Llama:
    base = _describe(config)
    return replace(base, attention=replace(base.attention, qkv_bias=True, output_bias=False))


def describe_qwen3(config: Config) -> llama.Llama:
    base = _describe(config)
    return replace(base, attention=replace(base.attention, head_norm_eps=base.norm_eps))


def describe_qwen3_moe(config: Config) -> Qwen3Moe:
    base = describe_qwen3(config)
    experts = config.size(config.synonym("num_experts", "num_local_experts"))
    normalize = config.get("norm_topk_prob", bool, False)
    routing = replace(read_softmax_routing(config, experts), normalize=normalize)
    layers, step = range(base.layers), config.size("decoder_sparse_step", 1)
    listed = config.members("mlp_only_layers", layers) if "mlp_only_layers" in config else set()
    return Qwen3Moe(
        **vars(base),
        moe=Moe(experts, config.size("moe_intermediate_size", multiple_of=16), routing),
        dense_layers=tuple(layer for layer in layers if layer in listed or (layer + 1) % step),
    )


def _describe(config: Config) -> llama.Llama:
    config.expect("use_sliding_window", False)
    config.ignore("sliding_window")  # It counts only with `use_sliding_window`.
    config.expect("use_mrope", False)
    config.expect("dual_chunk_attention_config")
    config.expect("mlp_bias", False)
    return llama.describe(config)
