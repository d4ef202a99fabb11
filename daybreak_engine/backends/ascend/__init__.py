"""Implements the backend for Ascend NPUs with torch_npu's fused operators.

`device` opens the NPU. `backend` checks each call against the shapes and dtypes that torch_npu supports, and
passes the call to `attention`, `recurrent`, `sampling` or `weights`. `metadata` computes the attention
metadata that a step's layers share, `graphs` captures decode steps as NPU graphs, and `tensors` has shared
helpers and constants.
"""
