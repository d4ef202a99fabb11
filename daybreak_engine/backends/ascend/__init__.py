"""The backend for Ascend NPUs, on the operators of torch_npu."""
