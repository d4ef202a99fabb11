"""How a service's process keeps and gives back memory."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn

# glibc's settings, as (variable, mallopt number, value). By default it maps and unmaps every large
# buffer, and the page faults more than halve the rate at which gRPC moves KV blocks.
MALLOC_SETTINGS = (("MALLOC_MMAP_THRESHOLD_", -3, 32 << 20), ("MALLOC_TRIM_THRESHOLD_", -1, 256 << 20))
TRIM_SECONDS = 20


def settle_heap() -> None:
    """Otherwise each full collection walks every module and weight, and all streams wait.

    Python also puts one off until it would find a quarter as many objects as the last one kept. So
    the last must see none of those, or cancelled requests' cycles would pile up for many minutes.
    """
    gc.collect()
    gc.freeze()
    gc.collect()


def tune_malloc() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, parameter, value in MALLOC_SETTINGS:
            if variable not in os.environ:
                mallopt(parameter, value)


def trim_regularly() -> None:
    """glibc keeps freed pages in each thread's heap, so a process would grow to the sum of all its peaks."""

    def run(trim: Callable[[int], int]) -> NoReturn:
        while True:
            time.sleep(TRIM_SECONDS)
            trim(0)

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        threading.Thread(target=run, args=[trim], name="trim", daemon=True).start()
