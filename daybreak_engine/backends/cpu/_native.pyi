from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

def instruction_sets() -> list[str]: ...
def progress() -> int: ...
def draw(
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

class Tape: ...
class Select: ...
class LatentAttention: ...

def select(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    batch: Batch,
    count: int,
    out: Tensor,
    scores: Tensor | None = None,
) -> Select: ...
def latent_attention(
    queries: Tensor,
    extra_queries: Tensor | None,
    latents: Pages,
    extra_keys: Tensor | None,
    batch: Batch,
    selection: Tensor | None,
    scale: float,
    in_file: bool,
    out: Tensor,
    log_totals: Tensor | None = None,
) -> LatentAttention: ...

class Machine:
    def __init__(self, threads: int, instruction_set: str) -> None: ...
    def record(self, tape: Tape | None) -> None: ...
    def replay(self, tape: Tape) -> None: ...
    def take_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None: ...
    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool, out: Tensor
    ) -> None: ...
    def scale(self, x: Tensor, factor: float, out: Tensor) -> None: ...
    def add(self, x: Tensor, y: Tensor, y_factor: float, out: Tensor) -> None: ...
    def add_norm(
        self,
        x: Tensor,
        y: Tensor,
        y_factor: float,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        reader: Weight | None,
        sum: Tensor,
        out: Tensor,
        quantized: Tensor | None,
    ) -> None: ...
    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None: ...
    def glu(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None: ...
    def rotary_angles(
        self, positions: Tensor, frequencies: Tensor, magnitude: float, out: Tensor
    ) -> None: ...
    def rotate(self, x: Tensor, angles: Tensor, neighbours: bool) -> None: ...
    def hadamard(self, x: Tensor, block: int, out: Tensor) -> None: ...
    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, quantized: Tensor | None
    ) -> None: ...
    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, shares: Tensor, chosen: Tensor
    ) -> None: ...
    def experts(
        self,
        x: Tensor,
        shares: Tensor,
        chosen: Tensor,
        gate_up: Weight,
        down: Weight,
        gating: Gating,
        out: Tensor,
        quantized: Tensor | None,
    ) -> None: ...
    def store(self, x: Tensor, pages: Pages, batch: Batch) -> None: ...
    def attention(
        self,
        queries: Tensor,
        keys: Pages,
        values: Pages,
        batch: Batch,
        scale: float,
        causal: bool,
        out: Tensor,
        log_totals: Tensor | None = None,
    ) -> None: ...
    def store_pooled(
        self, keys: Tensor, gates: Tensor, gate_bias: Tensor, open_pools: Tensor, pages: Tensor, batch: Batch
    ) -> None: ...
    def run(self, operator: Select | LatentAttention) -> None: ...
    def indexed_attention(self, select: Select, attention: LatentAttention) -> None: ...
    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, batch: Batch, out: Tensor) -> None: ...
    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_logits: Tensor,
        strength_logits: Tensor,
        log_rates: Tensor,
        decay_bias: Tensor,
        decay_bound: float | None,
        state: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None: ...
    def combine(self, parts: Sequence[Tensor], weights: Tensor, out: Tensor) -> None: ...
    def depth_weights(
        self, parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float, out: Tensor
    ) -> None: ...
    def stream_weights(
        self,
        logits: Tensor,
        scales: Tensor,
        bias: Tensor,
        streams: int,
        iterations: int,
        eps: float,
        out: Tensor,
    ) -> None: ...
