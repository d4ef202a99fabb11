"""Records how each model's traffic is divided between its revisions, and shares that among services.

A traffic split has no Redis key of its own. Each gateway, and each worker of the model, repeats the newest
split that it has seen in its signed membership record. So a split survives as long as any of those services
does, whatever happens to Redis, and nobody without --mesh-token can write one.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

VERSION = 1

# In "steady", `stable` gets all the traffic. In the canary phase, `other` is the canary. In "retiring",
# `other` is the previous stable revision, which still serves the conversations that it has.
Phase = Literal["steady", "canary", "retiring"]
Outcome = Literal["", "promoted", "rolled_back", "abandoned"]


@dataclass(frozen=True)
class TrafficSplit:
    """Describes how one model's traffic is divided between two of its deployed versions (revisions).

    One is the stable revision. The other, if any, is a canary or the previous stable revision.
    """

    model: str
    stable: str
    phase: Phase = "steady"
    other: str = ""
    # The fraction of new conversations that go to the canary.
    share: float = 0
    # The last rollout's id, and how it ended.
    rollout: str = ""
    outcome: Outcome = ""
    # The number of changes so far, and the wall-clock time of the last one.
    serial: int = 0
    changed_at: float = 0

    def changed(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied and the next serial number, which supersedes this split."""
        return replace(self, **changes, serial=self.serial + 1, changed_at=time.time())

    def supersedes(self, other: Self) -> bool:
        """Return whether this split replaces `other`, a split of the same model.

        The higher serial number wins. Of two concurrent changes with the same number, the earlier wins, and
        then the greater rollout id. Clock skew can change the winner, but all services still agree on it.
        """
        return (self.serial, -self.changed_at, self.rollout) > (
            other.serial,
            -other.changed_at,
            other.rollout,
        )


class TrafficSplits:
    """Holds, for each model, the newest known division of its traffic between revisions."""

    def __init__(self) -> None:
        self.by_model: dict[str, TrafficSplit] = {}
        self.changes = 0  # How many splits have been adopted.

    def adopt(self, split: TrafficSplit) -> None:
        """Keep `split` if it is the first for its model or supersedes the current one."""
        if split.model not in self.by_model or split.supersedes(self.by_model[split.model]):
            self.by_model[split.model] = split
            self.changes += 1

    def merge(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Adopt each traffic split in `records` that is newer than the one known for its model.

        `records` is what another service's `records` method produced and published in Redis. Records of
        another format version are skipped.
        """
        for record in records:
            if record["version"] == VERSION:
                self.adopt(TrafficSplit(**{name: record[name] for name in TrafficSplit.__dataclass_fields__}))

    def records(self, model: str | None) -> list[dict[str, Any]]:
        """Serialize the traffic split of `model`, or of all models if None, for publishing in Redis."""
        return [{"version": VERSION, **asdict(s)} for s in self.by_model.values() if model in (None, s.model)]
