"""Runs a worker's model in several rank processes. The worker process keeps the scheduler, and no weights.

- In the worker, `replica` presents the ranks of one data-parallel replica to the engine as one runner, and
  `lockstep` aligns the steps of replicas under expert parallelism. `world` starts the ranks with `processes`,
  and detects their failures.
- Commands, such as the scheduler's steps, travel over a `rank_socket` as msgpack.
- In each rank's process, `rank` executes the commands on a `shard` of the model.
"""
