"""Tracks each worker's load and prefill speed, as this gateway learns them from its own calls."""

import itertools
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from daybreak.v1.worker_stream_pb2 import PrefillLoad
from daybreak_core.mesh.membership import Member
from gateway.api_servers.counts import Count, OpenCount, local_count

# A reported speed expires after this long, so that a worker that was slow once is not avoided for ever.
RATE_LIFETIME_SECONDS = 300.0


@dataclass(slots=True)
class WorkerLoad:
    """Holds this gateway's view of one worker's load and prefill speed."""

    # This gateway's open calls to the worker, from all its processes, and those that are past their prompts.
    call_count: Count
    reply_count: Count
    full_count: Count  # How many of the gateway's processes last heard that the worker's KV cache is full.
    own_calls: int = 0  # The open calls of this process.
    last_turn: int = 0  # The serial number of the last call to the worker, or 0 if there has been none.
    _has_heard_full: bool = False  # Whether this process is counted in `full_count`.
    # Prompt tokens per second, or 0 if that is not known.
    rate: float = 0
    rate_expires_at: float = 0
    # When the worker will have computed the prompts that it has, including those of other gateways.
    free_at: float = 0

    @property
    def calls(self) -> int:
        return self.call_count.total

    @property
    def replies(self) -> int:
        return self.reply_count.total

    @property
    def kv_is_full(self) -> bool:
        """Whether the worker's KV cache is above its watermark, as far as any API server has heard."""
        return self.full_count.total > 0

    def record_kv_usage(self, is_full: bool) -> None:
        """Replace what this process last heard about the worker's KV cache."""
        # Without an open call, no later report would tell that the worker has room again.
        is_full = is_full and self.own_calls > 0
        self.full_count.add(is_full - self._has_heard_full)
        self._has_heard_full = is_full


class CallLoad:
    """Counts one call in its worker's load, from construction until `close` or the end of a `with` block."""

    def __init__(self, load: WorkerLoad, turn: int, prefill_seconds: float) -> None:
        self._load, self._prefill_seconds, self._is_replying = load, prefill_seconds, False
        load.call_count.add(1)
        load.own_calls += 1
        load.last_turn = turn
        load.free_at = max(load.free_at, time.monotonic()) + prefill_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def record(self, report: PrefillLoad, is_prompt_done: bool) -> None:
        """Update the worker's prefill speed and backlog from the load report in one of this call's updates.

        `is_prompt_done` says that the call has finished its prefill, and counts as decoding from here on.

        If the prefill has finished and the report has no speed, the worker's backlog is taken to be empty.
        """
        load, now = self._load, time.monotonic()
        if is_prompt_done and not self._is_replying:
            load.reply_count.add(1)
            self._is_replying, self._prefill_seconds = True, 0
        if rate := report.prompt_tokens_per_second:
            load.rate, load.rate_expires_at = rate, now + RATE_LIFETIME_SECONDS
        if rate or is_prompt_done:
            load.free_at = now + report.queued_tokens / rate if rate else 0

    def close(self) -> None:
        load = self._load
        load.call_count.add(-1)
        load.reply_count.add(-self._is_replying)
        load.own_calls -= 1
        load.free_at -= self._prefill_seconds
        if not load.own_calls:
            load.record_kv_usage(is_full=False)


class _LoadsById(dict[str, WorkerLoad]):
    """Maps worker ids to their loads, and creates a load when it is first asked for."""

    def __init__(self, open_count: OpenCount) -> None:
        self._open_count = open_count

    def __missing__(self, worker: str) -> WorkerLoad:
        calls, replies, full = (self._open_count(f"{kind} {worker}") for kind in ("calls", "replies", "full"))
        load = self[worker] = WorkerLoad(calls, replies, full)
        return load


class WorkerLoads:
    """Tracks the load of each of a revision's workers. The attribute `of` maps worker ids to their loads."""

    def __init__(self, open_count: OpenCount = local_count) -> None:
        self.of: dict[str, WorkerLoad] = _LoadsById(open_count)
        self._turns = itertools.count(1)

    def keep(self, ids: Collection[str]) -> None:
        """Forget the load of every worker whose id is not in `ids`."""
        for gone in self.of.keys() - ids:
            self.of.pop(gone).record_kv_usage(is_full=False)

    def busy(self, member: Member, prefill_seconds: float = 0) -> CallLoad:
        """Count one call in the worker's load until the returned object is closed.

        `prefill_seconds`, the expected time for the call's prompt, is added to the worker's backlog. Call
        this with no `await` after picking the worker, or a burst of requests will all pick the same one.
        """
        return CallLoad(self.of[member.id], next(self._turns), prefill_seconds)
