"""Implements Prometheus counters and histograms that are cheap enough to update for every token.

prometheus_client's own classes take a lock for each value that they change, and scan the buckets in Python.
The gateway updates and collects its metrics on the event loop alone, so these classes need no lock. They give
the same samples.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from daybreak_core.telemetry.metrics import BUCKETS, PREFIX


class Count:
    """Holds the value of one series of a counter."""

    __slots__ = ("created", "value")

    def __init__(self) -> None:
        self.value, self.created = 0, time.time()

    def inc(self, amount: int = 1) -> None:
        self.value += amount


class Counter(Collector):
    """Implements a Prometheus counter, with one series for each combination of label values."""

    def __init__(
        self, registry: CollectorRegistry, name: str, description: str, labels: Sequence[str] = ()
    ) -> None:
        self._name, self._description, self._labels = f"{PREFIX}_{name}", description, labels
        self._series: dict[tuple[str, ...], Count] = {}
        registry.register(self)

    def labels(self, *values: str) -> Count:
        """Return the series with these label values, starting it at 0 if it is new."""
        if values not in self._series:
            self._series[values] = Count()
        return self._series[values]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._description, labels=self._labels)
        for values, count in self._series.items():
            family.add_metric(values, count.value, count.created)
        yield family


class Histogram(Collector):
    """Implements a Prometheus histogram of durations in seconds, with no labels."""

    def __init__(self, registry: CollectorRegistry, name: str, description: str) -> None:
        self._name, self._description = f"{PREFIX}_{name}", description
        self._counts = [0] * (len(BUCKETS) + 1)  # Not cumulative. The last bucket has no upper bound.
        self._sum, self._created = 0.0, time.time()
        registry.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(BUCKETS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = map(floatToGoString, (*BUCKETS, "inf"))
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family = HistogramMetricFamily(self._name, self._description, buckets, self._sum)
        family.add_sample(f"{self._name}_created", {}, self._created)
        yield family
