"""Measures the throughput, latency and memory of a running server, alone and against other servers."""
