"""Finds a model's memory needs and operator costs by running its forward pass without weights.

`daybreak inspect` and `daybreak plan` use this package. It builds the family's own network and traces one
token through it, so a new family needs no code here.

- `rank` is the entry point. Its `RankTrace` builds and traces one tensor-parallel rank's shard of the model.
- `declarations` collects the weights that the layers declare, and `packing` predicts their formats and sizes.
- `tracer` is the backend that records the operator calls, and `work` gives each call's cost.
- `backends` reports which operators each real backend implements.
"""
