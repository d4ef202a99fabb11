"""Tiny random checkpoints in the published formats. One byte of text is one token.

No tensor is left at 0 or 1, so a skipped norm, bias or multiplier moves the logits.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 384
SPECIALS = [
    "<|pad|>", "<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>",
    "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]  # fmt: skip
TOKEN_ID = {spelling: 256 + index for index, spelling in enumerate(SPECIALS)}
NAMED_TOKENS = {f"{name}_token": f"<|{name}|>" for name in ("pad", "bos", "eos")}
NAMED_IDS = {f"{key}_id": TOKEN_ID[spelling] for key, spelling in NAMED_TOKENS.items()}
CHAT_TEMPLATE = (
    "<|bos|>{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<image>{% endif %}{% endfor %}{% endif %}"
    "<|eos|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
HIDDEN, MLP, HEADS, KV_HEADS, HEAD, LAYERS, EXPERTS = 128, 192, 4, 2, 32, 2, 8
TOWER, TOWER_MLP, TILE, PATCH, MERGE = 96, 160, 64, 8, 4
DECODER = dict(
    vocab_size=VOCAB_SIZE, hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=LAYERS,
    num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, hidden_act="silu", rms_norm_eps=1e-5,
    max_position_embeddings=4096, rope_theta=50000.0, **NAMED_IDS,
)  # fmt: skip


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def weights(**modules):
    return {f"{name}.weight": shape for name, shape in modules.items()}


def with_biases(shapes):
    return shapes | {name.removesuffix("weight") + "bias": shape[:1] for name, shape in shapes.items()}


def decoder_shapes(feed_forward):
    kv = (KV_HEADS * HEAD, HIDDEN)
    attention = weights(q_proj=(HEADS * HEAD, HIDDEN), k_proj=kv, v_proj=kv, o_proj=(HIDDEN, HEADS * HEAD))
    layer = weights(input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,))
    layer |= under("self_attn", attention) | feed_forward
    shapes = weights(embed_tokens=(VOCAB_SIZE, HIDDEN), norm=(HIDDEN,))
    for n in range(LAYERS):
        shapes |= under(f"layers.{n}", layer)
    return shapes


DENSE = under("mlp", weights(gate_proj=(MLP, HIDDEN), up_proj=(MLP, HIDDEN), down_proj=(HIDDEN, MLP)))
HEAD_SHAPE = weights(lm_head=(VOCAB_SIZE, HIDDEN))


def llama():
    config = DECODER | dict(architectures=["LlamaForCausalLM"], tie_word_embeddings=False)
    return config, under("model", decoder_shapes(DENSE)) | HEAD_SHAPE


def granitemoe():
    config = DECODER | dict(
        architectures=["GraniteMoeForCausalLM"], tie_word_embeddings=True, num_local_experts=EXPERTS,
        num_experts_per_tok=3, attention_multiplier=0.125, embedding_multiplier=0.05,
        residual_multiplier=0.6, logits_scaling=4.0,
    )  # fmt: skip
    moe = weights(input_linear=(EXPERTS, 2 * MLP, HIDDEN), output_linear=(EXPERTS, HIDDEN, MLP))
    moe["router.layer.weight"] = (EXPERTS, HIDDEN)
    return config, under("model", decoder_shapes(under("block_sparse_moe", moe)))


def idefics3():
    vision = dict(
        hidden_size=TOWER, intermediate_size=TOWER_MLP, num_hidden_layers=2, num_attention_heads=4,
        image_size=TILE, patch_size=PATCH, hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6,
    )  # fmt: skip
    config = dict(
        architectures=["Idefics3ForConditionalGeneration"], tie_word_embeddings=False, scale_factor=MERGE,
        image_token_id=TOKEN_ID["<image>"], text_config=DECODER | dict(model_type="llama"),
        vision_config=vision, pad_token_id=TOKEN_ID["<|pad|>"],
    )  # fmt: skip
    block = weights(layer_norm1=(TOWER,), layer_norm2=(TOWER,))
    block |= under("self_attn", {f"{part}_proj.weight": (TOWER, TOWER) for part in ("q", "k", "v", "out")})
    block |= under("mlp", weights(fc1=(TOWER_MLP, TOWER), fc2=(TOWER, TOWER_MLP)))
    tower = (
        weights(post_layernorm=(TOWER,)) | under("encoder.layers.0", block) | under("encoder.layers.1", block)
    )
    tower = with_biases(tower | {"embeddings.patch_embedding.weight": (TOWER, 3, PATCH, PATCH)})
    tower["embeddings.position_embedding.weight"] = ((TILE // PATCH) ** 2, TOWER)
    shapes = under("text_model", decoder_shapes(DENSE)) | under("vision_model", tower)
    shapes["connector.modality_projection.proj.weight"] = (HIDDEN, TOWER * MERGE**2)
    return config, under("model", shapes) | HEAD_SHAPE


FAMILIES = {"llama": llama, "granitemoe": granitemoe, "idefics3": idefics3}


def draw(name, shape, seed):
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name.endswith("bias"):
        return random.normal(0, 0.1, shape)
    if len(shape) == 1:
        return random.uniform(0.5, 1.5, shape)
    if "embed_tokens" in name or "position_embedding" in name:
        return random.normal(0, 1, shape)
    fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[-1]
    return random.normal(0, (2.5 if "lm_head" in name else 1) * fan_in**-0.5, shape)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tokenizer(folder):
    # Ids 0-255 are the bytes, in the printable spelling that byte-level BPE gives them.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(c for c in alphabet if ord(c) > 255))
    pieces = [chr(b) if chr(b) in alphabet else next(stand_ins) for b in range(256)] + SPECIALS
    pieces += [f"{pieces[32]}w{i}" for i in range(len(pieces), VOCAB_SIZE)]  # Decode-only words.
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write_json(
        folder / "tokenizer_config.json", dict(tokenizer_class="PreTrainedTokenizerFast", **NAMED_TOKENS)
    )
    write_json(folder / "generation_config.json", NAMED_IDS)


def write_image_settings(folder):
    processor = dict(processor_class="Idefics3Processor")
    images = dict(
        image_processor_type="Idefics3ImageProcessor", do_convert_rgb=True, do_image_splitting=True,
        do_normalize=True, do_pad=True, do_rescale=True, do_resize=True, image_mean=[0.5] * 3,
        image_std=[0.5] * 3, max_image_size=dict(longest_edge=TILE), size=dict(longest_edge=3 * TILE),
        resample=1, rescale_factor=1 / 255,
    )  # fmt: skip
    write_json(folder / "preprocessor_config.json", images | processor)
    write_json(
        folder / "processor_config.json", processor | dict(image_seq_len=(TILE // PATCH // MERGE) ** 2)
    )


def write_checkpoint(family, folder, seed=0):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config, shapes = FAMILIES[family]()
    write_json(folder / "config.json", config | dict(model_type=family, dtype="float32"))
    tensors = {name: draw(name, shape, seed).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    if family == "idefics3":
        write_image_settings(folder)
    return folder
