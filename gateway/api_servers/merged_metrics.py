"""Adds up the Prometheus metrics of a gateway's API servers, so that they look like those of one process.

prometheus_client's own multi-process mode is not used, because it takes a lock and writes a mapped file for
every token, and supports neither gauges that are functions nor series that go away with their revision.
"""

from collections.abc import Hashable, Iterator, Sequence

from prometheus_client import Metric

from gateway.api_servers.messages import Family
from gateway.observability.metrics import FLAGS

# A family's name, a sample's name, and its labels.
_Series = tuple[str, str, tuple[tuple[str, str], ...]]


class MergedMetrics:
    """Keeps the gateway's metrics up to date from each API server's reports of its own.

    Counters and histograms grow by the difference from the process's previous report. So they never fall, and
    they keep what a dead process had reported. A gauge is the sum over the live processes, or for a flag the
    maximum.
    """

    def __init__(self) -> None:
        self._descriptions: dict[str, tuple[str, str]] = {}  # Each family's help text and type.
        self._totals: dict[_Series, float] = {}  # Of counters and histograms.
        self._latest: dict[Hashable, dict[_Series, float]] = {}  # Each live process's last report.

    def update(self, process: Hashable, families: Sequence[Family]) -> None:
        """Take in a report of all the metrics of `process`, which is any key that identifies it."""
        before, now = self._latest.get(process, {}), {}
        for family in families:
            self._descriptions[family.name] = family.documentation, family.type
            for name, labels, value in family.samples:
                now[series := (family.name, name, tuple(labels.items()))] = value
                if name == f"{family.name}_created":  # When the series began.
                    self._totals.setdefault(series, value)
                elif family.type != "gauge":
                    previous = before.get(series, 0)
                    # A value falls if its revision was dropped and loaded again, and so counts from 0.
                    growth = value - previous if value >= previous else value
                    self._totals[series] = self._totals.get(series, 0) + growth
        self._latest[process] = now

    def remove(self, process: Hashable) -> None:
        """Leave a process that has ended out of the gauges."""
        self._latest.pop(process, None)

    def collect(self) -> Iterator[Metric]:
        """Yield the gateway's metrics, except those of revisions that no live process reports."""
        gauges: dict[_Series, list[float]] = {}
        revisions = set()
        for report in self._latest.values():
            for series, value in report.items():
                revisions.add(_revision_of(series))
                if series not in self._totals:
                    gauges.setdefault(series, []).append(value)
        values = {series: max(each) if series[0] in FLAGS else sum(each) for series, each in gauges.items()}
        families = {name: Metric(name, *description) for name, description in self._descriptions.items()}
        for series, value in (self._totals | values).items():
            if _revision_of(series) in revisions:
                family, name, labels = series
                families[family].add_sample(name, dict(labels), value)
        yield from families.values()


def _revision_of(series: _Series) -> tuple[str, str] | None:
    labels = dict(series[2])
    return (labels["model_name"], labels["revision"]) if "revision" in labels else None
