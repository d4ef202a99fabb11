"""Starts meshes for tests and benchmarks, and sends them traffic.

`processes` runs the `daybreak` command, and `in_process` runs services within the test's own process.
`cluster` injects faults, through `proxy` and `faulty_service`. `hosts` and `edge` place services in network
namespaces. `traffic` and `rollouts` generate load.
"""
