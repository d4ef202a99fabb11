"""Writes a Llama whose forward pass is nearly free, so that a benchmark sees only the server around it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from testkit.checkpoints.common import write_json

WIDTH = 64
# Ids below FIRST_WORD are the bytes. Every other token is a word that begins with WORD_START, as in " w17".
FIRST_WORD, WORD_START = 256, " w"
CHAT_TEMPLATE = "{% for m in messages %}<{{ m.content }}>{% endfor %}{{ ':' if add_generation_prompt }}"


def write_minimal_llama(
    folder: Path,
    vocab_size: int,
    max_model_len: int = 512,
    layers: int = 1,
    heads: int = 1,
    head_size: int = 64,
) -> Path:
    """Write the random bfloat16 checkpoint and its tokenizer, and return `folder`.

    A token's KV takes `4 * layers * heads * head_size` bytes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocab_size,
        "max_position_embeddings": max_model_len,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    write_json(folder / "config.json", config)
    save_file(_weights(vocab_size, layers, heads * head_size), folder / "model.safetensors")
    _write_tokenizer(folder, vocab_size)
    return folder


def _weights(vocab_size: int, layers: int, attention_width: int) -> dict[str, torch.Tensor]:
    in_layer = {
        **{f"self_attn.{name}_proj": (attention_width, WIDTH) for name in "qkv"},
        "self_attn.o_proj": (WIDTH, attention_width),
        **{f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
        **{f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")},
    }
    shapes = {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in in_layer.items()}
    shapes |= {
        "model.embed_tokens": (vocab_size, WIDTH),
        "model.norm": (WIDTH,),
        "lm_head": (vocab_size, WIDTH),
    }
    generator = torch.Generator().manual_seed(0)
    # The logits then have a standard deviation of 3.2, so top-p cuts the vocabulary as it does a real
    # model's.
    return {
        f"{name}.weight": (
            0.4 * torch.randn(shape, generator=generator) if len(shape) == 2 else torch.ones(shape)
        ).bfloat16()
        for name, shape in shapes.items()
    }


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    word_start = WORD_START.replace(" ", "Ġ")  # Byte-level BPE's spelling of a space.
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"{word_start}{number}" for number in range(vocab_size - FIRST_WORD)]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
