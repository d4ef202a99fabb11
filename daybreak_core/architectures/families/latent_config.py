"""Reads the config keys that the families with latent attention share: DeepSeek, Kimi and GLM."""

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.layers import Gating, Indexer, Kda, Mla, Mlp, Moe, Routing
from daybreak_core.errors import SetupError

# Published configs and transformers have different names for a layer with an indexer.
SPARSE_LAYER_TYPES = ("deepseek_sparse_attention", "indexed_attention")


def read_mla(config: Config, norm_eps: float) -> Mla:
    """Read the sizes of multi-head latent attention, without any indexer."""
    heads = config.size("num_attention_heads")
    config.expect("num_key_value_heads", heads)
    config.expect("attention_bias", False)
    key_size, rope_size = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim", minimum=0)
    return Mla(
        heads=heads,
        query_rank=config.size("q_lora_rank") if "q_lora_rank" in config else None,
        rank=config.size("kv_lora_rank"),
        key_size=key_size,
        rope_size=rope_size,
        value_size=config.size("v_head_dim"),
        scale=(key_size + rope_size) ** -0.5,
        norm_eps=norm_eps,
        output_gate=config.get("mla_use_output_gate", bool, False),
    )


def read_indexer(config: Config, mla: Mla) -> Indexer:
    """Read the sizes of the indexer, which picks the tokens that sparse attention attends to.

    Raises a SetupError if `mla` has no `q_lora_rank`, because the indexer reads the low-rank query.
    """
    if mla.query_rank is None:
        raise SetupError(
            "config.json lacks `q_lora_rank`, which an indexer needs. Set it with --hf-overrides."
        )
    heads = config.size(config.synonym("index_n_heads", "index_num_heads"))
    return Indexer(heads, config.size("index_head_dim"), config.size("index_topk"))


def read_kda(config: Config, norm_eps: float, default_bound: float | None = None) -> Kda:
    """Read the settings of Kimi Delta Attention.

    Published configs nest them under `linear_attn_config`, and transformers writes them at the top level
    under other names. `default_bound` is the log decay's lower bound if the config has none, and None means
    no bound.
    """
    nested = "linear_attn_config" in config
    section = config.section("linear_attn_config") if nested else config
    heads, size, conv_kernel_size, bound = (
        ("num_heads", "head_dim", "short_conv_kernel_size", "gate_lower_bound")
        if nested
        else ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim", "linear_lower_bound")
    )
    section.expect("safe_gate", True)
    return Kda(
        heads=section.size(heads),
        head_size=section.size(size, multiple_of=32),
        conv_kernel_size=section.size(conv_kernel_size, 4, minimum=2),
        decay_bound=section.get(bound, float) if bound in section else default_bound,
        full_rank_gate=section.get("use_full_rank_gate", bool, False),
        norm_eps=norm_eps,
    )


def read_mlps(config: Config, gating: Gating, norm_eps: float) -> list[Mlp | Moe]:
    """Return the spec of each layer's MLP, which is either dense or a mixture of experts."""
    config.expect("moe_layer_freq", 1)
    config.expect("mlp_bias", False)
    layers = config.size("num_hidden_layers")
    if "mlp_layer_types" in config:
        dense = [kind == "dense" for kind in config.per_layer("mlp_layer_types", layers, "dense", "sparse")]
    else:
        dense = [layer < config.size("first_k_dense_replace", minimum=0) for layer in range(layers)]
    mlp, moe = Mlp(config.size("intermediate_size"), gating), _read_moe(config, gating, norm_eps)
    return [mlp if is_dense else moe for is_dense in dense]


def _read_moe(config: Config, gating: Gating, norm_eps: float) -> Moe:
    """Read the MoE layers' expert counts, sizes and routing, under DeepSeek's or Kimi's key names."""
    config.expect(config.synonym("scoring_func", "moe_router_activation_func"), "sigmoid")
    config.expect("topk_method", "noaux_tc")
    experts = config.size(config.synonym("n_routed_experts", "num_experts", "num_local_experts"))
    active_key = config.synonym("num_experts_per_tok", "num_experts_per_token")
    groups_key = config.synonym("n_group", "num_expert_group")
    groups, active_groups = config.size(groups_key), config.size("topk_group")
    if groups > 1:
        config.expect("use_grouped_topk", True)
        if experts % groups or experts < 2 * groups:
            raise config.refuse(
                groups_key, f"it must cut the {experts} experts into equal groups of two or more"
            )
    if active_groups > groups:
        raise config.refuse("topk_group", f"there are only {groups} groups")
    if config.size(active_key) > (eligible := experts // groups * active_groups):
        raise config.refuse(active_key, f"only {eligible} experts can be chosen")
    config.refuse_null("moe_renormalize")
    routing = Routing(
        config.size(active_key),
        sigmoid=True,
        normalize=config.get(config.synonym("norm_topk_prob", "moe_renormalize"), bool, True),
        scale=config.get("routed_scaling_factor", float),
        groups=groups,
        active_groups=active_groups,
    )
    size = config.size("moe_intermediate_size", multiple_of=16)
    shared = config.size(config.synonym("n_shared_experts", "num_shared_experts"), minimum=0)
    latent_key = "routed_expert_hidden_size"
    latent = config.size(latent_key, multiple_of=16) if latent_key in config else None
    has_norm = latent and config.get("latent_moe_use_norm", bool, False)
    return Moe(experts, size, routing, gating, shared * size, latent, norm_eps if has_norm else None)
