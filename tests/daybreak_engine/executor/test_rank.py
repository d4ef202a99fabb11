"""Tests how a rank's process divides the worker's messages among its threads."""

import queue
import threading
from types import SimpleNamespace

from daybreak_engine.executor.rank import Rank


def test_a_step_does_not_wait_for_a_ping_whose_counters_wait_for_kv_copies():
    received, sent, copies_have_ended = queue.SimpleQueue(), queue.SimpleQueue(), threading.Event()
    # The connection never times out, because a rank would then end this process.
    rank = Rank(SimpleNamespace(receive=lambda _: received.get(), send=sent.put))
    rank._shard = SimpleNamespace(usage=lambda: {"ended": copies_have_ended.wait(30)}, waited=0.0)
    threading.Thread(target=rank._listen, daemon=True).start()
    received.put({"do": "ping", "id": None})
    received.put({"do": "step"})
    try:
        assert rank._commands.get(timeout=10) == {"do": "step"} and sent.empty()
    finally:
        copies_have_ended.set()
    assert sent.get(timeout=10)["usage"] == {"ended": True}
