"""Writes random Kimi K3 and K3.1 checkpoints. testkit/golden holds independent results for seed 0.

Each tensor depends on the seed and its name alone, bit for bit on any machine, so K3.1 is the K3 of
the same seed plus indexers. Routed experts always lie on the MXFP4 grid, however they are stored.
"""

import math
import re
import zlib
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from testkit.checkpoints.common import (
    MEDIA_IDS,
    MEDIA_TOKENS,
    MILLION,
    NAMED_IDS,
    VOCAB_SIZE,
    under,
    weights,
    write_json,
    write_tokenizer,
)


class Form(NamedTuple):
    layers: int
    mla_layers: list[int]  # Counted from 1.
    index_heads: int
    index_dim: int
    head_dim: int = 64
    kv_rank: int = 256


USUAL = Form(9, [4, 8, 9], 32, 128)  # The real models also end on two MLA layers.
LONG = Form(4, [4], 2, 32)  # Cheap enough for a million tokens. Its index scores often tie at zero.
ARCHITECTURES = {"kimi_k3": "KimiK3ForConditionalGeneration", "kimi_k31": "KimiK31ForConditionalGeneration"}
HIDDEN, DENSE, EXPERTS, EXPERT, LATENT, SHARED = 192, 256, 16, 128, 64, 2
HEADS, CONV, Q_RANK, KEY_EXTRA, V_DIM = 4, 4, 128, 64, 128
INDEX_TOPK = 64
VIT_LAYERS, VIT, VIT_QKV, VIT_MLP, PATCH, GRID, MERGE = 3, 128, 256, 320, 14, 8, 2
# Some implementations fix the latent, q/k and index-key norms at 1e-6, others use rms_norm_eps.
EPS = 1e-6
# No config key sets the vision norms' eps, and implementations use up to 2^-7. A residual this large makes
# the choice irrelevant.
VIT_SCALE = 128.0
E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
MEDIA = {
    "patch_size": PATCH, "merge_kernel_size": MERGE, "in_patch_limit": 1024, "patch_limit_on_one_side": 64,
    "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "fixed_output_tokens": None,
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {
        "pattern": "chessboard", "chessboard_square_size": 8, "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255, "chessboard_gray_value": 180,
    },
}  # fmt: skip


def make_config(family, mxfp4, form):
    common = NAMED_IDS | {"tie_word_embeddings": False}
    kda = {
        "num_heads": HEADS, "head_dim": form.head_dim, "short_conv_kernel_size": CONV,
        "gate_lower_bound": -5.0, "use_full_rank_gate": True, "full_attn_layers": form.mla_layers,
        "kda_layers": [n for n in range(1, form.layers + 1) if n not in form.mla_layers],
    }  # fmt: skip
    text = dict(
        model_type="kimi_linear", architectures=["KimiLinearForCausalLM"], vocab_size=VOCAB_SIZE,
        hidden_size=HIDDEN, intermediate_size=DENSE, num_hidden_layers=form.layers, rms_norm_eps=EPS,
        max_position_embeddings=MILLION, attn_res_block_size=4, linear_attn_config=kda,
        # The published 4 and 25 would hardly bend activations of unit scale.
        hidden_act="situ", activation_situ_beta=1.5, activation_situ_linear_beta=2.5,
        num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=Q_RANK, kv_lora_rank=form.kv_rank,
        qk_nope_head_dim=form.head_dim, qk_rope_head_dim=KEY_EXTRA, v_head_dim=V_DIM,
        mla_use_nope=True, mla_use_output_gate=True, first_k_dense_replace=1, moe_layer_freq=1,
        num_experts=EXPERTS, num_experts_per_token=4, num_shared_experts=SHARED,
        moe_intermediate_size=EXPERT, routed_expert_hidden_size=LATENT, latent_moe_use_norm=True,
        moe_router_activation_func="sigmoid", moe_renormalize=True, routed_scaling_factor=1.0,
        topk_method="noaux_tc", use_grouped_topk=True, num_expert_group=1, topk_group=1,
        num_nextn_predict_layers=0, **common,
    )  # fmt: skip
    if family == "kimi_k31":
        text["dsa_config"] = {
            "dsa_layers": form.mla_layers, "index_num_heads": form.index_heads,
            "index_head_dim": form.index_dim,
            "index_topk": INDEX_TOPK, "index_rope_dim": 0, "index_k_norm_type": "layernorm",
            "index_topk_freq": 1, "index_skip_topk_offset": 1,
        }  # fmt: skip
    if mxfp4:
        packing = "mxfp4-pack-quantized"
        scheme = {
            "type": "float",
            "num_bits": 4,
            "strategy": "group",
            "group_size": 32,
            "symmetric": True,
            "scale_dtype": "torch.uint8",
        }
        text["quantization_config"] = {
            "quant_method": "compressed-tensors", "format": packing, "quantization_status": "compressed",
            "config_groups": {"group_0": {"format": packing, "targets": ["Linear"], "weights": scheme}},
            "ignore": [r"re:(?!.*\.experts\.).*"],
        }  # fmt: skip
    vision = {
        "vt_num_hidden_layers": VIT_LAYERS, "vt_hidden_size": VIT, "vt_intermediate_size": VIT_MLP,
        "vt_num_attention_heads": HEADS, "qkv_hidden_size": VIT_QKV, "norm_type": "rmsnorm",
        "mlp_type": "mlp2",
        "activation_func": "gelu_pytorch_tanh", "attn_bias": False, "linear_bias": False,
        "patch_embed_proj_bias": False,
        "patch_size": PATCH, "init_pos_emb_height": GRID, "init_pos_emb_width": GRID, "init_pos_emb_time": 4,
        "pos_emb_type": "divided_fixed", "pos_emb_interpolation_mode": "bilinear",
        "merge_kernel_size": [MERGE, MERGE], "merge_type": "sd2_tpool", "mm_projector_type": "patchmergerv2",
        "mm_hidden_size": VIT, "text_hidden_size": HIDDEN, "projector_hidden_act": "gelu",
        "projector_ln_eps": 1e-5,
    }  # fmt: skip
    return dict(
        model_type=family, architectures=[ARCHITECTURES[family]], dtype="float32", **common,
        media_placeholder_token_id=MEDIA_IDS["image_token_id"], text_config=text, vision_config=vision,
    )  # fmt: skip


def mlp(width):
    return weights(gate_proj=(width, HIDDEN), up_proj=(width, HIDDEN), down_proj=(HIDDEN, width))


def residual_mix(name):
    return {f"{name}_res_norm.weight": (HIDDEN,), f"{name}_res_proj.weight": (1, HIDDEN)}


def kda_shapes(form):
    inner = HEADS * form.head_dim
    shapes = {"A_log": (form.head_dim,), "dt_bias": (inner,)}  # Only A_log[:HEADS] is used.
    shapes |= {f"{part}_proj.weight": (inner, HIDDEN) for part in "qkvg"}
    shapes |= {f"{part}_conv1d.weight": (inner, 1, CONV) for part in "qkv"}
    return shapes | weights(
        f_a_proj=(form.head_dim, HIDDEN), f_b_proj=(inner, form.head_dim), b_proj=(HEADS, HIDDEN),
        o_norm=(form.head_dim,), o_proj=(HIDDEN, inner),
    )  # fmt: skip


def mla_shapes(indexed, form):
    shapes = weights(
        q_a_proj=(Q_RANK, HIDDEN), q_a_layernorm=(Q_RANK,),
        q_b_proj=(HEADS * (form.head_dim + KEY_EXTRA), Q_RANK),
        kv_a_proj_with_mqa=(form.kv_rank + KEY_EXTRA, HIDDEN), kv_a_layernorm=(form.kv_rank,),
        kv_b_proj=(HEADS * (form.head_dim + V_DIM), form.kv_rank),
        g_proj=(HEADS * V_DIM, HIDDEN), o_proj=(HIDDEN, HEADS * V_DIM),
    )  # fmt: skip
    indexer = {"k_norm.bias": (form.index_dim,)} | weights(
        wq_b=(form.index_heads * form.index_dim, Q_RANK), wk=(form.index_dim, HIDDEN),
        k_norm=(form.index_dim,),
        weights_proj=(form.index_heads, HIDDEN),
    )  # fmt: skip
    return shapes | under("indexer", indexer) if indexed else shapes


def moe_shapes():
    shapes = {"gate.e_score_correction_bias": (EXPERTS,)} | weights(
        gate=(EXPERTS, HIDDEN), routed_expert_down_proj=(LATENT, HIDDEN), routed_expert_norm=(LATENT,),
        routed_expert_up_proj=(HIDDEN, LATENT),
    )  # fmt: skip
    for n in range(EXPERTS):
        shapes |= under(
            f"experts.{n}", weights(w1=(EXPERT, LATENT), w3=(EXPERT, LATENT), w2=(LATENT, EXPERT))
        )
    return shapes | under("shared_experts", mlp(SHARED * EXPERT))


def text_shapes(indexed, form):
    model = weights(embed_tokens=(VOCAB_SIZE, HIDDEN), norm=(HIDDEN,)) | residual_mix("output_attn")
    for n in range(form.layers):
        layer = weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
        layer |= residual_mix("self_attention") | residual_mix("mlp")
        layer |= under(
            "self_attn", mla_shapes(indexed, form) if n + 1 in form.mla_layers else kda_shapes(form)
        )
        layer |= under("block_sparse_moe", moe_shapes()) if n else under("mlp", mlp(DENSE))
        model |= under(f"layers.{n}", layer)
    return under("language_model", under("model", model) | weights(lm_head=(VOCAB_SIZE, HIDDEN)))


def vision_shapes():
    block = weights(norm0=(VIT,), wqkv=(3 * VIT_QKV, VIT), wo=(VIT, VIT_QKV), norm1=(VIT,))
    block |= under("mlp", weights(fc0=(VIT_MLP, VIT), fc1=(VIT, VIT_MLP)))
    encoder = under("patch_embed", weights(proj=(VIT, 3, PATCH, PATCH), pos_emb=(GRID, GRID, VIT)))
    encoder |= under("encoder", weights(final_layernorm=(VIT,)))
    for n in range(VIT_LAYERS):
        encoder |= under(f"encoder.blocks.{n}", block)
    merged = MERGE * MERGE * VIT
    projector = {"proj.0.weight": (merged, merged), "proj.2.weight": (HIDDEN, merged)}
    return under("vision_tower", encoder) | under("mm_projector", projector | weights(post_norm=(HIDDEN,)))


def uniform(name, shape, seed, low, high):
    """Return uniform random values. Unlike normal ones, they are bit-identical on every machine."""
    rng = np.random.Generator(np.random.PCG64([seed, zlib.crc32(name.encode())]))
    return low + (high - low) * rng.random(shape)


def bounds(name, shape):
    if name.endswith("A_log"):
        return -0.7, 0.7
    if name.endswith("dt_bias"):  # Gives decay times from under one token to many hundreds.
        return -7.0, 1.0
    if name.endswith("bias"):
        return -0.2, 0.2
    if len(shape) == 1:  # Norm weights.
        return 0.5, 1.5
    gain = 1.0
    if name.endswith("lm_head.weight"):
        gain = 2.5
    elif "_res_proj" in name:
        # A sharper softmax could pick a small residual, whose rounding noise the next norm would magnify.
        gain = 0.3
    elif re.search(r"patch_embed|\.(wo|fc1)\.", name):
        gain = VIT_SCALE
    elif re.search(r"\.(o_proj|down_proj|routed_expert_up_proj)\.", name):
        # At full strength, one expert or key flipped by rounding would swamp a bfloat16 comparison.
        gain = 0.15 if "routed" in name else 0.5
    fan_in = 1 if re.search("embed_tokens|pos_emb", name) else math.prod(shape[1:])
    limit = gain * math.sqrt(3 / fan_in)
    return -limit, limit


def random_weight(name, shape, seed, mxfp4):
    """Return the stored tensors of one random weight, by name."""
    if ".experts." not in name:
        return {name: uniform(name, shape, seed, *bounds(name, shape)).astype(np.float32)}
    codes = uniform(name, shape, seed, 0, 16).astype(np.uint8)
    scales = 121 + uniform(f"{name}_scale", (shape[0], shape[1] // 32), seed, 0, 3).astype(np.uint8)
    if mxfp4:
        return {f"{name}_packed": codes[:, ::2] | codes[:, 1::2] << 4, f"{name}_scale": scales}
    return {name: np.ldexp(E2M1[codes], scales.astype(np.int32).repeat(32, axis=1) - 127)}


def write(family, out, seed, mxfp4=False, long=False, real_heads=False):
    form = LONG if long else USUAL
    if real_heads:
        form = form._replace(head_dim=128, kv_rank=512)
    shapes = text_shapes(family == "kimi_k31", form) | vision_shapes()
    tensors = {
        key: x for name, shape in shapes.items() for key, x in random_weight(name, shape, seed, mxfp4).items()
    }
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    write_json(out / "config.json", make_config(family, mxfp4, form))
    write_json(out / "preprocessor_config.json", {"media_proc_cfg": MEDIA})
    write_tokenizer(out, MEDIA_TOKENS.values())
