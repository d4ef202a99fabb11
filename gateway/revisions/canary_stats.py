"""Collects one gateway's failure counts and latencies for each revision during a rollout's canary phase."""

import random
from collections import defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from itertools import islice

from daybreak.v1.revision_pb2 import GetStatsResponse, StageStats
from gateway.revisions.conversations import StickySession

MAX_SAMPLES = 1000
# A report lists at most this many failed conversations, because it is sent twice a second, and an overload
# can fail thousands in that time.
MAX_LISTED_FAILURES = 1000


@dataclass
class _Reservoir:
    """Keeps a uniform random sample of at most MAX_SAMPLES of the values that are added."""

    values: MutableSequence[float] = field(default_factory=list)
    num_seen: int = 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self.num_seen += 1
            if len(self.values) < MAX_SAMPLES:
                self.values.append(value)
            elif (index := random.randrange(self.num_seen)) < MAX_SAMPLES:
                self.values[index] = value


@dataclass
class _StageResults:
    """Holds one revision's failures and latencies in one stage of a rollout (one canary percentage)."""

    num_conversations: int = 0
    failed_keys: set[bytes] = field(default_factory=set)
    ttft_seconds: _Reservoir = field(default_factory=_Reservoir)
    tpot_seconds: _Reservoir = field(default_factory=_Reservoir)


class CanaryStats:
    """Counts conversations, failures and latencies in a rollout, for each revision and canary percentage.

    The unit is the conversation and not the request, because conversations are what is assigned at random.
    """

    def __init__(self) -> None:
        # The key holds the revision and the canary's share.
        self._results: dict[StickySession, _StageResults] = defaultdict(_StageResults)

    def record_conversation(
        self, session: StickySession, ttft_seconds: float | None, tpot_seconds: float | None
    ) -> None:
        """Count a conversation whose first request has ended, and sample that request's latencies.

        `session` gives the revision and canary percentage to count it under. The latencies are the time to
        first token and the time per output token. One that is None is not sampled.
        """
        results = self._results[session]
        results.num_conversations += 1
        results.ttft_seconds.add(ttft_seconds)
        results.tpot_seconds.add(tpot_seconds)

    def record_failure(self, session: StickySession, conversation: bytes) -> None:
        """Count a conversation as failed, once however many of its requests fail.

        `conversation` is its key, and `session` gives the revision and canary percentage to count it under.
        """
        self._results[session].failed_keys.add(conversation)

    def report(self) -> GetStatsResponse:
        """Return the statistics so far, for `daybreak rollout` to merge with those of other gateways.

        Latencies are random samples of at most MAX_SAMPLES values. For each revision and canary percentage,
        failed conversations beyond MAX_LISTED_FAILURES are counted but not listed.
        """
        return GetStatsResponse(
            stage_stats=[
                StageStats(
                    revision=session.revision,
                    share=session.share,
                    num_conversations=results.num_conversations,
                    failed_ids=[key.hex() for key in islice(results.failed_keys, MAX_LISTED_FAILURES)],
                    num_unlisted_failures=max(len(results.failed_keys) - MAX_LISTED_FAILURES, 0),
                    ttft_seconds=results.ttft_seconds.values,
                    tpot_seconds=results.tpot_seconds.values,
                )
                for session, results in self._results.items()
            ]
        )
