"""Writes random checkpoints of Llama and closely related families."""

import zlib

import numpy as np
from safetensors.numpy import save_file

from testkit.checkpoints.common import (
    NAMED_IDS,
    TOKEN_ID,
    VOCAB_SIZE,
    under,
    weights,
    write_json,
    write_tokenizer,
)

HIDDEN, MLP, HEADS, KV_HEADS, HEAD, LAYERS, EXPERTS = 128, 192, 4, 2, 32, 2, 8
VISION, VISION_MLP, TILE, PATCH, MERGE = 96, 160, 64, 8, 4
DECODER = dict(
    vocab_size=VOCAB_SIZE, hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=LAYERS,
    num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, hidden_act="silu", rms_norm_eps=1e-5,
    max_position_embeddings=4096, rope_theta=50000.0, **NAMED_IDS,
)  # fmt: skip


def with_biases(shapes):
    return shapes | {name.removesuffix("weight") + "bias": shape[:1] for name, shape in shapes.items()}


def decoder_shapes(feed_forward, first_feed_forward=None):
    kv = (KV_HEADS * HEAD, HIDDEN)
    attention = weights(q_proj=(HEADS * HEAD, HIDDEN), k_proj=kv, v_proj=kv, o_proj=(HIDDEN, HEADS * HEAD))
    layer = weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
    layer |= under("self_attn", attention)
    shapes = weights(embed_tokens=(VOCAB_SIZE, HIDDEN), norm=(HIDDEN,))
    for n in range(LAYERS):
        shapes |= under(f"layers.{n}", layer | (feed_forward if n else first_feed_forward or feed_forward))
    return shapes


DENSE = under("mlp", weights(gate_proj=(MLP, HIDDEN), up_proj=(MLP, HIDDEN), down_proj=(HIDDEN, MLP)))
HEAD_NORMS = under("self_attn", weights(q_norm=(HEAD,), k_norm=(HEAD,)))
HEAD_SHAPE = weights(lm_head=(VOCAB_SIZE, HIDDEN))


def llama():
    config = DECODER | {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    return config, under("model", decoder_shapes(DENSE)) | HEAD_SHAPE


def qwen2():
    config = DECODER | {
        "architectures": ["Qwen2ForCausalLM"],
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    }
    biases = {
        "q_proj.bias": (HEADS * HEAD,),
        "k_proj.bias": (KV_HEADS * HEAD,),
        "v_proj.bias": (KV_HEADS * HEAD,),
    }
    return config, under("model", decoder_shapes(DENSE | under("self_attn", biases)))


def qwen3():
    config = DECODER | {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False, "head_dim": HEAD}
    return config, under("model", decoder_shapes(DENSE | HEAD_NORMS)) | HEAD_SHAPE


def qwen3_moe():
    config = qwen3()[0] | {
        "architectures": ["Qwen3MoeForCausalLM"], "num_experts": EXPERTS, "num_experts_per_tok": 3,
        "moe_intermediate_size": 64, "norm_topk_prob": True, "mlp_only_layers": [0],
    }  # fmt: skip
    moe = HEAD_NORMS | {"mlp.gate.weight": (EXPERTS, HIDDEN)}
    for n in range(EXPERTS):
        moe |= under(
            f"mlp.experts.{n}", weights(gate_proj=(64, HIDDEN), up_proj=(64, HIDDEN), down_proj=(HIDDEN, 64))
        )
    return config, under("model", decoder_shapes(moe, DENSE | HEAD_NORMS)) | HEAD_SHAPE


def granitemoe():
    config = DECODER | {
        "architectures": ["GraniteMoeForCausalLM"], "tie_word_embeddings": True, "num_local_experts": EXPERTS,
        "num_experts_per_tok": 3, "attention_multiplier": 0.125, "embedding_multiplier": 0.05,
        "residual_multiplier": 0.6, "logits_scaling": 4.0,
    }  # fmt: skip
    moe = weights(input_linear=(EXPERTS, 2 * MLP, HIDDEN), output_linear=(EXPERTS, HIDDEN, MLP))
    moe["router.layer.weight"] = (EXPERTS, HIDDEN)
    return config, under("model", decoder_shapes(under("block_sparse_moe", moe)))


def idefics3():
    vision = {
        "hidden_size": VISION, "intermediate_size": VISION_MLP, "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "image_size": TILE, "patch_size": PATCH, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
    }  # fmt: skip
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"], "tie_word_embeddings": False,
        "scale_factor": MERGE,
        "image_token_id": TOKEN_ID["<image>"], "text_config": DECODER | {"model_type": "llama"},
        "vision_config": vision, "pad_token_id": TOKEN_ID["<|pad|>"],
    }  # fmt: skip
    block = weights(layer_norm1=(VISION,), layer_norm2=(VISION,))
    block |= under("self_attn", {f"{part}_proj.weight": (VISION, VISION) for part in ("q", "k", "v", "out")})
    block |= under("mlp", weights(fc1=(VISION_MLP, VISION), fc2=(VISION, VISION_MLP)))
    encoder = (
        weights(post_layernorm=(VISION,))
        | under("encoder.layers.0", block)
        | under("encoder.layers.1", block)
    )
    encoder = with_biases(encoder | {"embeddings.patch_embedding.weight": (VISION, 3, PATCH, PATCH)})
    encoder["embeddings.position_embedding.weight"] = ((TILE // PATCH) ** 2, VISION)
    shapes = under("text_model", decoder_shapes(DENSE)) | under("vision_model", encoder)
    shapes["connector.modality_projection.proj.weight"] = (HIDDEN, VISION * MERGE**2)
    return config, under("model", shapes) | HEAD_SHAPE


FAMILIES = {make.__name__: make for make in (llama, granitemoe, idefics3, qwen2, qwen3, qwen3_moe)}


def random_weight(name, shape, seed):
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name.endswith("bias"):
        return random.normal(0, 0.1, shape)
    if len(shape) == 1:
        return random.uniform(0.5, 1.5, shape)
    if "embed_tokens" in name or "position_embedding" in name:
        return random.normal(0, 1, shape)
    fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[-1]
    return random.normal(0, (2.5 if "lm_head" in name else 1) * fan_in**-0.5, shape)


def write_image_settings(folder):
    processor = {"processor_class": "Idefics3Processor"}
    images = {
        "image_processor_type": "Idefics3ImageProcessor", "do_convert_rgb": True, "do_image_splitting": True,
        "do_normalize": True, "do_pad": True, "do_rescale": True, "do_resize": True, "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3, "max_image_size": {"longest_edge": TILE}, "size": {"longest_edge": 3 * TILE},
        "resample": 1, "rescale_factor": 1 / 255,
    }  # fmt: skip
    write_json(folder / "preprocessor_config.json", images | processor)
    write_json(folder / "processor_config.json", processor | {"image_seq_len": (TILE // PATCH // MERGE) ** 2})


def with_real_heads(family, config, shapes):
    """Return the config and the shapes with the published head size. The hidden size is unchanged."""
    size = 64 if family in ("granitemoe", "idefics3") else 128
    text = config.get("text_config", config)
    config = config | (
        {"text_config": text | {"head_dim": size}} if text is not config else {"head_dim": size}
    )
    for name, shape in shapes.items():
        if ".self_attn." in name and "vision" not in name:
            side = int("o_proj" in name)
            shapes[name] = tuple(n * size // HEAD if place == side else n for place, n in enumerate(shape))
    return config, shapes


def write(family, folder, seed, real_heads=False):
    config, shapes = with_real_heads(family, *FAMILIES[family]()) if real_heads else FAMILIES[family]()
    write_json(folder / "config.json", config | {"model_type": family, "dtype": "float32"})
    tensors = {name: random_weight(name, shape, seed).astype(np.float32) for name, shape in shapes.items()}
    # Its embedding table is also its output head, so it is scaled to give logits of a usual size.
    if family == "qwen2":
        tensors["model.embed_tokens.weight"] /= 4
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    if family == "idefics3":
        write_image_settings(folder)
