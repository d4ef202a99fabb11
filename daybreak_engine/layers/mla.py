"""Implements multi-head latent attention (MLA), dense or with a sparse attention indexer."""

from dataclasses import replace

from torch import Tensor

from daybreak_core.architectures import layers
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.distributed.placement import ShardedDimension, heads_to_channels
from daybreak_engine.layers.basic import LayerNorm, Linear, MergedLinear, RmsNorm
from daybreak_engine.layers.context import ForwardContext
from daybreak_engine.layers.context_parallel import ContextParallelAttention
from daybreak_engine.layers.parameters import WeightScope
from quant.schemes import Precision


class Indexer:
    """Computes the queries and keys with which sparse attention picks the top-k past tokens to attend to."""

    def __init__(
        self, scope: WeightScope, hidden: int, query_rank: int, spec: layers.Indexer, layer: int
    ) -> None:
        self.ops, self.spec, self.layer = scope.ops, spec, layer
        scope, exact, size = (
            scope.with_precision(Precision.HIGH),
            scope.with_precision(Precision.FLOAT),
            spec.head_size,
        )
        self.queries = Linear(scope / "wq_b", query_rank, spec.heads * size)
        self.keys = Linear(scope / "wk", hidden, size)
        self.key_norm = LayerNorm(scope / "k_norm", size, spec.norm_eps)
        self.head_weights = Linear(exact / "weights_proj", hidden, spec.heads)
        if spec.pool > 1:
            self.pool_gate = exact.matrix(scope.source("index_kpool_compress_gate", size, hidden))
            self.pool_bias = scope.array("index_kpool_compress_ape", spec.pool, size)

    def __call__(self, x: Tensor, compressed_q: Tensor, context: ForwardContext) -> IndexerInputs:
        """Write the batch's indexer keys to their cache, and return the inputs of the top-k search."""
        ops, spec, batch = self.ops, self.spec, context.batch
        pages = batch.state[f"{self.layer}.index_keys"]
        q = self.queries(compressed_q).unflatten(1, (spec.heads, spec.head_size))
        k = self.key_norm(self.keys(x))
        if context.cos_sin is not None:
            ops.apply_rotary_emb(q, context.cos_sin)
            ops.apply_rotary_emb(k[:, None], context.cos_sin)
        if spec.pool > 1:
            gates, open_pool = ops.linear(x, self.pool_gate.value), batch.state[f"{self.layer}.open_pool"]
            ops.pool_and_cache(k, gates, self.pool_bias.value, open_pool, pages, batch)
        else:
            ops.reshape_and_cache(k, pages, batch)
        return IndexerInputs(q, self.head_weights(x), pages, spec.top_k // spec.pool)


class LatentAttention:
    """Implements MLA, which caches one compressed latent and one `k_pe` per token for all heads.

    `kv_b_proj` is absorbed into the queries and the outputs, so latents are never expanded into keys and
    values. That holds in prefill too: expanding would be faster there, but would round differently from
    decode.
    """

    def __init__(self, scope: WeightScope, hidden: int, spec: layers.Mla, layer: int) -> None:
        self.scope, self.spec, self.layer = scope, spec, layer
        heads = scope.shard(ShardedDimension(spec.heads, "attention heads"))
        self.heads = len(heads)
        self.context_parallel = ContextParallelAttention(scope.ops, scope.placement.context)
        own_queries = heads_to_channels(heads, spec.key_size + spec.rope_size)
        own_values = heads_to_channels(heads, spec.value_size)
        query_width, width = spec.heads * (spec.key_size + spec.rope_size), spec.heads * spec.value_size
        outputs = {"q_a_proj": spec.query_rank} if spec.query_rank else {"q_proj": query_width}
        outputs["kv_a_proj_with_mqa"] = spec.rank + spec.rope_size
        outputs |= {"g_proj": width} if spec.output_gate else {}
        self.inputs = MergedLinear(scope, hidden, outputs, rows={"q_proj": own_queries, "g_proj": own_values})
        self.consumer_weight = self.inputs.weight
        if spec.query_rank:
            self.query_norm = RmsNorm(scope / "q_a_layernorm", spec.query_rank, spec.norm_eps)
            self.q_b_proj = Linear(scope / "q_b_proj", spec.query_rank, query_width, rows=own_queries)
            if spec.indexer:
                self.indexer = Indexer(scope / "indexer", hidden, spec.query_rank, spec.indexer, layer)
        self.latent_norm = RmsNorm(scope / "kv_a_layernorm", spec.rank, spec.norm_eps)

        step, high = spec.key_size + spec.value_size, scope.with_precision(Precision.HIGH)
        both = scope.source("kv_b_proj.weight", spec.heads * step, spec.rank)
        runs = [range(head * step, (head + 1) * step) for head in heads]
        self.to_latent = high.matrices(
            [[replace(both, rows=h[: spec.key_size], transposed=True)] for h in runs]
        )
        self.from_latent = high.matrices([[replace(both, rows=h[spec.key_size :])] for h in runs])
        self.output = Linear(scope / "o_proj", width, hidden, columns=own_values)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, spec, batch = self.scope.ops, self.spec, context.batch
        q, compressed_kv, *gate = self.inputs(x)
        index = None
        if spec.query_rank:
            compressed_q = self.query_norm(q)
            q = self.q_b_proj(compressed_q)
            if spec.indexer:
                index = self.indexer(x, compressed_q, context)
        q = q.unflatten(1, (self.heads, -1))

        latents = batch.pages(f"{self.layer}.latents")
        ops.reshape_and_cache(self.latent_norm(compressed_kv[:, : spec.rank]), latents, batch)
        q_pe = k_pe = None
        if spec.rope_size:
            q_pe, k_pe = q[..., spec.key_size :], batch.state[f"{self.layer}.k_pe"]
            if context.cos_sin is not None:
                ops.apply_rotary_emb(q_pe, context.cos_sin, spec.rope_interleaved)
                ops.apply_rotary_emb(
                    compressed_kv[:, None, spec.rank :], context.cos_sin, spec.rope_interleaved
                )
            ops.reshape_and_cache(compressed_kv[:, spec.rank :], k_pe, batch)

        by_head = (self.heads, spec.rank)
        queries = ops.linear(q[..., : spec.key_size], self.to_latent.value).unflatten(1, by_head)
        parts = queries, q_pe, latents, k_pe, context.local_batch or batch
        attention = self.context_parallel if context.local_batch else ops
        if index:
            attended, context.topk_indices = attention.indexed_attention(index, *parts, spec.scale)
        else:
            topk_indices = context.topk_indices if spec.reuses_topk_indices else None
            attended = attention.latent_attention(*parts, topk_indices, spec.scale)
        values = ops.linear(attended.unflatten(1, by_head), self.from_latent.value)
        return self.scope.all_reduce(
            self.output(ops.glu(gate[0], values, layers.SIGMOID_GATE) if gate else values)
        )
