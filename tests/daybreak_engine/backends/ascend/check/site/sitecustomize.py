"""With this folder on PYTHONPATH, `daybreak serve --role` and `daybreak doctor` get the checked NPU."""

import sys

if (
    "npu" in sys.orig_argv or "daybreak_engine.probe.device" in sys.orig_argv
):  # The second is the probe of `--device auto`.
    from tests.daybreak_engine.backends.ascend.check import checked_npu

    npu = checked_npu()  # It lasts as long as this name does.
    npu.__enter__()
