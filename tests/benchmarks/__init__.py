"""Checks that the benchmarks run, and that what they measure with is right. No test asserts a speed."""
