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
    """Reads which model revisions the Helm chart deploys, to detect that a stable revision was removed.

    The mounted ConfigMap can lag behind the Kubernetes API server, so a revision that is missing from the
    mounted copy may be newly added, and not removed.
    """

    def __init__(self, config_map: ConfigMap) -> None:
        self.config_map = config_map
        self._started_at = time.time()
        # When each model's revision was last seen in the mounted list.
        self._listed_at: dict[tuple[str, str], float] = {}
        self._last_listed: set[tuple[str, str]] = set()

    def mounted(self) -> dict[str, list[str]]:
        """Return the revision names of each model, from the ConfigMap as mounted in the pod.

        The result is {} if the list is missing or invalid.
        """
        return _parse(self.config_map.read(KEY))

    async def fetch(self) -> dict[str, list[str]]:
        """Return the revision names of each model from the Kubernetes API server, or {} if it gives none."""
        return _parse(await self.config_map.fetch(KEY))

    def newly_removed(self) -> set[tuple[str, str]]:
        """Return each (model, revision) that has left the mounted ConfigMap since the last call.

        The call also records when each revision was last listed, which `replacements` depends on.
        """
        before = self._last_listed
        self._last_listed = {(model, name) for model, names in self.mounted().items() for name in names}
        self._listed_at |= dict.fromkeys(self._last_listed, time.time())
        return before - self._last_listed

    async def replacements(self, splits: set[TrafficSplit]) -> dict[TrafficSplit, list[str]]:
        """Find the traffic splits whose stable revision the Helm chart has stopped deploying.

        The result maps each of them to the revisions that the chart does deploy for the same model. A model
        that the chart does not list at all has nothing to move to, and is left out.

        The chart's list is fetched from the Kubernetes API server. If that fails, the mounted copy is used,
        and splits that changed too recently for that copy to show are left out.
        """
        if not (listed := await self.fetch()):
            listed, splits = self.mounted(), set(filter(self._has_reached_volume, splits))
        return {
            each: names for each in splits if (names := listed.get(each.model)) and each.stable not in names
        }

    def _has_reached_volume(self, split: TrafficSplit) -> bool:
        """Return whether the mounted ConfigMap is recent enough to tell if `split.stable` is still deployed.

        The mounted copy lags, so it may not list yet a revision that has only just become stable.
        """
        was_listed = (
            self._listed_at.get((split.model, split.stable), 0) > split.changed_at - MOUNT_DELAY_SECONDS
        )
        return was_listed or split.changed_at < max(self._started_at, time.time() - MOUNT_DELAY_SECONDS)


def _parse(text: str) -> dict[str, list[str]]:
    try:
        return _REVISIONS.validate_json(text)
    except ValidationError:
        return {}
