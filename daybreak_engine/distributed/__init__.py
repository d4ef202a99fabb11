"""Runs one model on several ranks, with tensor, pipeline, data, expert and decode context parallelism.

How a model is sharded:

- `parallel_config` numbers the ranks, and `size_checks` rejects sizes that do not divide the model.
- `placement` says which layers, heads and experts a rank holds, and `kv_shards` which part of the KV cache.
- `rendezvous` creates the process groups that `collectives` and `expert_exchange` use.

How the ranks are run. The worker process keeps the scheduler and holds no weights:

- In the worker, `replica` presents ranks to the engine as one runner, and `lockstep` aligns the steps of
  replicas that share experts. `world` starts the ranks' `processes` and watches them.
- Commands travel over a `rank_socket`, and `step_messages` encodes the steps.
- In each rank's process, `rank` executes the commands on a `shard` of the model.
"""
