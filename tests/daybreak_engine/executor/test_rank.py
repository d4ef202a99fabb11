"""Tests how a rank's process divides the worker's messages among its threads."""

import queue
import threading
from types import SimpleNamespace

from daybreak_engine.executor.rank import Rank


def test_only_a_usage_query_reads_the_counters_and_nothing_waits_for_it():
    received, sent, copies_have_ended = queue.SimpleQueue(), queue.SimpleQueue(), threading.Event()
    # The connection never times out, because a rank would then end this process.
    rank = Rank(SimpleNamespace(receive=lambda _: received.get(), send=sent.put))
    rank._shard = SimpleNamespace(usage=lambda: {"ended": copies_have_ended.wait(30)}, waited=0.0)
    threading.Thread(target=rank._listen, daemon=True).start()
    for message in ({"do": "usage", "id": 7}, {"do": "ping", "id": None}, {"do": "step"}):
        received.put(message)
    try:
        assert rank._commands.get(timeout=10) == {"do": "step"}
        assert sent.get(timeout=10).keys() == {"id", "progress", "waited"} and sent.empty()
    finally:
        copies_have_ended.set()
    assert sent.get(timeout=10) == {"id": 7, "usage": {"ended": True}, "waited": 0.0}
