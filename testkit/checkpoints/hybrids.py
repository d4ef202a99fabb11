"""Writes random checkpoints of transformers' hybrid families, with the published tensor names."""

import re
import zlib
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from testkit.checkpoints.common import (
    MEDIA_IDS,
    MEDIA_TOKENS,
    MILLION,
    NAMED_IDS,
    VOCAB_SIZE,
    write_json,
    write_tokenizer,
)


class Size(NamedTuple):
    hidden: int
    dense: int
    expert: int
    heads: int
    head_dim: int
    q_rank: int
    kv_rank: int
    index_topk: int
    vision: int


SIZES = {
    "tiny": Size(128, 256, 128, 4, 64, 128, 256, 64, 128),
    "small": Size(1024, 2048, 256, 8, 128, 384, 512, 128, 256),
}
ARCHITECTURES = {
    "glm5_next": "Glm5NextForConditionalGeneration",
    "kimi_linear": "KimiLinearForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
}
ALWAYS_FLOAT32 = re.compile(r"(A_log|dt_bias|e_score_correction_bias|hc_\w+_(base|scale))$")


def make_config(family: str, s: Size):
    text = dict(
        vocab_size=VOCAB_SIZE, hidden_size=s.hidden, intermediate_size=s.dense,
        moe_intermediate_size=s.expert, num_attention_heads=s.heads, num_key_value_heads=s.heads,
        q_lora_rank=s.q_rank, kv_lora_rank=s.kv_rank, qk_nope_head_dim=s.head_dim,
        qk_rope_head_dim=64, v_head_dim=128, hidden_act="silu", rms_norm_eps=1e-5,
        routed_scaling_factor=2.5, first_k_dense_replace=1, topk_group=1, tie_word_embeddings=False,
        **NAMED_IDS,
    )  # fmt: skip
    kda = {"num_heads": s.heads, "head_dim": s.head_dim, "short_conv_kernel_size": 4}
    if family == "kimi_linear":  # Its layer lists count from 1.
        return text | {
            "num_hidden_layers": 8, "model_max_length": MILLION, "q_lora_rank": None, "mla_use_nope": True,
            "num_experts": 16, "num_experts_per_token": 4, "num_shared_experts": 1, "num_expert_group": 1,
            "moe_renormalize": True, "moe_router_activation_func": "sigmoid", "routed_scaling_factor": 2.446,
            "linear_attn_config": kda | {"kda_layers": [1, 2, 3, 5, 6, 7], "full_attn_layers": [4, 8]},
        }  # fmt: skip
    # A key scores exactly 0 when ReLU zeroes every indexer head. With 32 heads, such ties do not occur.
    text |= {
        "max_position_embeddings": MILLION, "index_n_heads": 32, "index_head_dim": 128,
        "index_topk": s.index_topk, "n_routed_experts": 16, "num_experts_per_tok": 4, "n_shared_experts": 1,
        "n_group": 1, "norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    }  # fmt: skip
    if family.startswith("deepseek"):
        yarn = {
            "type": "yarn", "factor": MILLION / 4096, "original_max_position_embeddings": 4096,
            "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
        }  # fmt: skip
        return text | {
            "num_hidden_layers": 4 if s.hidden < 1024 else 8, "n_group": 4, "topk_group": 2,
            "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "rope_scaling": yarn,
        }  # fmt: skip
    # transformers can share a top-k selection only with the very next layer, hence the adjacent 7 and 8.
    layers, sparse = range(9), [3, 7, 8]  # These lists count from 0.
    linear = [i for i in layers if i not in sparse]
    lists = {"kda_layers": linear, "full_attn_layers": sparse}
    clamp = 2.0  # The published 10.0 would never bind on activations of unit scale.
    text |= {
        "model_type": "glm5_next_text", "num_hidden_layers": len(layers), "first_k_dense_replace": 3,
        "layer_types": ["deepseek_sparse_attention" if i in sparse else "linear_attention" for i in layers],
        "mlp_layer_types": ["dense" if i < 3 else "sparse" for i in layers],
        "indexer_types": ["shared" if i == 8 else "full" for i in layers],
        "linear_attn_config": kda | {"gate_lower_bound": -5.0} | lists,
        "qk_rope_head_dim": 0, "qk_nope_head_dim": 2 * s.head_dim, "v_head_dim": 2 * s.head_dim,
        "mla_use_nope": True, "index_kpool": 4, "index_kpool_always_select_tail": True,
        "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "swiglu_limit": clamp,
    }  # fmt: skip
    vision = {
        "model_type": "glm5_next_vision", "depth": 2, "hidden_size": s.vision, "num_heads": s.vision // 64,
        "intermediate_size": 2 * s.vision, "out_hidden_size": s.hidden,
        "projection_intermediate_size": s.dense,
        "patch_size": 14, "temporal_patch_size": 2, "spatial_merge_size": 2, "in_channels": 3,
        "attention_bias": True, "hidden_act": "silu", "rms_norm_eps": 1e-5, "swiglu_limit": clamp,
    }  # fmt: skip
    return dict(text_config=text, vision_config=vision, tie_word_embeddings=False, **MEDIA_IDS)


def hub_tensors(family: str, name: str, shape: torch.Size):
    """Yield the on-disk names and shapes behind one in-memory (often fused) transformers tensor."""
    name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("forget_gate.", "")
    gate, up, down = "gate_proj", "up_proj", "down_proj"
    if family == "kimi_linear":
        gate, up, down = "w1", "w3", "w2"
        name = re.sub(r"\.mlp\.(?=(experts|shared_experts|gate)\.)", ".block_sparse_moe.", name)
    if name.endswith(".conv1d.weight"):
        for part in "qkv":
            yield name.replace("conv1d", f"{part}_conv1d"), (shape[0] // 3, *shape[1:])
    elif ".experts." in name:
        prefix, leaf = name.rsplit(".", 1)
        parts = (gate, up) if leaf == "gate_up_proj" else (down,)
        for expert in range(shape[0]):
            for part in parts:
                yield f"{prefix}.{expert}.{part}.weight", (shape[1] // len(parts), shape[2])
    else:
        yield name, tuple(shape)


def random_weight(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Return a random tensor that depends only on its name and the seed, so all dtypes hold one model."""
    rng = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    x = torch.empty(shape, dtype=torch.float32)
    if name.endswith("A_log"):
        return x.uniform_(-0.7, 0.7, generator=rng)
    if name.endswith("dt_bias"):  # Gives decay times from under one token to many hundreds.
        return x.uniform_(-7.0, 1.0, generator=rng)
    if name.endswith("bias"):
        return x.normal_(0.0, 0.1, generator=rng)
    if name.endswith(("embed_tokens.weight", "_base", "_ape")):
        return x.normal_(generator=rng)
    if x.ndim == 1:  # Norm weights and hyper-connection scales.
        return x.uniform_(0.5, 1.5, generator=rng)
    gain = 2.5 if name == "lm_head.weight" else 1.0
    if re.search(r"layers\..*\.(o_proj|down_proj|w2)\.weight", name):
        # At full strength, one expert or key flipped by rounding would swamp a bfloat16 comparison.
        gain = 0.1 if ".experts." in name else 0.3
    return x.normal_(0.0, gain * x[0].numel() ** -0.5, generator=rng)


def write(family, out, seed, size="tiny", dtype="float32", real_heads=False):
    sizes = SIZES[size]._replace(heads=3, head_dim=128, kv_rank=512) if real_heads else SIZES[size]
    header = {"model_type": family, "architectures": [ARCHITECTURES[family]], "dtype": dtype}
    write_json(out / "config.json", header | make_config(family, sizes))
    with torch.device("meta"):
        model = getattr(transformers, ARCHITECTURES[family])(transformers.AutoConfig.from_pretrained(out))
    tensors = {
        name: random_weight(name, shape, seed).to(
            torch.float32 if ALWAYS_FLOAT32.search(name) else getattr(torch, dtype)
        )
        for fused_name, fused in model.state_dict().items()
        for name, shape in hub_tensors(family, fused_name, fused.shape)
    }
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(out, MEDIA_TOKENS.values())
    if family == "glm5_next":
        images = {
            "processor_class": "Glm5NextProcessor", "image_processor_type": "Glm5NextImageProcessor",
            "patch_size": 14, "temporal_patch_size": 2, "merge_size": 2, "min_image_tokens": 16,
            "max_image_tokens": 256,
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        }  # fmt: skip
        write_json(out / "preprocessor_config.json", images)
