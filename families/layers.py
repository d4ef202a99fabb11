"""The sizes and settings of the layers that families share."""

import math
from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True)
class Mlp:
    size: int
    gating: Gating = SWIGLU


@dataclass(frozen=True)
class Moe:
    experts: int
    size: int
    routing: Routing
    gating: Gating = SWIGLU
    shared_size: int = 0  # Of the MLP that every token passes through as well.
    latent_size: int | None = None  # The routed experts work in this narrower space.
    latent_norm_eps: float | None = None


@dataclass(frozen=True)
class Kda:
    """Kimi Delta Attention, a linear attention whose state decays channel by channel."""

    heads: int
    head_size: int
    taps: int  # Of the short convolution.
    decay_bound: float | None  # The least log decay. None takes the unbounded softplus form.
    full_rank_gate: bool
    norm_eps: float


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
    extra_size: int
    value_size: int
    scale: float
    norm_eps: float
    rotate_neighbours: bool = True
    output_gate: bool = False
    indexer: Indexer | None = None
    shares_selection: bool = False  # It attends to what the last indexer chose.
