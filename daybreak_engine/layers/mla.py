"""Multi-head latent attention, dense or sparse."""

from dataclasses import replace

from torch import Tensor

from daybreak_core.architectures import layers
from daybreak_engine.backends.reference import Index
from daybreak_engine.distributed.placement import Division, scaled
from daybreak_engine.layers.basic import LayerNorm, Linear, Projections, RmsNorm
from daybreak_engine.layers.context import Context
from daybreak_engine.layers.context_parallel import SpreadAttention
from daybreak_engine.weights.parameters import Scope
from quant.schemes import Precision


class Indexer:
    """Scores every past token cheaply, to choose the few that attention reads."""

    def __init__(self, scope: Scope, hidden: int, query_rank: int, spec: layers.Indexer, layer: int) -> None:
        self.ops, self.spec, self.layer = scope.ops, spec, layer
        scope, exact, size = scope.at(Precision.HIGH), scope.at(Precision.FLOAT), spec.head_size
        self.queries = Linear(scope / "wq_b", query_rank, spec.heads * size)
        self.keys = Linear(scope / "wk", hidden, size)
        self.key_norm = LayerNorm(scope / "k_norm", size, spec.norm_eps)
        self.head_weights = Linear(exact / "weights_proj", hidden, spec.heads)
        if spec.pool > 1:
            self.pool_gate = exact.matrix(scope.source("index_kpool_compress_gate", size, hidden))
            self.pool_bias = scope.array("index_kpool_compress_ape", spec.pool, size)

    def __call__(self, x: Tensor, narrow_queries: Tensor, context: Context) -> Index:
        ops, spec, batch = self.ops, self.spec, context.batch
        pages = batch.state[f"{self.layer}.index_keys"]
        q = self.queries(narrow_queries).unflatten(1, (spec.heads, spec.head_size))
        k = self.key_norm(self.keys(x))
        if context.angles is not None:
            ops.rotate(q, context.angles)
            ops.rotate(k[:, None], context.angles)
        if spec.pool > 1:
            gates, open_pool = ops.linear(x, self.pool_gate.value), batch.state[f"{self.layer}.open_pool"]
            ops.store_pooled(k, gates, self.pool_bias.value, open_pool, pages, batch)
        else:
            ops.store(k, pages, batch)
        return Index(q, self.head_weights(x), pages, spec.top_k // spec.pool)


class LatentAttention:
    """`kv_b_proj` is absorbed into the queries and the outputs, so latents are never expanded.

    That holds in prefill too. Expanding would be quicker there, but would round differently.
    """

    def __init__(self, scope: Scope, hidden: int, spec: layers.Mla, layer: int) -> None:
        self.scope, self.spec, self.layer = scope, spec, layer
        heads = scope.share(Division(spec.heads, "attention heads"))
        self.heads, self.spread = len(heads), SpreadAttention(scope.ops, scope.placement.context)
        own_queries, own_values = (
            scaled(heads, spec.key_size + spec.extra_size),
            scaled(heads, spec.value_size),
        )
        query_width, width = spec.heads * (spec.key_size + spec.extra_size), spec.heads * spec.value_size
        outputs = {"q_a_proj": spec.query_rank} if spec.query_rank else {"q_proj": query_width}
        outputs["kv_a_proj_with_mqa"] = spec.rank + spec.extra_size
        outputs |= {"g_proj": width} if spec.output_gate else {}
        self.inputs = Projections(scope, hidden, outputs, rows={"q_proj": own_queries, "g_proj": own_values})
        self.reader = self.inputs.weight
        if spec.query_rank:
            self.query_norm = RmsNorm(scope / "q_a_layernorm", spec.query_rank, spec.norm_eps)
            self.widen_queries = Linear(scope / "q_b_proj", spec.query_rank, query_width, rows=own_queries)
            if spec.indexer:
                self.indexer = Indexer(scope / "indexer", hidden, spec.query_rank, spec.indexer, layer)
        self.latent_norm = RmsNorm(scope / "kv_a_layernorm", spec.rank, spec.norm_eps)

        step, high = spec.key_size + spec.value_size, scope.at(Precision.HIGH)
        both = scope.source("kv_b_proj.weight", spec.heads * step, spec.rank)
        runs = [range(head * step, (head + 1) * step) for head in heads]
        self.to_latent = high.matrices(
            [[replace(both, rows=h[: spec.key_size], transposed=True)] for h in runs]
        )
        self.from_latent = high.matrices([[replace(both, rows=h[spec.key_size :])] for h in runs])
        self.output = Linear(scope / "o_proj", width, hidden, columns=own_values)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        ops, spec, batch = self.scope.ops, self.spec, context.batch
        q, compressed, *gate = self.inputs(x)
        index = None
        if spec.query_rank:
            narrow_queries = self.query_norm(q)
            q = self.widen_queries(narrow_queries)
            if spec.indexer:
                index = self.indexer(x, narrow_queries, context)
        q = q.unflatten(1, (self.heads, -1))

        latents = batch.pages(f"{self.layer}.latents")
        ops.store(self.latent_norm(compressed[:, : spec.rank]), latents, batch)
        extra_queries = extra_keys = None
        if spec.extra_size:
            extra_queries, extra_keys = q[..., spec.key_size :], batch.state[f"{self.layer}.extra_keys"]
            if context.angles is not None:
                ops.rotate(extra_queries, context.angles, spec.rotate_neighbours)
                ops.rotate(compressed[:, None, spec.rank :], context.angles, spec.rotate_neighbours)
            ops.store(compressed[:, spec.rank :], extra_keys, batch)

        by_head = (self.heads, spec.rank)
        queries = ops.linear(q[..., : spec.key_size], self.to_latent.value).unflatten(1, by_head)
        parts = queries, extra_queries, latents, extra_keys, context.held or batch
        reading = self.spread if context.held else ops
        if index:
            mixed, context.selection = reading.indexed_attention(index, *parts, spec.scale)
        else:
            selection = context.selection if spec.shares_selection else None
            mixed = reading.latent_attention(*parts, selection, spec.scale)
        values = ops.linear(mixed.unflatten(1, by_head), self.from_latent.value)
        return self.scope.sum(self.output(ops.glu(gate[0], values, layers.SIGMOID_GATE) if gate else values))
