"""Simulates an accelerator whose steps take a fixed time and do not use the host, under a real mesh.

Only the device is simulated. The gateway, Redis, the workers, the scheduler, the model runner and the rank
processes are the product's own. A copy of KV to or from the card takes a PCIe link's time, and moves nothing.

`timeline` decides when each step runs, and `runtime` offers it as streams and events. `backend` replaces the
forward pass and the sampling kernel. `mesh` starts `daybreak serve` with `site` on PYTHONPATH, which installs
that backend in each process that loads a model.

The simulation leaves out what a real model adds on the host: the kernel launches of a step that is not a
graph, such as one with a prefill chunk. It also charges the host for work that a card would do, because the
runner's index arithmetic and small copies run on the CPU. Results are in memory as soon as a step is
launched, so a missing or an implicit wait for the device goes unnoticed here. The backends' tests count those
waits.
"""
