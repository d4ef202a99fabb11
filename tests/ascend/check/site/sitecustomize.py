"""With this folder on PYTHONPATH, the services that `daybreak serve` starts get the checked NPU."""

import sys

if "cli.service" in sys.orig_argv:
    from tests.ascend.check import checked_npu

    npu = checked_npu()  # It lasts as long as this name does.
    npu.__enter__()
