"""Records what the gateway does: Prometheus `metrics`, each request's trace `spans`, and its `latencies`."""
