"""Measures one request's token latencies, for Prometheus, tracing and the statistics of canary rollouts."""

import time

from gateway.observability.metrics import RevisionMetrics
from gateway.observability.spans import RequestTrace
from gateway.streaming.output_processor import Delta


class RequestLatencies:
    """Records time to first token, inter-token latency and total time for each of a request's `n` outputs."""

    __slots__ = ("_arrival", "_first_token_at", "_has_any_delta", "_last_delta_at", "_trace")

    def __init__(self, arrival: float, num_choices: int, trace: RequestTrace) -> None:
        self._arrival, self._trace = arrival, trace
        self._last_delta_at = [arrival] * num_choices
        self._first_token_at: float | None = None  # Of choice 0.
        self._has_any_delta = False

    def record(self, delta: Delta, metrics: RevisionMetrics) -> None:
        """Update the latency histograms and token counters for output that has just arrived from a worker.

        `metrics` are the Prometheus metrics of the model revision that generated `delta`. The request's first
        delta also records the time to first chunk in its trace.
        """
        now, index = time.monotonic(), delta.index
        histogram = metrics.inter_token_latency if delta.offset else metrics.time_to_first_token
        histogram.observe(now - self._last_delta_at[index])
        self._last_delta_at[index] = now
        if not (delta.offset or index):
            self._first_token_at = now
        if not self._has_any_delta:
            self._has_any_delta = True
            self._trace.record_first_chunk(now - self._arrival)
        metrics.generated_tokens.value += len(delta.token_ids)
        if delta.finish_reason:
            metrics.e2e_latency.observe(now - self._arrival)
            metrics.finished.labels(delta.finish_reason).inc()

    def of_first_choice(self, num_tokens: int) -> tuple[float | None, float | None]:
        """Return the time to first token and mean inter-token latency of the request's output 0, in seconds.

        `num_tokens` is the number of tokens in that output. A value is None if too few tokens have arrived to
        measure it.
        """
        if (first := self._first_token_at) is None:
            return None, None
        gaps = num_tokens - 1
        return first - self._arrival, (self._last_delta_at[0] - first) / gaps if gaps > 0 else None
