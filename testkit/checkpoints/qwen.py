"""Writes random Qwen3.5 checkpoints. The four types cover every published tensor layout and naming."""

import torch
import transformers
from safetensors.torch import save_file

from testkit.checkpoints.common import MEDIA_IDS, NAMED_IDS, VOCAB_SIZE, write_json, write_tokenizer
from testkit.checkpoints.hybrids import hub_tensors, random_weight

HIDDEN = 128
ARCHITECTURES = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
MEDIA_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
IMAGE_SETTINGS = {
    "processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 4 * 32**2, "longest_edge": 96 * 32**2}, "patch_size": 16,
    "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
}  # fmt: skip


def make_config(family, real_heads):
    # With so low a theta, even the slowest rotary pair reveals which M-RoPE axis it uses.
    rope = {
        "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
        "mrope_section": [11, 11, 10] if real_heads else [4, 2, 2],
    }  # fmt: skip
    size, key_heads = (128, 1) if real_heads else (32, 4)
    group, layers = 2 if "moe" in family else 3, 2 if family == "qwen3_5" else 4
    text = {
        "model_type": family.removesuffix("_text") + "_text", "vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN,
        "num_hidden_layers": layers, "full_attention_interval": 2, "max_position_embeddings": 262144,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256 if real_heads else 64,
        "attn_output_gate": True, "rope_parameters": rope, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "linear_num_key_heads": key_heads, "linear_num_value_heads": key_heads * group,
        "linear_key_head_dim": size, "linear_value_head_dim": size, "linear_conv_kernel_dim": 4,
        "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "tie_word_embeddings": family == "qwen3_5",
        **NAMED_IDS,
    }  # fmt: skip
    experts = {
        "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    }  # fmt: skip
    text |= experts if "moe" in family else {"intermediate_size": 256}
    if family.endswith("_text"):
        return text
    text["layer_types"] = ["linear_attention", "full_attention"] * (layers // 2)
    vision = {
        "depth": 2, "hidden_size": 288 if real_heads else 96, "num_heads": 4, "intermediate_size": 176,
        "out_hidden_size": HIDDEN, "hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "patch_size": 16,
        "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 36,
        "deepstack_visual_indexes": [],
    }  # fmt: skip
    first = MEDIA_IDS["image_token_id"]
    names = ("image", "vision_start", "vision_end", "video")
    return {
        "model_type": family, "text_config": text, "vision_config": vision,
        "tie_word_embeddings": text["tie_word_embeddings"],
        **{f"{name}_token_id": first + index for index, name in enumerate(names)},
    }  # fmt: skip


def stored(family, name, shape, seed):
    """Return the random stored tensors, by name, for one of transformers' in-memory parameters."""
    # These are the names that it gets when it is saved from a model with a vision encoder.
    if family == "qwen3_5_moe_text":
        name = name.replace("model.", "model.language_model.")
    if ".experts." in name:
        parts = {part: random_weight(part, size, seed) for part, size in hub_tensors(family, name, shape)}
        return {name: torch.cat(list(parts.values())).view(shape)} if family == "qwen3_5_moe" else parts
    x = random_weight(name, tuple(shape), seed)
    if family == "qwen3_5" and name.endswith("model.norm.weight"):
        x[::2] *= -1  # Otherwise the tied head would give nearly all the probability to the input token.
    if name.endswith("norm.weight") and "linear_attn" not in name and "visual" not in name:
        return {name: x - 1}
    # The table is also the output head, so it is scaled to give logits of a usual size.
    if family == "qwen3_5" and "embed_tokens" in name:
        return {name: x / 4}
    return {name: x * (0.3 if "out_proj" in name else 10 if "pos_embed" in name else 1)}


def write(family, folder, seed, real_heads=False):
    header = {"architectures": [ARCHITECTURES[family]], "dtype": "float32"}
    write_json(folder / "config.json", header | make_config(family, real_heads))
    with torch.device("meta"):
        model = getattr(transformers, ARCHITECTURES[family])(transformers.AutoConfig.from_pretrained(folder))
    tensors = {"mtp.fc.weight": random_weight("mtp.fc.weight", (HIDDEN, 2 * HIDDEN), seed)}
    for name, tensor in model.named_parameters():  # This leaves a tied head out.
        tensors |= stored(family, name, tensor.shape, seed)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, MEDIA_TOKENS)
    if not family.endswith("_text"):
        write_json(folder / "preprocessor_config.json", IMAGE_SETTINGS)
