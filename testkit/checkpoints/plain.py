"""Writes a random checkpoint of any dense decoder in transformers, for families with no other writer."""

import torch
import transformers
from safetensors.numpy import save_file

from testkit.checkpoints.common import write_tokenizer
from testkit.checkpoints.decoders import DECODER, HEAD, LAYERS, random_weight


def write(family, folder, seed, real_heads=False):
    sizes = {key: value for key, value in DECODER.items() if key != "hidden_act"}
    whole_context = {"sliding_window": None, "layer_types": ["full_attention"] * LAYERS}
    # Pass only keys that the family has: with `layer_types`, for example, Mistral is read as Ministral.
    usual = transformers.AutoConfig.for_model(family)
    whole_context = {key: value for key, value in whole_context.items() if hasattr(usual, key)}
    config = transformers.AutoConfig.for_model(
        family, head_dim=128 if real_heads else HEAD, dtype="float32", **sizes, **whole_context
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {
        name: random_weight(name, x.shape, seed).astype("float32") for name, x in model.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
