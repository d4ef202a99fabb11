"""Describes Kimi K3 and K3.1: a MoonViT vision encoder that feeds a Kimi Linear text model.

K3.1 adds a sparse attention indexer to each MLA layer.
"""

from dataclasses import dataclass, replace

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.families import kimi_linear
from daybreak_core.architectures.layers import VisionSpec

IMPLEMENTED_VISION = {
    "norm_type": "rmsnorm",
    "mlp_type": "mlp2",
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "pos_emb_type": "divided_fixed",
    "pos_emb_interpolation_mode": "bilinear",
    "merge_kernel_size": [2, 2],
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmergerv2",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True, kw_only=True)
class MoonVit(VisionSpec):
    """Describes Kimi's vision encoder."""

    position_grid: tuple[int, int]  # The rows and columns of the learned position embeddings.
    projector_norm_eps: float
    merge_size: int = 2
    # No config key sets this. It is the default of torch's RMSNorm: float32's machine epsilon, even for
    # bfloat16 inputs.
    norm_eps: float = 2**-23


@dataclass(frozen=True, kw_only=True)
class KimiK3(kimi_linear.KimiLinear):
    """Adds the MoonViT vision encoder to Kimi Linear's spec."""

    vision: MoonVit


def describe(config: Config) -> KimiK3:
    text, vision = config.section("text_config"), config.section("vision_config")
    text.expect("model_type", "kimi_linear")
    for key, value in IMPLEMENTED_VISION.items():
        vision.expect(key, value)
    base = replace(kimi_linear.describe(text), image_token_id=config.get("media_placeholder_token_id", int))
    hidden, heads = vision.size("vt_hidden_size"), vision.size("vt_num_attention_heads")
    vision_spec = MoonVit(
        layers=vision.size("vt_num_hidden_layers"),
        hidden_size=hidden,
        heads=heads,
        head_size=vision.size("qkv_hidden_size", hidden, multiple_of=4 * heads) // heads,
        mlp_size=vision.size("vt_intermediate_size"),
        patch_size=vision.size("patch_size", 14),
        position_grid=(vision.size("init_pos_emb_height", 64), vision.size("init_pos_emb_width", 64)),
        projector_norm_eps=vision.get("projector_ln_eps", float, 1e-5),
    )
    return KimiK3(**vars(replace(base, vision=vision_spec)))
