"""The sizes and settings of the layers that families share, and the state that each keeps."""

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
    """activation(gate) * up, after the gate is capped and `up` is clipped on both sides.

    "situ" is a tanh(gate / a) sigmoid(gate) * c tanh(up / c), where a and c are the two limits.
    """

    activation: Activation | Literal["situ"] = "silu"
    gate_limit: float = math.inf
    up_limit: float = math.inf


SWIGLU = Gating()
SIGMOID_GATE = Gating("sigmoid")


@dataclass(frozen=True)
class Routing:
    """Each expert's weight is the sigmoid of its logit, or else a softmax over all of them."""

    active: int
    sigmoid: bool = False
    normalize: bool = True  # The chosen weights then sum to one, before the scale.
    scale: float = 1.0
    # Experts are chosen only from the best groups. A group counts as its two best scores together.
    groups: int = 1
    active_groups: int = 1


def read_softmax_routing(config: Config, experts: int, active: int | None = None) -> Routing:
    if (active := config.size("num_experts_per_tok", active)) > experts:
        raise config.refuse("num_experts_per_tok", f"there are only {experts} experts")
    return Routing(active)


@dataclass(frozen=True)
class Mlp:
    size: int
    gating: Gating = SWIGLU
    bias: bool = False


@dataclass(frozen=True)
class Moe:
    experts: int
    size: int
    routing: Routing
    gating: Gating = SWIGLU
    shared_size: int = 0  # Of the MLP that every token passes through as well.
    latent_size: int | None = None  # The routed experts work in this narrower space.
    latent_norm_eps: float | None = None
    shared_gate: bool = False  # The shared MLP's result is weighted by a sigmoid, one for each token.


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    head_norm_eps: float | None = None  # Of the norms on each head's query and key, if there are any.
    norm_offset: float = 0.0  # It is added to their stored weights.
    output_gate: bool = False  # `q_proj` gives each head's query, and then its gate. It needs those norms.

    def states(self, layer: int) -> Iterator[PagedState]:
        yield PagedState(f"{layer}.keys", self.kv_heads, self.head_size, is_key=True)
        yield PagedState(f"{layer}.values", self.kv_heads, self.head_size)


@dataclass(frozen=True)
class GatedDelta:
    """A linear attention whose state decays head by head. A run of heads shares a query and a key."""

    heads: int
    key_heads: int
    head_size: int
    conv_kernel_size: int  # Of the short convolution.
    norm_eps: float

    @property
    def conv_dim(self) -> int:
        return (2 * self.key_heads + self.heads) * self.head_size

    def states(self, layer: int) -> Iterator[State]:
        return _delta_states(layer, self)


@dataclass(frozen=True)
class Kda:
    """Kimi Delta Attention, a linear attention whose state decays channel by channel."""

    heads: int
    head_size: int
    conv_kernel_size: int  # Of the short convolution.
    decay_bound: float | None  # The least log decay. None takes the unbounded softplus form.
    full_rank_gate: bool
    norm_eps: float

    @property
    def conv_dim(self) -> int:
        return 3 * self.heads * self.head_size

    def states(self, layer: int) -> Iterator[State]:
        return _delta_states(layer, self)


def _delta_states(layer: int, spec: GatedDelta | Kda) -> Iterator[State]:
    # Square, so a transposition would pass every shape check: it is [heads, key, value].
    yield SlotState(f"{layer}.recurrent", (spec.heads, spec.head_size, spec.head_size))
    yield SlotState(f"{layer}.convolution", (spec.conv_kernel_size - 1, spec.conv_dim))


@dataclass(frozen=True)
class Indexer:
    """Picks the `top_k` past tokens that a query attends to, in aligned pools of `pool`."""

    heads: int
    head_size: int
    top_k: int
    norm_eps: float = 1e-6
    pool: int = 1


@dataclass(frozen=True)
class Mla:
    """Multi-head latent attention. The extra part of a key is common to all heads, and may be rotated."""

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
    reuses_topk_indices: bool = False  # It attends to what the last indexer chose.

    def states(self, layer: int) -> Iterator[State]:
        is_sparse, rope_size = bool(self.indexer or self.reuses_topk_indices), self.rope_size
        yield PagedState(f"{layer}.latents", 1, self.rank, is_selected=is_sparse)
        if rope_size:
            yield PagedState(f"{layer}.k_pe", 1, rope_size, stays_float=True, is_selected=is_sparse)
        if indexer := self.indexer:
            size, pool = indexer.head_size, indexer.pool
            yield PagedState(f"{layer}.index_keys", 1, size, is_key=True, pool=pool, stays_float=True)
            if pool > 1:
                yield SlotState(f"{layer}.open_pool", (2, pool, size))


AttentionSpec = GroupedAttention | GatedDelta | Kda | Mla


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """What every vision tower declares."""

    layers: int
    hidden_size: int
    heads: int
    head_size: int
    mlp_size: int
    patch_size: int
    norm_eps: float
