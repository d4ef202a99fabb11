"""Holds the Triton kernels. In each module, a kernel is followed by the Python function that launches it.

`common` has the shared argument types and helpers. `activations` quantizes the inputs of `matmul`, and
`routing` groups tokens by expert. `state` writes the KV cache that `attention` and `indexer` read.
`delta_rule` is linear attention, and `residuals` has the weighted residual connections. `sampling` and
`logprobs` work on the logits.

A launch depends only on tensor shapes, so it can be captured in a CUDA graph. Offsets are int64. Only
integers are added atomically, so a step is deterministic. Upper-case parameters are compile-time constants.
"""
