"""Chooses how many bytes of KV a worker asks a peer for at a time.

Large, overlapping calls are the fastest. But a peer sends a call's bytes in one burst, however the receiver
pauses (see `kv_agent.backoff`). So calls shrink when the host is short of cores, and grow again afterwards.
"""

from daybreak_engine.kv_agent.calls import BATCH_BYTES

# A full call has each rank that takes part fetch about this many bytes, which are then committed together.
CALL_BYTES = 64 << 20


class CallSizes:
    """Chooses the size of each of a worker's KV fetch calls. Only calls that back off are ever shrunk.

    The worker's ranks hold `parts` different shards of a block, and `copies` ranks hold each.
    """

    def __init__(self, parts: int = 1, copies: int = 1) -> None:
        self._smallest, self._full, self._copies = BATCH_BYTES * parts, CALL_BYTES * parts, copies
        self._size = self._full
        self.slowed_calls = 0

    def next_size(self, backs_off: bool) -> int:
        """Return the bytes of the next call, over all ranks."""
        return self._size if backs_off else self._full

    def max_in_flight(self, backs_off: bool) -> int:
        """Return how many calls a request may have in flight.

        Ranks that hold the same shard take turns to fetch it, so each rank has a call of its own. A second
        call hides the gap between calls, but doubles the threads that compete with steps.
        """
        return max(2 if self.next_size(backs_off) == self._full else 1, self._copies)

    def record(self, size: int, was_slowed: bool) -> None:
        """Shrink later calls if a call that brought `size` bytes was slowed, or double them if it was not.

        A call below the current size doubles nothing, because it does not show that cores are free.
        """
        if was_slowed:
            self._size = self._smallest
            self.slowed_calls += 1
        elif size >= self._size:
            self._size = min(2 * self._size, self._full)
