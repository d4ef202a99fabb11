"""Prometheus series from a service's status, so that they and `daybreak status` cannot disagree.

After the prefix, a name that vLLM also has means what it means there.
"""

import resource
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from daybreak.v1.admin_pb2 import Durations, StatusResponse

PREFIX = "daybreak"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The bounds of every histogram's buckets. To change them is to change the protocol.
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)

# These mean the same on a gateway, which counts them itself.
RUNNING = "num_requests_running", "Requests that this service is working on."
WAITING = "num_requests_waiting", "Requests in this service's own queue."
PREEMPTIONS = "num_preemptions", "Requests sent back to this service's queue."
QUEUE_TIME = "request_queue_time_seconds", "The wait in this service's own queue."

# By the field of the status: a name, and what it means.
_GAUGES = {
    "running": RUNNING,
    "waiting": WAITING,
    "kv_cache_usage": ("kv_cache_usage_perc", "The share of the KV pool that is held. 1 is all."),
    "kv_blocks_held": ("kv_blocks_held", "Blocks held by requests or leases."),
    "kv_entries": ("kv_tier_entries", "Blocks and snapshots in the lower tiers."),
    "kv_saves_pending": ("kv_saves_pending", "Sequences still to be copied to lower tiers."),
    "memory_bytes": ("memory_bytes", "The resident memory of the service's process."),
    "peak_memory_bytes": ("peak_memory_bytes", "The most resident memory that its largest process has had."),
    "peak_device_bytes": ("peak_device_memory_bytes", "The most that it has reserved on one GPU or NPU."),
    "can_serve": ("ready", "1 if the service can take requests."),
    "redis_away": ("redis_away", "1 while the service cannot reach Redis."),
}
_COUNTERS = {
    "preemptions": PREEMPTIONS,
    "prefilled_tokens": ("prefilled_tokens", "Prompt positions computed here."),
    "cached_tokens": ("cached_tokens", "Prompt positions that this worker did not have to compute."),
    "decoded_tokens": ("decoded_tokens", "Reply tokens computed here."),
    "guessed_tokens": ("spec_decode_num_draft_tokens", "Tokens that speculation guessed."),
    "confirmed_tokens": ("spec_decode_num_accepted_tokens", "Guessed tokens that were right."),
    "kv_bytes_sent": ("kv_sent_bytes", "State sent to other services."),
    "kv_bytes_received": ("kv_received_bytes", "State received from other services."),
    "communication_seconds": ("communication_wait_seconds", "A rank's wait for the others, on average."),
    "busy_seconds": ("device_busy_seconds", "Time spent running the model. Its rate is the utilization."),
    "cpu_seconds": ("cpu_seconds", "The CPU time of the service's process."),
}

Labels = dict[str, str]


def observe(durations: Durations, seconds: float) -> None:
    durations.counts[bisect_left(SECONDS, seconds)] += 1
    durations.seconds += seconds


def no_durations() -> Durations:
    return Durations(counts=[0] * (len(SECONDS) + 1))


def peak_memory_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def labelled(families: Iterable[Metric], labels: Labels) -> Iterator[Metric]:
    for family in families:
        family.samples = [sample._replace(labels=labels | sample.labels) for sample in family.samples]
        yield family


def series_of(status: StatusResponse, own: Iterable[Metric] = ()) -> Iterator[Metric]:
    """A counter that does not apply to the role has none. `own` are those that it keeps by itself."""
    labels = {"role": status.role, "member": status.id}
    if status.revision:
        labels |= {"model_name": status.model, "revision": status.revision}
    return labelled([*_families(status), *own], labels)


def exposition(families: Iterable[Metric]) -> bytes:
    """The text that Prometheus scrapes."""
    registry = CollectorRegistry()
    registry.register(_Merged(families))
    return generate_latest(registry)


class _Merged(Collector):
    """The format wants each name once, however many members or revisions have it."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            if (first := self._by_name.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return [family for family in self._by_name.values() if family.samples]


def _families(status: StatusResponse) -> Iterator[Metric]:
    given = {field.name: value for field, value in status.ListFields()}
    given.setdefault("can_serve", False)  # Of a member that starts, or does not answer.
    if "busy_seconds" in given:  # It runs a model, so a dashboard finds these on any hardware.
        given = {"communication_seconds": 0, "peak_device_bytes": 0} | given
    for kind, table in (("gauge", _GAUGES), ("counter", _COUNTERS)):
        for field, (name, meaning) in table.items():
            if field in given:
                yield _family(kind, name, meaning, [({}, given[field])])

    def by_tier(field: str, *tiers: str) -> list[tuple[Labels, float]]:
        return [({"tier": tier}, given[field.format(tier)]) for tier in tiers if field.format(tier) in given]

    facts = {"state": status.state, "device": status.device, "backend": status.backend}
    yield _family("gauge", "service_info", "Always 1.", [(facts, 1)])
    hits = by_tier("kv_hits_{}", "pages", "peers", "store", "memory", "disk")
    yield _family("counter", "kv_hits", "Blocks and snapshots found for requests.", hits)
    yield _family(
        "gauge", "kv_tier_bytes", "What a lower tier holds.", by_tier("kv_{}_bytes", "memory", "disk")
    )

    details = status.details
    tokens = [({"expert": str(expert)}, count) for expert, count in enumerate(details.expert_tokens)]
    yield _family("counter", "expert_tokens", "Tokens routed to the experts of this number.", tokens)
    ratios = [({"layer": str(layer)}, ratio) for layer, ratio in sorted(details.expert_imbalance.items())]
    yield _family("gauge", "expert_imbalance_ratio", "The busiest expert's tokens over the mean.", ratios)
    yield _histogram(*QUEUE_TIME, [({}, details.queue_time)] if details.queue_time.counts else [])
    waits = [({"kind": kind}, durations) for kind, durations in sorted(details.transfer_wait.items())]
    yield _histogram("transfer_wait_seconds", "How long a request stood still for a transfer.", waits)


def _family(kind: str, name: str, meaning: str, values: Iterable[tuple[Labels, float]]) -> Metric:
    family = Metric(f"{PREFIX}_{name}", meaning, kind)
    for labels, value in values:
        family.add_sample(family.name + ("_total" if kind == "counter" else ""), labels, float(value))
    return family


def _histogram(name: str, meaning: str, values: Iterable[tuple[Labels, Durations]]) -> Metric:
    family = Metric(f"{PREFIX}_{name}", meaning, "histogram")
    for labels, durations in values:
        for bound, count in zip((*SECONDS, "inf"), accumulate(durations.counts), strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": floatToGoString(bound)}, count)
        family.add_sample(f"{family.name}_count", labels, sum(durations.counts))
        family.add_sample(f"{family.name}_sum", labels, durations.seconds)
    return family
