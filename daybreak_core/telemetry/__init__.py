"""Holds the metrics, traces and logs that every service shares.

`metrics` turns a service's status into Prometheus metric families, which `metrics_server` serves on
`--metrics-port`. `tracing` sets up OpenTelemetry, with the exporter that `otel_variables` chooses, and
`parent_span` carries a trace to a worker. `logs` formats log records and adds the current trace id to them.
"""
