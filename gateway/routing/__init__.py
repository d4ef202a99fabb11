"""Chooses the workers for each choice (one of a request's `n` outputs), calls them, and retries failures.

Start with `dispatch`, which runs a choice's attempts. An attempt is one try at generating the choice, on a
prefill worker, a decode worker, or both. `router` tracks which workers are usable, and `planner` picks among
them by the time estimates of `costs`, which uses `worker_load` and `bandwidth`. `images` and `shared_inputs`
send large inputs ahead, and `worker_calls` makes the prefill and decode calls. When an attempt fails,
`attempts` classifies the failure, `retry_state` counts it, and `quarantine` finds the prompts that crash
workers.
"""
