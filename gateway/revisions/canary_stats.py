"""How each revision's conversations fare in a trial, as one gateway sees them."""

import random
from collections import defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from itertools import islice

from daybreak.v1.revision_pb2 import Cohort, TallyResponse
from gateway.revisions.conversations import Pin

MOST_SAMPLES = 1000
# A report is made twice a second, and an overload fails thousands of conversations in that time.
MOST_NAMES = 1000


@dataclass
class _Sample:
    """Each value that was offered is as likely to be kept as any other."""

    values: MutableSequence[float] = field(default_factory=list)
    offered: int = 0

    def offer(self, value: float | None) -> None:
        if value is not None:
            self.offered += 1
            if len(self.values) < MOST_SAMPLES:
                self.values.append(value)
            elif (place := random.randrange(self.offered)) < MOST_SAMPLES:
                self.values[place] = value


@dataclass
class _Cohort:
    conversations: int = 0
    failed: set[bytes] = field(default_factory=set)
    first_token: _Sample = field(default_factory=_Sample)
    token_gap: _Sample = field(default_factory=_Sample)


class Tally:
    """It counts conversations and not requests, since those are what is drawn at random."""

    def __init__(self) -> None:
        self._cohorts: dict[Pin, _Cohort] = defaultdict(_Cohort)

    def count(self, pin: Pin, first_token: float | None, token_gap: float | None) -> None:
        """At the end of a conversation's first request."""
        cohort = self._cohorts[pin]
        cohort.conversations += 1
        cohort.first_token.offer(first_token)
        cohort.token_gap.offer(token_gap)

    def note_failure(self, pin: Pin, conversation: bytes) -> None:
        self._cohorts[pin].failed.add(conversation)

    def report(self) -> TallyResponse:
        return TallyResponse(
            cohorts=[
                Cohort(
                    revision=pin.revision,
                    share=pin.share,
                    conversations=cohort.conversations,
                    failed=[key.hex() for key in islice(cohort.failed, MOST_NAMES)],
                    more_failed=max(len(cohort.failed) - MOST_NAMES, 0),
                    first_token=cohort.first_token.values,
                    token_gap=cohort.token_gap.values,
                )
                for pin, cohort in self._cohorts.items()
            ]
        )
