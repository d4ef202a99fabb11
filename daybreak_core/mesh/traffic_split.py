"""Which revision of each model gets its traffic.

A split has no key of its own in Redis. Each gateway, and each worker of the model, repeats the newest
one that it has seen in its signed record. So a split lasts as long as any of them does, whatever
happens to Redis, and nobody without the mesh token can write one.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

VERSION = 1

# In a "trial", `other` is the canary. While "retiring", it is the old revision, with its conversations.
Phase = Literal["steady", "trial", "retiring"]
Outcome = Literal["", "promoted", "rolled_back", "abandoned"]


@dataclass(frozen=True)
class Split:
    model: str
    stable: str
    phase: Phase = "steady"
    other: str = ""
    # Of the new conversations, how many go to the canary.
    share: float = 0
    # The last rollout's id, and how it ended.
    rollout: str = ""
    outcome: Outcome = ""
    serial: int = 0
    changed_at: float = 0

    def changed(self, **changes: Any) -> Self:
        return replace(self, **changes, serial=self.serial + 1, changed_at=time.time())

    def supersedes(self, other: Self) -> bool:
        """Of two changes to one split, the earlier wins. Clocks that disagree only pick another winner."""
        return (self.serial, -self.changed_at, self.rollout) > (
            other.serial,
            -other.changed_at,
            other.rollout,
        )


class Splits:
    def __init__(self) -> None:
        self.of: dict[str, Split] = {}
        self.changes = 0

    def adopt(self, split: Split) -> None:
        if split.model not in self.of or split.supersedes(self.of[split.model]):
            self.of[split.model] = split
            self.changes += 1

    def merge(self, records: Iterable[Mapping[str, Any]]) -> None:
        for record in records:
            if record["version"] == VERSION:
                self.adopt(Split(**{name: record[name] for name in Split.__dataclass_fields__}))

    def records(self, model: str | None) -> list[dict[str, Any]]:
        """That of one model, or those of all."""
        return [{"version": VERSION, **asdict(s)} for s in self.of.values() if model in (None, s.model)]
