"""Writes this process's object counts to CENSUS/PID.json whenever CENSUS/PID.wanted appears."""

import gc
import json
import os
import threading
import time
from collections import Counter


def _answer(path):
    while True:
        time.sleep(0.5)
        if os.path.exists(f"{path}.wanted"):
            gc.collect()
            counts = Counter(f"{kind.__module__}.{kind.__qualname__}" for kind in map(type, gc.get_objects()))
            with open(f"{path}.wanted", "w") as file:
                json.dump(counts, file)
            os.rename(f"{path}.wanted", f"{path}.json")


threading.Thread(target=_answer, args=[f"{os.environ['CENSUS']}/{os.getpid()}"], daemon=True).start()
