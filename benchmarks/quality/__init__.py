"""Measures the accuracy that quantization costs, and how well `daybreak verify` locates faults."""
