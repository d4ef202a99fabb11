"""Chooses the workers for each choice (one of a request's `n` outputs), calls them, and retries failures.

Start with `dispatch`, which runs a choice's attempts. An attempt is one try at generating the choice, on a
prefill worker, a decode worker, or both. `router` tracks which workers are usable, and `planner` picks among
them by the time estimates of `costs`, which uses `worker_load` and `bandwidth`. `images` and `shared_inputs`
send large inputs ahead. `worker_calls` starts the attempt on the `worker_stream` to each of its workers, and
`delivery` passes their tokens on to the reply. When an attempt fails, `attempts` classifies the failure,
`retry_state` counts it, and `quarantine` finds the prompts that crash workers.
"""
