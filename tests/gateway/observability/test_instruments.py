"""Tests the gateway's counters and histograms against prometheus_client's own."""

import random
import re

import prometheus_client
from prometheus_client import CollectorRegistry, generate_latest

from daybreak_core.telemetry.metrics import BUCKETS, PREFIX
from gateway.observability.instruments import Counter, Histogram


def test_the_exposition_is_that_of_prometheus_client():
    def exposition(registry, plain, labelled, histogram):
        rng = random.Random(0)
        for seconds in (0, *BUCKETS, 1e4, *(10 ** rng.uniform(-4, 3) for _ in range(300))):
            plain.inc(rng.randrange(5))
            labelled.labels(rng.choice("ab"), rng.choice("cd")).inc()
            histogram.observe(seconds)
        return re.sub(r"(?m)^(\w+_created\S*) .*", r"\1", generate_latest(registry).decode())

    ours, theirs = CollectorRegistry(), CollectorRegistry()
    options = {"namespace": PREFIX, "registry": theirs}
    assert exposition(
        ours,
        Counter(ours, "plain", "A.").labels(),
        Counter(ours, "labelled", "B.", ["x", "y"]),
        Histogram(ours, "seconds", "C."),
    ) == exposition(
        theirs,
        prometheus_client.Counter("plain", "A.", **options),
        prometheus_client.Counter("labelled", "B.", ["x", "y"], **options),
        prometheus_client.Histogram("seconds", "C.", buckets=BUCKETS, **options),
    )
