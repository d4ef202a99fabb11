"""Shards a model among ranks, with tensor, pipeline, data, expert and decode context parallelism.

- `parallel_config` numbers the ranks, and `size_checks` rejects sizes that do not divide the model.
- `placement` says which layers, heads and experts a rank holds, and `kv_shards` which part of the KV cache.
- `rendezvous` creates the process groups that `collectives` and `expert_exchange` use.

`daybreak_engine.executor` starts the ranks and sends them their steps.
"""
