"""Describes the attention, MLP and MoE layers that models share: their sizes, settings and caches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.rope import Rope
from daybreak_core.architectures.state import PagedState, SlotState, State

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Gating:
    """Describes the activation of a gated MLP: `activation(min(gate, gate_limit)) * clamp(up, ±up_limit)`.

    Kimi's "situ" activation has a formula of its own:
    `a * tanh(gate / a) * sigmoid(gate) * c * tanh(up / c)`, where a is `gate_limit` and c is `up_limit`.
    """

    activation: Activation | Literal["situ"] = "silu"
    gate_limit: float = math.inf
    up_limit: float = math.inf


SWIGLU = Gating()
SIGMOID_GATE = Gating("sigmoid")


@dataclass(frozen=True)
class Routing:
    """Describes how an MoE router picks `active` (top-k) experts for each token and weights them.

    An expert's weight is the sigmoid of its logit if `sigmoid` is set, and otherwise a softmax over all
    logits.
    """

    active: int
    sigmoid: bool = False
    normalize: bool = True  # Renormalize the top-k weights to sum to one, before `scale` is applied.
    scale: float = 1.0
    # Experts are chosen only from the best `active_groups` of `groups`. A group's score is the sum of its two
    # best experts' scores.
    groups: int = 1
    active_groups: int = 1


def read_softmax_routing(config: Config, experts: int, active: int | None = None) -> Routing:
    """Return the settings of a softmax MoE router that picks `num_experts_per_tok` of `experts` experts.

    `active` is the number of experts per token if the config lacks that key. If `active` is None, the key is
    required.
    """
    if (active := config.size("num_experts_per_tok", active)) > experts:
        raise config.refuse("num_experts_per_tok", f"there are only {experts} experts")
    return Routing(active)


@dataclass(frozen=True)
class Mlp:
    """Describes a dense gated MLP whose intermediate size is `size`."""

    size: int
    gating: Gating = SWIGLU
    bias: bool = False


@dataclass(frozen=True)
class Moe:
    """Describes a mixture of `experts` gated MLPs, each of intermediate size `size`."""

    experts: int
    size: int
    routing: Routing
    gating: Gating = SWIGLU
    # The intermediate size of the shared expert, which every token uses. 0 if there is none.
    shared_size: int = 0
    latent_size: int | None = None  # If set, tokens are projected down to this width for the routed experts.
    latent_norm_eps: float | None = None
    shared_gate: bool = False  # Whether a per-token sigmoid gate scales the shared expert's output.


@dataclass(frozen=True)
class GroupedAttention:
    """Describes grouped-query attention (GQA) with rotary embeddings."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    # The epsilon of the per-head query and key norms. None if there are none.
    head_norm_eps: float | None = None
    norm_offset: float = 0.0  # Added to the stored weights of the query and key norms.
    # Whether `q_proj` gives each head's query followed by an output gate. This requires the query and key
    # norms.
    output_gate: bool = False

    def states(self, layer: int) -> Iterator[PagedState]:
        """Yield the names and shapes of the key cache and the value cache of layer number `layer`."""
        yield PagedState(f"{layer}.keys", self.kv_heads, self.head_size, is_key=True)
        yield PagedState(f"{layer}.values", self.kv_heads, self.head_size)


@dataclass(frozen=True)
class GatedDelta:
    """Describes Gated DeltaNet: linear attention with one decay per head.

    Each of the `key_heads` query and key heads serves `heads // key_heads` value heads.
    """

    heads: int
    key_heads: int
    head_size: int
    conv_kernel_size: int
    norm_eps: float

    @property
    def conv_dim(self) -> int:
        """Return the number of channels of the short convolution: the queries, keys and values together."""
        return (2 * self.key_heads + self.heads) * self.head_size

    def states(self, layer: int) -> Iterator[State]:
        """Yield the names and shapes of the recurrent state and convolution state of layer number `layer`."""
        return _delta_states(layer, self)


@dataclass(frozen=True)
class Kda:
    """Describes Kimi Delta Attention (KDA): linear attention with one decay per key channel."""

    heads: int
    head_size: int
    conv_kernel_size: int
    decay_bound: float | None  # The lower bound of the log decay. None selects the unbounded softplus form.
    full_rank_gate: bool
    norm_eps: float

    @property
    def conv_dim(self) -> int:
        """Return the number of channels of the short convolution: the queries, keys and values together."""
        return 3 * self.heads * self.head_size

    def states(self, layer: int) -> Iterator[State]:
        """Yield the names and shapes of the recurrent state and convolution state of layer number `layer`."""
        return _delta_states(layer, self)


def _delta_states(layer: int, spec: GatedDelta | Kda) -> Iterator[State]:
    # The recurrent state is [heads, key, value]. It is square, so no shape check would catch a transposition.
    yield SlotState(f"{layer}.recurrent", (spec.heads, spec.head_size, spec.head_size))
    yield SlotState(f"{layer}.convolution", (spec.conv_kernel_size - 1, spec.conv_dim))


@dataclass(frozen=True)
class Indexer:
    """Describes a sparse attention indexer, which picks the `top_k` past tokens that a query attends to.

    If `pool` is above 1, each aligned group of `pool` consecutive tokens shares one cached index key, and the
    group is scored and picked as a whole.
    """

    heads: int
    head_size: int
    top_k: int
    norm_eps: float = 1e-6
    pool: int = 1


@dataclass(frozen=True)
class Mla:
    """Describes multi-head latent attention (MLA).

    `query_rank` and `rank` are the config's `q_lora_rank` and `kv_lora_rank`. A key has `key_size` channels
    that come from the latent, and `rope_size` channels (`k_pe`) that all heads share. Rotary embeddings, if
    the model has any, apply only to the shared channels.
    """

    heads: int
    query_rank: int | None
    rank: int
    key_size: int
    rope_size: int
    value_size: int
    scale: float
    norm_eps: float
    rope_interleaved: bool = True
    output_gate: bool = False
    indexer: Indexer | None = None
    # The layer has no indexer, and reuses the top-k indices of the last layer that has.
    reuses_topk_indices: bool = False

    def states(self, layer: int) -> Iterator[State]:
        """Yield the names and shapes of the tensors that MLA layer number `layer` caches.

        These are the KV latents and, if the layer has them, the keys that all heads share (`k_pe`) and the
        sparse attention indexer's keys. An indexer that pools several tokens into one key also keeps the keys
        and gates of the last, incomplete group of tokens.
        """
        is_sparse, rope_size = bool(self.indexer or self.reuses_topk_indices), self.rope_size
        yield PagedState(f"{layer}.latents", 1, self.rank, is_selected=is_sparse)
        if rope_size:
            yield PagedState(f"{layer}.k_pe", 1, rope_size, stays_float=True, is_selected=is_sparse)
        if indexer := self.indexer:
            size, pool = indexer.head_size, indexer.pool
            yield PagedState(f"{layer}.index_keys", 1, size, is_key=True, pool=pool, stays_float=True)
            if pool > 1:  # Keep the keys and gates of the last, incomplete group of tokens.
                yield SlotState(f"{layer}.open_pool", (2, pool, size))


AttentionSpec = GroupedAttention | GatedDelta | Kda | Mla


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """Holds the sizes that every vision encoder declares."""

    layers: int
    hidden_size: int
    heads: int
    head_size: int
    mlp_size: int
    patch_size: int
    norm_eps: float
