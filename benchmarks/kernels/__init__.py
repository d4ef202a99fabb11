"""Holds the microbenchmarks that compare kernels with the hardware's measured peak rates.

`cpu` times the cases in `cpu_cases` against the peaks from limits.cpp. `gpu` does the same for Triton.
"""
