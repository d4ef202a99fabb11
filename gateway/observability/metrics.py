"""Declares the gateway's Prometheus metrics about requests.

/metrics exposes them together with the metrics that `daybreak_core.telemetry.metrics` derives from the
gateway's status. A metric with the same name as one of vLLM's, apart from the prefix, has the same meaning.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakValueDictionary

from prometheus_client import CollectorRegistry, Gauge, Metric

from daybreak_core.telemetry.metrics import (
    PREEMPTIONS,
    PREFIX,
    QUEUE_TIME,
    RUNNING,
    WAITING,
    with_labels,
)
from gateway.errors import OverloadedError, ServingError
from gateway.observability.instruments import Counter, Histogram

# These label values are exposed at 0 from the start, so that `rate()` sees their first increase. A failure
# with another code gets its series when it first happens.
FINISH_REASONS = ("stop", "length", "tool_calls")
ROUTES = ("split", "local")
FAILOVER_REASONS = ("worker_lost", "step_failed", "embeddings_lost", "turned_away", "revision_failed")
FAILURE_REASONS = ("internal", "no_worker", "too_many_failures", "deadline_exceeded")
REJECTION_REASONS = ("overloaded", "rate_limit_exceeded")
# The gauges that are 0 or 1. Those of a gateway's API servers are not added up, unlike the other gauges.
FLAGS = (f"{PREFIX}_api_keys_file_broken", f"{PREFIX}_promotion_save_failing")


class RevisionMetrics:
    """Holds the Prometheus metrics of the requests to one revision (deployed version) of one model.

    Each revision has its own registry, so that its series disappear when the revision is removed.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, self.registry)
        gauge = partial(Gauge, namespace=PREFIX, registry=self.registry)
        histogram = partial(Histogram, self.registry)

        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "Time from arrival to a choice's first token."
        )
        self.inter_token_latency = histogram("inter_token_latency_seconds", "Time between a choice's deltas.")
        self.e2e_latency = histogram("e2e_request_latency_seconds", "Time from arrival to a choice's end.")
        self.queue_time = histogram(*QUEUE_TIME)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests.").labels()
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.").labels()
        self.generated_tokens = counter("generation_tokens", "Generated tokens.").labels()
        self.finished = counter("request_success", "Choices that were completed.", ["finished_reason"])
        self.routes = counter("routes", "Attempts, by whether a prefill worker ran the prompt.", ["route"])
        self.migrations = counter("migrations", "Replies moved off a draining worker.").labels()
        self.resumptions = counter("resumptions", "Streams that were resumed here.").labels()
        self.preemptions = counter(*PREEMPTIONS).labels()
        self._failures = counter("request_failure", "Valid requests that failed.", ["reason"])
        self._failovers = counter("failovers", "Attempts that were retried.", ["reason"])
        self._retries = counter("retries", "Failovers, whatever their reason.").labels()
        self._open = gauge(*RUNNING), gauge("num_requests_in_flight", "Requests being answered.")
        self._waiting = gauge(*WAITING)
        for metric, label_values in (
            (self.finished, FINISH_REASONS),
            (self.routes, ROUTES),
            (self._failures, FAILURE_REASONS),
            (self._failovers, FAILOVER_REASONS),
        ):
            for value in label_values:
                metric.labels(value)

    def watch(self, *, open_requests: Callable[[], int], waiting: Callable[[], int]) -> None:
        """Make each Prometheus scrape read the request gauges from the given functions.

        `open_requests` supplies both `num_requests_running` and `num_requests_in_flight`. `waiting` supplies
        `num_requests_waiting`.
        """
        for gauge in self._open:
            gauge.set_function(open_requests)
        self._waiting.set_function(waiting)

    def record_failover(self, reason: str) -> None:
        self._failovers.labels(reason).inc()
        self._retries.inc()

    def record_failure(self, error: Exception) -> None:
        """Count a failed request by its error code, or as "internal" if the error has none."""
        self._failures.labels((isinstance(error, ServingError) and error.code) or "internal").inc()


class GatewayMetrics:
    """Holds the gateway-wide Prometheus metrics and those of each model revision, and collects them all."""

    def __init__(self, own_model: str) -> None:
        self._own_model, self._registry = own_model, CollectorRegistry()
        counter = partial(Counter, self._registry)
        gauge = partial(Gauge, namespace=PREFIX, registry=self._registry)

        self._rejections = counter(
            "refusals", "Requests rejected with a retry hint.", ["model_name", "reason"]
        )
        for reason in REJECTION_REASONS:
            self._rejections.labels(own_model, reason)
        self.key_file_broken = gauge("api_keys_file_broken", "1 while --api-keys-file cannot be used.")
        self.promotion_save_failing = gauge(
            "promotion_save_failing", "1 while a copy of the stable revisions cannot be saved."
        )
        self._revisions = WeakValueDictionary[tuple[str, str], RevisionMetrics]()
        # Keeps the metrics of revisions that could not be opened alive, so that a scrape sees them.
        self._unserved = deque[RevisionMetrics](maxlen=16)

    def for_revision(self, model_name: str, revision: str) -> RevisionMetrics:
        """Return the Prometheus metrics of one model revision, creating them if needed.

        This class keeps only a weak reference, so the metrics leave /metrics once no caller holds them.
        """
        return self._revisions.setdefault((model_name, revision), RevisionMetrics())

    def record_rejection(self, error: OverloadedError) -> None:
        """Count a request that was rejected because of overload or a rate limit.

        If the request's model is not known yet, the count is labelled with the gateway's default model.
        """
        self._rejections.labels(error.model_name or self._own_model, str(error.code)).inc()

    def record_unserved(self, model_name: str, revision: str, error: ServingError) -> None:
        """Count a request that failed because its model revision has no worker or could not be loaded."""
        self._unserved.append(metrics := self.for_revision(model_name, revision))
        metrics.record_failure(error)

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        for (model_name, revision), metrics in list(self._revisions.items()):
            yield from with_labels(
                metrics.registry.collect(), {"model_name": model_name, "revision": revision}
            )
