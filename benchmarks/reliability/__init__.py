"""Measures how the server behaves under faults, overload, oversize requests, rollouts and long runs."""
