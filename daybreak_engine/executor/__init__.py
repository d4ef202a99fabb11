"""Runs a worker's model in several rank processes. The worker process keeps the scheduler, and no weights.

- In the worker, `replica` presents ranks to the engine as one runner, and `lockstep` aligns the steps of
  replicas that share experts. `world` starts the ranks' `processes` and watches them.
- Commands travel over a `rank_socket`, and `step_messages` encodes the steps.
- In each rank's process, `rank` executes the commands on a `shard` of the model.
"""
