"""Implements the backend for NVIDIA GPUs with Triton kernels.

`device` finds the GPU and opens the backend. `backend` maps each operator to its launcher in `kernels`.
`weights` packs matrices for the matmul kernel, and `graphs` captures decode steps as CUDA graphs.
"""
