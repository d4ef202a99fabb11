"""Triton kernels, each followed by the function that launches it.

A launch depends on shapes alone, so that it can be captured in a graph. Offsets are int64, and no
kernel uses atomics, so a step repeats exactly. Upper-case parameters are compiled in.
"""
