"""Records what the gateway does.

`metrics` declares the Prometheus metrics, out of the classes in `instruments`, and `latencies` feeds them for
each request. `spans` records a request's trace, as objects from `recorded_span`.
"""
