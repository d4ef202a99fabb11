"""Merges the console's data on the requests of several API servers, in their coordinator."""

import itertools
import time
from collections.abc import Hashable, Iterable

from daybreak_core.chat.messages import Json
from gateway.api_servers.messages import Activity
from gateway.console.history import ChartHistory
from gateway.console.timelines import MAX_RECENT, is_troubled


class MergedActivity:
    """Keeps the whole gateway's counts, timelines and charts, from each API server's reports of its own.

    The charts and the ended requests outlast the process that reported them.
    """

    def __init__(self) -> None:
        self._history = ChartHistory(time.monotonic())
        self._latest: dict[Hashable, Activity] = {}
        # A number for each live process, which makes the ids of its timelines unique.
        self._numbers: dict[Hashable, int] = {}
        self._unused_numbers = itertools.count()
        self._of_ended_processes: list[Json] = []

    def update(self, process: Hashable, activity: Activity) -> None:
        """Take in a report from `process`, which is any key that identifies it."""
        if process not in self._numbers:
            self._numbers[process] = next(self._unused_numbers)
        for timeline in activity.requests:
            timeline["id"] = f"{self._numbers[process]}-{timeline['id']}"
        self._latest[process] = activity
        self._history.merge(time.monotonic(), activity.history)

    def remove(self, process: Hashable) -> None:
        """Forget the running requests of a process that has ended."""
        self._numbers.pop(process, None)
        ended = [
            each for each in self._latest.pop(process, Activity()).requests if each["outcome"] != "running"
        ]
        self._of_ended_processes = _most_recent([*self._of_ended_processes, *ended])

    def describe(self) -> Json:
        """Return the fields of `Activity` for the whole gateway, with the history as the console draws it."""
        reports = self._latest.values()
        timelines = itertools.chain(self._of_ended_processes, *(each.requests for each in reports))
        return {
            "running": sum(each.running for each in reports),
            "waiting": sum(each.waiting for each in reports),
            "calls": {worker: calls for each in reports for worker, calls in each.calls.items()},
            "requests": _most_recent(timelines),
            "history": self._history.describe(time.monotonic()),
        }


def _most_recent(timelines: Iterable[Json]) -> list[Json]:
    """Return the timelines that one process would list of these, newest first."""
    running: list[Json] = []
    ended: list[Json] = []
    for timeline in timelines:
        (running if timeline["outcome"] == "running" else ended).append(timeline)
    running.sort(key=lambda each: each["began_at"])
    ended.sort(key=lambda each: each["began_at"] + each["seconds"])
    kinds = running, ended, list(filter(is_troubled, ended))
    listed = {each["id"]: each for kind in kinds for each in kind[-MAX_RECENT:]}
    return sorted(listed.values(), key=lambda each: each["began_at"], reverse=True)
