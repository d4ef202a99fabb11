"""Converts a service's `StatusResponse` into Prometheus metrics, so both report the same numbers.

Services send each other that status, so a gateway can also expose other services' metrics. A metric that
vLLM also has means the same here, apart from its prefix.
"""

import resource
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from daybreak.v1.admin_pb2 import Durations, StatusResponse

PREFIX = "daybreak"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The upper bounds of every histogram's buckets, in seconds. `Durations` messages carry only the counts, so
# changing the bounds changes the protocol between services.
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)

# The name and help text of the metrics that both workers and gateways have.
RUNNING = "num_requests_running", "Requests that this service is working on."
WAITING = "num_requests_waiting", "Requests in this service's own queue."
PREEMPTIONS = "num_preemptions", "Requests preempted back into this service's queue."
QUEUE_TIME = "request_queue_time_seconds", "Time spent in this service's own queue."

# Each metric's name and help text, by its field in `StatusResponse`.
_GAUGES = {
    "running": RUNNING,
    "waiting": WAITING,
    "kv_cache_usage": ("kv_cache_usage_perc", "The share of the KV pool that is held. 1 is all."),
    "kv_blocks_held": ("kv_blocks_held", "Blocks held by requests or leases."),
    "kv_entries": ("kv_tier_entries", "Blocks and state checkpoints in the lower tiers."),
    "kv_saves_pending": ("kv_saves_pending", "Sequences still to be copied to lower tiers."),
    "memory_bytes": ("memory_bytes", "The resident memory of the service's process."),
    "peak_memory_bytes": ("peak_memory_bytes", "The peak resident memory of the largest process."),
    "peak_device_bytes": ("peak_device_memory_bytes", "The peak memory reserved on one GPU or NPU."),
    "can_serve": ("ready", "1 if the service can take requests."),
    "redis_away": ("redis_away", "1 while the service cannot reach Redis."),
}
_COUNTERS = {
    "preemptions": PREEMPTIONS,
    "prefilled_tokens": ("prefilled_tokens", "Prompt positions computed here."),
    "cached_tokens": ("cached_tokens", "Prompt positions that this worker did not have to compute."),
    "decoded_tokens": ("decoded_tokens", "Reply tokens computed here."),
    "guessed_tokens": ("spec_decode_num_draft_tokens", "Draft tokens that were proposed."),
    "confirmed_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted."),
    "kv_bytes_sent": ("kv_sent_bytes", "KV cache bytes sent to other services."),
    "kv_bytes_received": ("kv_received_bytes", "KV cache bytes received from other services."),
    "kv_slowed_fetches": ("kv_slowed_fetches", "KV fetches slowed over 10% by a lack of free cores."),
    "communication_seconds": ("communication_wait_seconds", "A rank's wait for the others, on average."),
    "busy_seconds": ("device_busy_seconds", "Time spent running the model. Its rate is the utilization."),
    "cpu_seconds": ("cpu_seconds", "The CPU time of the service's process."),
}


def duration_histogram() -> Histogram:
    """Create a Prometheus histogram for durations in seconds.

    It is in no registry, because its owner reports it in a status message, through `to_durations`.
    """
    return Histogram("durations", "", registry=None, buckets=BUCKETS)


def to_durations(histogram: Histogram) -> Durations:
    """Convert a Prometheus histogram to a `Durations` proto: the count in each bucket, and the sum."""
    [family] = histogram.collect()
    cumulative = [int(sample.value) for sample in family.samples if sample.name.endswith("_bucket")]
    total = next(sample.value for sample in family.samples if sample.name.endswith("_sum"))
    return Durations(counts=[high - low for low, high in pairwise([0, *cumulative])], seconds=total)


def peak_memory_bytes() -> int:
    """Return the peak resident memory of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def with_labels(families: Iterable[Metric], labels: dict[str, str]) -> Iterator[Metric]:
    """Add `labels` in place to every sample of these Prometheus metrics, and yield the metrics.

    A label that a sample already has keeps its value.
    """
    for family in families:
        family.samples = [sample._replace(labels=labels | sample.labels) for sample in family.samples]
        yield family


def series_of(status: StatusResponse, own: Iterable[Metric] = ()) -> Iterator[Metric]:
    """Convert one service's status into Prometheus metrics, and yield those and then the metrics in `own`.

    `own` holds further metrics that the service has collected itself. Every sample, including those in `own`,
    is labelled in place with the service's role and id, and for a worker also with its model and revision.
    """
    labels = {"role": status.role, "member": status.id}
    if status.revision:
        labels |= {"model_name": status.model, "revision": status.revision}
    return with_labels([*_status_families(status), *own], labels)


def registry_of(families: Iterable[Metric]) -> CollectorRegistry:
    """Return a Prometheus registry that serves these already collected metrics, for one scrape.

    Metrics of the same name are merged in place into the first of them, and metrics with no samples are left
    out.
    """
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_MergedFamilies(families))
    return registry


def exposition(families: Iterable[Metric]) -> bytes:
    """Render these metrics in Prometheus's text format."""
    return generate_latest(registry_of(families))


class _MergedFamilies(Collector):
    """Merges Prometheus metrics that have the same name, since a scrape may list each name only once.

    Such metrics come from different services or model revisions.
    """

    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            if (first := self._by_name.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return [family for family in self._by_name.values() if family.samples]


def _status_families(status: StatusResponse) -> Iterator[Metric]:
    fields = {field.name: value for field, value in status.ListFields()}
    fields.setdefault("can_serve", False)  # It is unset for a member that is starting or does not answer.
    if "busy_seconds" in fields:  # Every service that runs a model has these two, on any hardware.
        fields = {"communication_seconds": 0, "peak_device_bytes": 0} | fields
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for field, (name, help) in table.items():
            if field in fields:
                yield kind(f"{PREFIX}_{name}", help, float(fields[field]))

    info = GaugeMetricFamily(f"{PREFIX}_service_info", "Always 1.", labels=("state", "device", "backend"))
    info.add_metric((status.state, status.device, status.backend), 1)
    yield info

    def by_tier(field: str, *tiers: str) -> dict[str, float]:
        return {tier: fields[field.format(tier)] for tier in tiers if field.format(tier) in fields}

    details = status.details
    yield _family(
        CounterMetricFamily,
        ("kv_hits", "Blocks and state checkpoints found for requests."),
        "tier",
        by_tier("kv_hits_{}", "pages", "peers", "store", "memory", "disk"),
    )
    yield _family(
        GaugeMetricFamily,
        ("kv_tier_bytes", "Bytes held in a lower tier."),
        "tier",
        by_tier("kv_{}_bytes", "memory", "disk"),
    )
    yield _family(
        CounterMetricFamily,
        ("expert_tokens", "Tokens routed to the experts of this number."),
        "expert",
        {str(expert): count for expert, count in enumerate(details.expert_tokens)},
    )
    yield _family(
        GaugeMetricFamily,
        ("expert_imbalance_ratio", "The busiest expert's tokens over the mean."),
        "layer",
        {str(layer): ratio for layer, ratio in sorted(details.expert_imbalance.items())},
    )
    if details.queue_time.counts:
        name, help = QUEUE_TIME
        yield HistogramMetricFamily(f"{PREFIX}_{name}", help, *_buckets_and_sum(details.queue_time))
    waits = HistogramMetricFamily(
        f"{PREFIX}_transfer_wait_seconds", "Time that a request waited for a transfer.", labels=["kind"]
    )
    for transfer, durations in sorted(details.transfer_wait.items()):
        waits.add_metric([transfer], *_buckets_and_sum(durations))
    yield waits


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name_and_help: tuple[str, str],
    label: str,
    values: Mapping[str, float],
) -> Metric:
    """Build a Prometheus counter or gauge with one label. `values` maps label values to sample values."""
    name, help = name_and_help
    family = kind(f"{PREFIX}_{name}", help, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _buckets_and_sum(durations: Durations) -> tuple[list[tuple[str, float]], float]:
    """Convert a `Durations` proto to Prometheus's (upper bound, cumulative count) pairs, and the sum."""
    bounds = map(floatToGoString, (*BUCKETS, "inf"))
    return list(zip(bounds, accumulate(durations.counts), strict=True)), durations.seconds
