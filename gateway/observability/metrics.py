"""What the gateway counts of its requests. After the prefix, a name means what it means in vLLM."""

from collections import deque
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from daybreak_core.telemetry.metrics import (
    PREEMPTIONS,
    PREFIX,
    QUEUE_TIME,
    RUNNING,
    SECONDS,
    WAITING,
    labelled,
)
from gateway.errors import OverloadedError, ServingError

# A series that begins at 0 shows its first increase. Failures of other codes begin when they come.
FAILOVER_REASONS = ("worker_lost", "step_failed", "embeddings_lost", "turned_away", "revision_failed")
FAILURE_REASONS = ("internal", "no_worker", "too_many_failures", "deadline_exceeded")
REFUSAL_REASONS = ("overloaded", "rate_limit_exceeded")


class _Group:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, PREFIX, registry=self.registry)

    def _counters(self, name: str, meaning: str, label: str, *values: str) -> Counter:
        counter = self._counter(name, meaning, label)
        for value in values:
            counter.labels(value)
        return counter

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, (), PREFIX, registry=self.registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, (), PREFIX, registry=self.registry, buckets=SECONDS)


class RevisionMetrics(_Group):
    """Of the requests to one revision of one model."""

    def __init__(self) -> None:
        super().__init__()
        counter, counters, seconds = self._counter, self._counters, self._seconds
        self.first_token = seconds("time_to_first_token_seconds", "From arrival to a choice's first token.")
        self.token_gap = seconds("inter_token_latency_seconds", "Between a choice's deltas.")
        self.latency = seconds("e2e_request_latency_seconds", "From arrival to a choice's end.")
        self.queue_time = seconds(*QUEUE_TIME)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests.")
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens found cached.")
        self.generated_tokens = counter("generation_tokens", "Tokens of replies.")
        self.finished = counters(
            "request_success",
            "Choices that were completed.",
            "finished_reason",
            "stop",
            "length",
            "tool_calls",
        )
        self.routes = counters("routes", "Attempts, by who computed the prompt.", "route", "split", "local")
        self.migrations = counter("migrations", "Replies moved off a worker that drains.")
        self.resumptions = counter("resumptions", "Streams that were resumed here.")
        self.preemptions = counter(*PREEMPTIONS)
        self._failures = counters(
            "request_failure", "Sound requests that failed.", "reason", *FAILURE_REASONS
        )
        self._failovers = counters("failovers", "Attempts made again.", "reason", *FAILOVER_REASONS)
        self._retries = counter("retries", "Failovers, whatever their reason.")
        self._open = self._gauge(*RUNNING), self._gauge("num_requests_in_flight", "Requests being answered.")
        self._waiting = self._gauge(*WAITING)

    def watch(self, *, open_requests: Callable[[], int], waiting: Callable[[], int]) -> None:
        for gauge in self._open:
            gauge.set_function(open_requests)
        self._waiting.set_function(waiting)

    def note_failover(self, reason: str) -> None:
        self._failovers.labels(reason).inc()
        self._retries.inc()

    def note_failure(self, error: Exception) -> None:
        self._failures.labels((isinstance(error, ServingError) and error.code) or "internal").inc()


class Metrics(_Group):
    def __init__(self, own_model: str) -> None:
        super().__init__()
        self._own_model = own_model
        self._refusals = self._counter("refusals", "Answers with a retry hint.", "model_name", "reason")
        for reason in REFUSAL_REASONS:
            self._refusals.labels(own_model, reason)
        self.key_file_broken = self._gauge("api_keys_file_broken", "1 while --api-keys-file cannot be used.")
        self.promotion_save_failing = self._gauge(
            "promotion_save_failing", "1 while a copy of the stable revisions cannot be saved."
        )
        self._revisions = WeakValueDictionary[tuple[str, str], RevisionMetrics]()
        self._unserved = deque[RevisionMetrics](maxlen=16)  # So that they last until a scrape.

    def of(self, model_name: str, revision: str) -> RevisionMetrics:
        """Its series last as long as anything holds it."""
        return self._revisions.setdefault((model_name, revision), RevisionMetrics())

    def note_refusal(self, error: OverloadedError) -> None:
        """One that comes before the request is read counts for the gateway's own model."""
        self._refusals.labels(error.model_name or self._own_model, error.code).inc()

    def note_unserved(self, model_name: str, revision: str, error: ServingError) -> None:
        """A request has failed since its revision could not be opened."""
        self._unserved.append(metrics := self.of(model_name, revision))
        metrics.note_failure(error)

    def collect(self) -> Iterator[Metric]:
        yield from self.registry.collect()
        for (model_name, revision), metrics in list(self._revisions.items()):
            yield from labelled(metrics.registry.collect(), {"model_name": model_name, "revision": revision})
