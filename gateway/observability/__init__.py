"""Holds what the gateway records about requests: Prometheus `metrics`, and OpenTelemetry `spans`.

Both build on `daybreak_core.telemetry`, which every service shares.
"""
