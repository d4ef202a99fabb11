"""Describes Idefics3 and SmolVLM: a SigLIP vision encoder over square tiles, which feeds a Llama."""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import VisionSpec


@dataclass(frozen=True, kw_only=True)
class Siglip(VisionSpec):
    """Describes a SigLIP vision encoder, which takes square tiles of `tile_size` pixels a side."""

    tile_size: int


@dataclass(frozen=True, kw_only=True)
class Idefics3(DecoderSpec):
    """Adds the SigLIP encoder and its pixel shuffle to the decoder's spec."""

    vision: Siglip
    # A square of `merge_size` x `merge_size` patches becomes one token.
    merge_size: int

    @property
    def tokens_per_tile(self) -> int:
        return (self.vision.tile_size // self.vision.patch_size // self.merge_size) ** 2


def describe(config: Config) -> Idefics3:
    text, vision = config.section("text_config"), config.section("vision_config")
    text.expect("model_type", "llama")
    text.expect("qk_layer_norms", False)
    text.expect("use_resampler", False)
    vision.expect("hidden_act", "gelu_pytorch_tanh")
    vision.expect("num_channels", 3)
    hidden, heads = vision.size("hidden_size", 1152), vision.size("num_attention_heads", 16)
    if hidden % heads:
        raise vision.refuse("num_attention_heads", f"it must divide the width, {hidden}")
    vision_spec = Siglip(
        layers=vision.size("num_hidden_layers", 12),
        hidden_size=hidden,
        heads=heads,
        head_size=hidden // heads,
        mlp_size=vision.size("intermediate_size", 3072),
        tile_size=vision.size("image_size", 224),
        patch_size=vision.size("patch_size", 32),
        norm_eps=vision.get("layer_norm_eps", float, 1e-6),
    )
    base = replace(
        llama.describe(text),
        image_token_id=config.get("image_token_id", int, 128257),
        vision=vision_spec,
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
    )
    return Idefics3(**vars(base), merge_size=config.size("scale_factor", 2))
