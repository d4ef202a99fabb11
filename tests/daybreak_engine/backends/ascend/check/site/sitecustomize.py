"""Starts the simulated NPU in a subprocess that uses `--device npu` and has this folder on PYTHONPATH."""

import sys

# `daybreak_engine.probe.device` is the child process of `--device auto`.
if "npu" in sys.orig_argv or "daybreak_engine.probe.device" in sys.orig_argv:
    from tests.daybreak_engine.backends.ascend.check import checked_npu

    npu = checked_npu()  # This global keeps the context manager alive.
    npu.__enter__()
