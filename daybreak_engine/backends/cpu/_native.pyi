"""Declares the C++ extension module, which native/module.cpp defines.

Operators write to the output tensors that they are given, and raise ValueError for a wrong dtype, shape or
stride. backends/reference.py defines what each computes. Only `Weight` keeps its tensors alive.
"""

from collections.abc import Callable, Sequence
from enum import Enum

from torch import Tensor

LOGIT_PADDING: int  # `lm_head_sample` needs the rows of its logits padded to a multiple of this.

def instruction_sets() -> list[str]:
    """Return the instruction sets that this processor supports, fastest first."""

def progress() -> int:
    """Return a counter that has grown since the last call if any kernel has finished a task since then."""

class Storage(Enum):
    """Names the element format of a packed weight. packing.py describes each layout."""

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
    """Holds a stack of packed matrices, and describes how to quantize their input.

    `planes` is the number of bytes in a quantized activation, or 0 for float activations. `rotation` is the
    block size of the input's Hadamard rotation, or 0. `static_step` and `static_zero` are the scale and zero
    point of static activation quantization, and a scale of 0 means dynamic quantization.
    """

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
    def quantized_bytes(self, rows: int) -> int:
        """Return the size of a buffer for `rows` input rows quantized for this weight."""

class Batch:
    """Points to a step's positions, row ranges, page table and state slots, which are read at run time."""

    def __init__(self, positions: Tensor, row_starts: Tensor, page_table: Tensor, slots: Tensor) -> None: ...

class Pages:
    """Points to one [pages, heads, tokens, width] cache tensor, and to its scales if it is int8."""

    def __init__(self, values: Tensor, scales: Tensor | None = None) -> None: ...

class VocabShard: ...
class Sample: ...

def vocab_shard(first_token: int, ranks: int, all_gather: Callable[[bytes], bytes]) -> VocabShard:
    """Describe a rank's shard of the vocabulary. The result must outlive every graph that uses it.

    `all_gather` takes this rank's bytes, and returns those of all the ranks in rank order.
    """

def sample(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    draft_token_ids: Tensor | None,
    bitmasks: Tensor | None,
    bitmask_indices: Tensor | None,
    params: Tensor,
    bias: Tensor,
    token_counts: Tensor,
    shard: VocabShard,
    out: Tensor,
) -> Sample:
    """Check the tensors and return the operator, for `Machine.run` or `Machine.lm_head_sample`."""

class Graph:
    """Holds the operators that a `Machine` ran during a capture."""

class IndexerTopk:
    """Holds the checked arguments of an `indexer_topk` that has not run yet."""

class LatentAttention:
    """Holds the checked arguments of a `latent_attention` that has not run yet."""

def indexer_topk(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    batch: Batch,
    count: int,
    out: Tensor,
    scores: Tensor | None = None,
) -> IndexerTopk:
    """Build the operator, for `Machine.run` or `Machine.indexed_attention` to run."""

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
) -> LatentAttention:
    """Build the operator, for `Machine.run` or `Machine.indexed_attention` to run.

    `in_file` says that the cache is a memory-mapped file, from which selected latents should be prefetched.
    """

class Machine:
    """Runs operators with one instruction set's kernels, on a thread pool, without the GIL."""

    def __init__(self, threads: int, instruction_set: str) -> None: ...
    def capture(self, graph: Graph | None) -> None:
        """Append each later operator to `graph` as well as running it, or stop doing so if it is None."""
    def replay(self, graph: Graph) -> None:
        """Run the graph's operators again, on the current contents of the same memory."""
    def take_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None: ...
    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool, out: Tensor
    ) -> None:
        """Write the RMSNorm of `x` to `out`, or its LayerNorm if `centre` is true."""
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
    def count_experts(self, topk_ids: Tensor, is_token: Tensor, counts: Tensor) -> None: ...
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
    def run(self, operator: IndexerTopk | LatentAttention | Sample) -> None: ...
    def logprobs(self, logits: Tensor, token_ids: Tensor, shard: VocabShard, out: Tensor) -> None: ...
    def lm_head_sample(
        self,
        hidden: Tensor,
        weight: Weight,
        scale: float,
        sample: Sample,
        logprobs: Tensor,
        quantized: Tensor | None,
    ) -> None: ...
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
