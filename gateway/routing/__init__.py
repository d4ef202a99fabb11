"""Chooses the workers for each choice, calls them, and recovers from their failures.

Start with `dispatch`, which runs a choice's attempts. For each attempt, `planner` picks workers among those
that `router` finds usable, by the estimates of `costs`, which rest on `worker_load` and `bandwidth`. `images`
and `shared_inputs` send large inputs ahead, and `worker_calls` makes the prefill and decode calls. After a
failure, `attempts` classifies it, `retry_state` counts it, and `quarantine` finds the prompts that crash
workers.
"""
