"""Tunes the garbage collector and glibc's malloc in a service, to keep pauses rare and memory use steady."""

import ctypes
import gc
import os
import threading
import time
from typing import NoReturn

# glibc's settings, as (variable, mallopt number, value). By default it maps and unmaps every large
# buffer, and the page faults more than halve the rate at which gRPC moves KV blocks.
MALLOC_SETTINGS = (("MALLOC_MMAP_THRESHOLD_", -3, 32 << 20), ("MALLOC_TRIM_THRESHOLD_", -1, 256 << 20))
TRIM_SECONDS = 20
# How many collections of the middle generation come before a full one. Python's default is 10.
FULL_COLLECTION_THRESHOLD = 100
# A gateway's thresholds for the three generations. The first is the objects of about 100 open requests, and
# the others keep full collections about as frequent as in a worker.
GATEWAY_THRESHOLDS = (14_000, 2, 25)


def freeze_heap(role: str = "") -> None:
    """Exclude all that start-up has allocated from garbage collection, and make full collections rarer.

    Every stream waits during a full collection. In a worker, the young generations keep their thresholds, so
    that a short-lived cycle which holds an image or KV blocks is still freed soon. A gateway leaves no large
    cycles, and collects less often, so that most requests end before a collection has to visit them.
    """
    gc.collect()
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    if role == "gateway":
        gc.set_threshold(*GATEWAY_THRESHOLDS)
    else:
        gc.set_threshold(young, middle, FULL_COLLECTION_THRESHOLD)


def tune_malloc() -> None:
    """Raise glibc's mmap and trim thresholds, so that malloc reuses large buffers and avoids page faults.

    A threshold that the user has set through its environment variable is left alone.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, parameter, value in MALLOC_SETTINGS:
            if variable not in os.environ:
                mallopt(parameter, value)


def trim_regularly() -> None:
    """Start a thread that returns glibc's free pages to the operating system every `TRIM_SECONDS`.

    glibc keeps freed pages in each thread's arena, so a process would otherwise grow to the sum of its
    threads' peaks.
    """
    if not (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        return

    def run() -> NoReturn:
        while True:
            time.sleep(TRIM_SECONDS)
            malloc_trim(0)

    threading.Thread(target=run, name="trim", daemon=True).start()
