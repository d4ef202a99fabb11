"""The REST port's /metrics, where some names had their series before there were roles and revisions."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric

from daybreak_core.settings import DEFAULT_REVISION
from daybreak_core.telemetry.metrics import PREFIX

# Programs count on these being the gateway's alone, and on their labels. A new name does not go here.
_RELEASED = frozenset(
    f"{PREFIX}_{name}"
    for name in (
        "time_to_first_token_seconds", "inter_token_latency_seconds", "e2e_request_latency_seconds",
        "prompt_tokens", "generation_tokens", "prefix_cache_hits", "request_success", "retries", "migrations",
        "num_preemptions", "refusals", "routes", "num_requests_in_flight", "num_requests_waiting",
    )
)  # fmt: skip


def as_released(families: Iterable[Metric]) -> Iterator[Metric]:
    """Each family is one service's. No name keeps the default revision, so that queries can join them."""
    for family in families:
        name, dropped = family.name, {("revision", DEFAULT_REVISION)}
        if name in _RELEASED and family.samples:
            labels = family.samples[0].labels
            if labels["role"] == "gateway":
                dropped |= {("role", "gateway"), ("member", labels["member"])}
            else:
                name = name.replace(PREFIX, f"{PREFIX}_worker", 1)
        shown = Metric(name, family.documentation, family.type)
        for sample in family.samples:
            kept = dict(sample.labels.items() - dropped)
            shown.add_sample(name + sample.name.removeprefix(family.name), kept, sample.value)
        yield shown
