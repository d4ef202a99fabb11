from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

def instruction_sets() -> list[str]: ...
def progress() -> int: ...
def sample(
    scores: NDArray[np.float32], temperature: float, top_k: int, top_p: float, min_p: float, uniform: float
) -> int: ...

class Storage(Enum):
    float32 = ...
    bfloat16 = ...
    float16 = ...
    int8 = ...
    int4 = ...
    fp4 = ...
    affine4 = ...

class Activation(Enum):
    silu = ...
    sigmoid = ...
    gelu = ...
    gelu_tanh = ...
    situ = ...

class Gating:
    def __init__(self, activation: Activation, gate_limit: float, up_limit: float) -> None: ...

class Routing:
    def __init__(
        self, sigmoid: bool, normalize: bool, scale: float, groups: int, active_groups: int
    ) -> None: ...

class Weight:
    matrices: int
    outputs: int
    def __init__(
        self,
        panels: Tensor,
        scales: Tensor | None,
        storage: Storage,
        outputs: int,
        inputs: int,
        planes: int,
        rotation: int,
        order: Tensor | None,
        static_step: float,
        static_zero: int,
    ) -> None: ...
    def quantized_bytes(self, rows: int) -> int: ...

class Batch:
    def __init__(self, positions: Tensor, row_starts: Tensor, page_table: Tensor, slots: Tensor) -> None: ...

class Pages:
    def __init__(self, values: Tensor, scales: Tensor | None = None) -> None: ...

class Graph: ...
class IndexerTopk: ...
class LatentAttention: ...

def indexer_topk(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    batch: Batch,
    count: int,
    out: Tensor,
    scores: Tensor | None = None,
) -> IndexerTopk: ...
def latent_attention(
    queries: Tensor,
    q_pe: Tensor | None,
    latents: Pages,
    k_pe: Tensor | None,
    batch: Batch,
    topk_indices: Tensor | None,
    scale: float,
    in_file: bool,
    out: Tensor,
    lse: Tensor | None = None,
) -> LatentAttention: ...

class Machine:
    def __init__(self, threads: int, instruction_set: str) -> None: ...
    def capture(self, graph: Graph | None) -> None: ...
    def replay(self, graph: Graph) -> None: ...
    def take_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None: ...
    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool, out: Tensor
    ) -> None: ...
    def scale(self, x: Tensor, factor: float, out: Tensor) -> None: ...
    def add(self, x: Tensor, y: Tensor, y_factor: float, out: Tensor) -> None: ...
    def fused_add_norm(
        self,
        x: Tensor,
        y: Tensor,
        y_factor: float,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        consumer_weight: Weight | None,
        sum: Tensor,
        out: Tensor,
        quantized: Tensor | None,
    ) -> None: ...
    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None: ...
    def glu(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None: ...
    def rotary_cos_sin(
        self, positions: Tensor, frequencies: Tensor, magnitude: float, out: Tensor
    ) -> None: ...
    def apply_rotary_emb(self, x: Tensor, cos_sin: Tensor, interleaved: bool) -> None: ...
    def hadamard(self, x: Tensor, block: int, out: Tensor) -> None: ...
    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, quantized: Tensor | None
    ) -> None: ...
    def select_experts(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, topk_weights: Tensor, topk_ids: Tensor
    ) -> None: ...
    def fused_experts(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        gate_up: Weight,
        down: Weight,
        gating: Gating,
        out: Tensor,
        quantized: Tensor | None,
    ) -> None: ...
    def reshape_and_cache(self, x: Tensor, pages: Pages, batch: Batch) -> None: ...
    def attention(
        self,
        queries: Tensor,
        keys: Pages,
        values: Pages,
        batch: Batch,
        scale: float,
        causal: bool,
        out: Tensor,
        lse: Tensor | None = None,
    ) -> None: ...
    def pool_and_cache(
        self, keys: Tensor, gates: Tensor, gate_bias: Tensor, open_pools: Tensor, pages: Tensor, batch: Batch
    ) -> None: ...
    def run(self, operator: IndexerTopk | LatentAttention) -> None: ...
    def indexed_attention(self, indexer_topk: IndexerTopk, attention: LatentAttention) -> None: ...
    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: Batch, out: Tensor
    ) -> None: ...
    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_logits: Tensor,
        beta_logits: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        decay_bound: float | None,
        state: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None: ...
    def weighted_sum(self, parts: Sequence[Tensor], weights: Tensor, out: Tensor) -> None: ...
    def attention_residual_weights(
        self, parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float, out: Tensor
    ) -> None: ...
    def hyper_connection_weights(
        self,
        logits: Tensor,
        scales: Tensor,
        bias: Tensor,
        streams: int,
        iterations: int,
        eps: float,
        out: Tensor,
    ) -> None: ...
