"""Writes a config with Kimi K3.1's published sizes, and no weights.

python -m tests.daybreak_cli.tools.plan.configs FOLDER
"""

import sys
from pathlib import Path

from daybreak_core.architectures.config import merged
from testkit.checkpoints import kimi
from testkit.checkpoints.common import write_json

# The modules that Kimi K3's config excludes from quantization. Its checkpoint leaves more in float.
IGNORED = (
    "self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head", "vision_tower",
    "mm_projector",
)  # fmt: skip


def write_kimi_k31(folder):
    full = [*range(4, 93, 4), 93]  # Counted from 1.
    form = kimi.Form(93, full, index_heads=32, index_dim=128, head_dim=128, kv_rank=512)
    text = {
        "vocab_size": 163840, "hidden_size": 7168, "intermediate_size": 33792, "attn_res_block_size": 12,
        "num_attention_heads": 96, "num_key_value_heads": 96, "q_lora_rank": 1536,
        "linear_attn_config": {"num_heads": 96}, "dsa_config": {"index_topk": 2048}, "num_experts": 896,
        "num_experts_per_token": 16, "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584,
        "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0, "max_position_embeddings": 2**20,
        "quantization_config": {"ignore": [f"re:.*{name}.*" for name in IGNORED]},
    }  # fmt: skip
    vision = {
        "vt_num_hidden_layers": 27, "vt_hidden_size": 1024, "vt_intermediate_size": 4096,
        "vt_num_attention_heads": 12, "qkv_hidden_size": 1536, "init_pos_emb_height": 64,
        "init_pos_emb_width": 64, "mm_hidden_size": 1024, "text_hidden_size": 7168,
    }  # fmt: skip
    sizes = {"dtype": "bfloat16", "media_placeholder_token_id": 163605}
    config = merged(
        kimi.make_config("kimi_k31", True, form), sizes | {"text_config": text, "vision_config": vision}
    )
    media = kimi.MEDIA | {"in_patch_limit": 65536, "patch_limit_on_one_side": 512}
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", {"media_proc_cfg": media})
    return folder


if __name__ == "__main__":
    write_kimi_k31(Path(sys.argv[1]))
