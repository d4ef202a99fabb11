"""Collects one gateway's failure counts and latencies for each revision during a rollout's canary phase."""

import random
from collections import defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from itertools import islice

from daybreak.v1.revision_pb2 import Cohort, GetStatsResponse
from gateway.revisions.conversations import StickySession

MAX_SAMPLES = 1000
# A report names only this many failed conversations. One is made twice a second, and an overload can fail
# thousands in that time.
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
class _Cohort:
    """Holds the results of the conversations that were assigned to one revision at one canary share."""

    conversations: int = 0
    failed: set[bytes] = field(default_factory=set)
    first_token: _Reservoir = field(default_factory=_Reservoir)
    token_gap: _Reservoir = field(default_factory=_Reservoir)


class CanaryStats:
    """Counts conversations, failures and latencies for each revision and canary share of one rollout.

    The unit is the conversation and not the request, because conversations are what is assigned at random.
    """

    def __init__(self) -> None:
        self._cohorts: dict[StickySession, _Cohort] = defaultdict(_Cohort)

    def count(self, session: StickySession, first_token: float | None, token_gap: float | None) -> None:
        """Count a conversation whose first request has ended, with its latencies in seconds, where known."""
        cohort = self._cohorts[session]
        cohort.conversations += 1
        cohort.first_token.add(first_token)
        cohort.token_gap.add(token_gap)

    def record_failure(self, session: StickySession, conversation: bytes) -> None:
        """Record that a request of the conversation with this key has failed."""
        self._cohorts[session].failed.add(conversation)

    def report(self) -> GetStatsResponse:
        """Return the statistics so far, for `daybreak rollout` to merge with those of other gateways."""
        return GetStatsResponse(
            cohorts=[
                Cohort(
                    revision=session.revision,
                    share=session.share,
                    conversations=cohort.conversations,
                    failed=[key.hex() for key in islice(cohort.failed, MAX_LISTED_FAILURES)],
                    more_failed=max(len(cohort.failed) - MAX_LISTED_FAILURES, 0),
                    first_token=cohort.first_token.values,
                    token_gap=cohort.token_gap.values,
                )
                for session, cohort in self._cohorts.items()
            ]
        )
