"""Describes Qwen2, Qwen3 and Qwen3 MoE.

Qwen2 is Llama with biases on the query, key and value projections. Qwen3 is Llama with an RMSNorm on each
head's query and key.
"""

from dataclasses import replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import Moe, read_softmax_routing


def describe_qwen2(config: Config) -> DecoderSpec:
    return _describe(config).with_attention(qkv_bias=True, output_bias=False)


def describe_qwen3(config: Config) -> DecoderSpec:
    base = _describe(config)
    return base.with_attention(head_norm_eps=base.norm_eps)


def describe_qwen3_moe(config: Config) -> DecoderSpec:
    base = describe_qwen3(config)
    experts = config.size(config.synonym("num_experts", "num_local_experts"))
    normalize = config.get("norm_topk_prob", bool, False)
    routing = replace(read_softmax_routing(config, experts), normalize=normalize)
    step = config.size("decoder_sparse_step", 1)
    dense = (
        config.members("mlp_only_layers", range(base.num_layers)) if "mlp_only_layers" in config else set()
    )
    moe = Moe(experts, config.size("moe_intermediate_size", multiple_of=16), routing)
    return base.with_mlps(
        [layer.mlp if n in dense or (n + 1) % step else moe for n, layer in enumerate(base.layer_specs)]
    )


def _describe(config: Config) -> DecoderSpec:
    config.expect("use_sliding_window", False)
    config.ignore("sliding_window")  # The window applies only with `use_sliding_window`.
    config.expect("use_mrope", False)
    config.expect("dual_chunk_attention_config")
    config.expect("mlp_bias", False)
    return llama.describe(config)
