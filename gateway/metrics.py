"""The gateway's Prometheus metrics. After the prefix, a name means what it means in vLLM."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], "daybreak", registry=self.registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["model_name"], "daybreak", registry=self.registry).labels(model_name)

        def seconds(name: str, meaning: str) -> Histogram:
            family = Histogram(
                name, meaning, ["model_name"], "daybreak", registry=self.registry, buckets=SECONDS
            )
            return family.labels(model_name)

        self.first_token = seconds("time_to_first_token_seconds", "From arrival to a choice's first token.")
        self.token_gap = seconds("inter_token_latency_seconds", "Between a choice's deltas.")
        self.latency = seconds("e2e_request_latency_seconds", "From arrival to a choice's end.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests.").labels(model_name)
        self.cached_tokens = counter("prefix_cache_hits", "Prompt tokens found cached.").labels(model_name)
        self.generated_tokens = counter("generation_tokens", "Tokens of replies.").labels(model_name)
        self.retries = counter("retries", "Attempts made again after a worker failed.").labels(model_name)
        finished = counter("request_success", "Choices that were completed.", "finished_reason")
        self.finished = {
            reason: finished.labels(model_name, reason) for reason in ("stop", "length", "tool_calls")
        }
        self.migrations = counter("migrations", "Replies moved off a worker that drains.").labels(model_name)
        self.preemptions = counter("num_preemptions", "Choices sent back to the queue.").labels(model_name)
        refusals = counter("refusals", "Requests refused with a retry hint.", "reason")
        self.refusals = {
            code: refusals.labels(model_name, code) for code in ("overloaded", "rate_limit_exceeded")
        }
        routes = counter("routes", "Attempts, by who computed the prompt.", "route")
        self.routes = {route: routes.labels(model_name, route) for route in ("split", "local")}
        self.in_flight = gauge("num_requests_in_flight", "Requests being answered.")
        self.waiting = gauge("num_requests_waiting", "Choices in this gateway's queue.")
