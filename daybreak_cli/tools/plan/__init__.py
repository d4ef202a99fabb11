"""Implements `daybreak plan`, which predicts a model's memory and speed, and sizes a cluster for it.

`run` is the entry point, and `plan` assembles the result from these modules:

- `hardware` loads a hardware profile, which `microbenchmark` measures for this machine.
- `traffic` describes the requests and the latency target.
- `footprint` gives the sizes of the weights and the state, from the model's shape trace.
- `timing` turns traced operator calls into seconds.
- `workers` lists candidate parallel sizes, and predicts each such worker's memory and step times.
- `request` gives one request's token counts, KV transfer sizes and phases.
- `cluster` searches for the fewest devices that meet the target.

`report` prints a plan, and `values` writes it as Helm values. The fields of a plan's dataclasses are the keys
of `--json`, so renaming one changes the output.

The planner does not model varying lengths, tail latency, expert imbalance, speculative decoding, local prefix
cache hits, disk tiers, the extra time of reference fallbacks, or `--prefill 0` under load. It does not
predict the memory of gateways or Redis, or the higher peak of a first start, which packs the weights.
"""
