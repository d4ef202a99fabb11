"""Reads which revisions the Helm chart runs, from the list in its ConfigMap."""

import time

from pydantic import TypeAdapter, ValidationError

from daybreak_core.mesh.traffic_split import TrafficSplit
from gateway.revisions.config_map import ConfigMap

# The chart's key in the ConfigMap: the names of the revisions that it runs, in its order, by model.
KEY = "revisions.json"
# The kubelet normally updates a mounted ConfigMap within about a minute.
MOUNT_DELAY_SECONDS = 120.0
_REVISIONS = TypeAdapter(dict[str, list[str]])


class ChartRevisions:
    """Reads the revisions that the Helm chart runs, and finds the stable ones that it has removed.

    The mounted ConfigMap can lag behind the API server, so a revision missing there is not always removed.
    """

    def __init__(self, config_map: ConfigMap) -> None:
        self.config_map = config_map
        self._started_at = time.time()
        # When each model's revision was last seen in the mounted list.
        self._listed_at: dict[tuple[str, str], float] = {}
        self._last_listed: set[tuple[str, str]] = set()

    def mounted(self) -> dict[str, list[str]]:
        """Return the revisions of each model, as the pod's volume lists them."""
        return _parse(self.config_map.read(KEY))

    async def fetch(self) -> dict[str, list[str]]:
        """Return the revisions of each model, as the API server lists them. Empty if it does not answer."""
        return _parse(await self.config_map.fetch(KEY))

    def newly_removed(self) -> set[tuple[str, str]]:
        """Return each (model, revision) that has left the mounted list since the last call.

        The call also records when each revision was last listed, which `replacements` depends on.
        """
        before = self._last_listed
        self._last_listed = {(model, name) for model, names in self.mounted().items() for name in names}
        self._listed_at |= dict.fromkeys(self._last_listed, time.time())
        return before - self._last_listed

    async def replacements(self, splits: set[TrafficSplit]) -> dict[TrafficSplit, list[str]]:
        """Map each traffic split whose stable revision has left the chart to its model's listed revisions.

        A model that the chart does not list at all has nothing to move to, and is left out.
        """
        if not (listed := await self.fetch()):
            listed, splits = self.mounted(), set(filter(self._has_reached_volume, splits))
        return {
            each: names for each in splits if (names := listed.get(each.model)) and each.stable not in names
        }

    def _has_reached_volume(self, split: TrafficSplit) -> bool:
        """Return whether the upgrade that added the stable revision must have reached the volume by now."""
        was_listed = (
            self._listed_at.get((split.model, split.stable), 0) > split.changed_at - MOUNT_DELAY_SECONDS
        )
        return was_listed or split.changed_at < max(self._started_at, time.time() - MOUNT_DELAY_SECONDS)


def _parse(text: str) -> dict[str, list[str]]:
    try:
        return _REVISIONS.validate_json(text)
    except ValidationError:
        return {}
